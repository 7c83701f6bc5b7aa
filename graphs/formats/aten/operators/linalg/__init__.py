"""Linear algebra. A few factorisations are loops of layers, and the rest is written over those in PyTorch."""
