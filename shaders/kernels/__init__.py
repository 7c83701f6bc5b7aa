"""Kernel generators. Those here serve every device; `gpu/` and `software/` each serve one family."""
