"""Runs a model on a device: its caches, and the stages and loops of one run."""
