"""Where onnxruntime defines these classes."""

from lahar.ort import InferenceSession, IOBinding, OrtValue

__all__ = ["IOBinding", "InferenceSession", "OrtValue"]
