"""Special functions. Each is computed in float32 or float64, and over its whole range."""
