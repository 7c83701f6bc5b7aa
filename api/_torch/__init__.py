"""`torch.compile(module, backend="lahar")`.

Dynamo's graph ─▶ AOTAutograd ─▶ ATen graph ─▶ partition ─▶ part, PyTorch, part, …
  backend.py       compiled.py                partition.py   parts.py, over weights.py and mirrors.py
"""
