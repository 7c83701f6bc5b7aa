"""Turns layers into primitives by calling their operators, in stages where sizes depend on data."""
