"""`torch.compile(module, backend="lahar")`.

Dynamo's graph ─▶ AOTAutograd ─▶ ATen graph ─▶ partition ─▶ segment, PyTorch, segment, …
  backend.py                                  partition.py   segment.py, over weights.py and mirrors.py
"""
