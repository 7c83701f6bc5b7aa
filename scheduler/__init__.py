"""Decides when and where a model's work runs: its queue, memory, plans, runs and states."""
