"""`lahar bench`: the measurements of a model or, with none, of the device itself."""
