"""The modules of `onnxruntime.capi` that libraries import from."""
