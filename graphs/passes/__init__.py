"""Rewrites that take traced values towards the steps of a program."""
