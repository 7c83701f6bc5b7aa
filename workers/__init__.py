"""Devices, their memory and pipelines, and the workers that run segments."""
