"""Passes that spell a primitive out in those that have kernels, or cut one that is too long for its kernel."""
