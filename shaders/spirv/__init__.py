"""The SPIR-V assembler, and the Python language that kernels are written in."""
