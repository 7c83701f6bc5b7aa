"""The parts of attention that serve both families of device. `gpu/` and `software/` have the tiled kernels."""
