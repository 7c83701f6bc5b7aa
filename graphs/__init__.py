"""What to compute: layers, operators, primitives, passes and files."""
