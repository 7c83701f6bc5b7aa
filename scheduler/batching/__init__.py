"""Joins concurrent runs and the items of streams into batches."""
