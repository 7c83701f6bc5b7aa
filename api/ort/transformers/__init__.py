"""The one module of `onnxruntime.transformers` that optimum needs in order to run a model."""
