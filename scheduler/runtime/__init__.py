"""Runs a model: the executable, its caches, and the stages and loops of one run."""
