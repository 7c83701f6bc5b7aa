"""Observers of a run: the profiler, the check against the host, and autotuning."""
