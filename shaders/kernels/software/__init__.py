"""Kernels for software drivers such as lavapipe, where a subgroup is one CPU SIMD vector and a barrier is very slow."""
