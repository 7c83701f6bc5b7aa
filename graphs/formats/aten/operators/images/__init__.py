"""Operators on the last axes of a signal, an image or a volume."""
