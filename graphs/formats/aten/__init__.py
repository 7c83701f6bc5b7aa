"""Reads PyTorch's ATen graphs. Only this folder and `api/_torch/` import torch, and neither is imported unasked."""
