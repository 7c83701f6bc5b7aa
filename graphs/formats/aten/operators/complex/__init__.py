"""Operators on complex tensors, each of which is a pair of real ones, and the Fourier transforms."""
