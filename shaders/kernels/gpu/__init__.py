"""Kernels for real GPUs, built on shared memory, barriers and subgroup shuffles.

In CUDA's words, a workgroup is a thread block, a subgroup a warp, a lane (or invocation) a thread, and cooperative
matrices are tensor cores. The tile sizes follow what the vendors' compilers report (docs/kernels.md), and were not
timed on a GPU.
"""
