"""The passes for matmuls and convolutions of 8-bit and 4-bit numbers."""
