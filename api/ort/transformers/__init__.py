"""The one module of `onnxruntime.transformers` that optimum needs in order to run a model."""

from . import io_binding_helper

__all__ = ["io_binding_helper"]
