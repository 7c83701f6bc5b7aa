"""What all kernels share: loads, stores, elementwise functions, and the fusion of a step's members."""
