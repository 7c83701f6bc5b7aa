"""onnxruntime's other name for its native module."""

from lahar.ort.capi.onnxruntime_pybind11_state import *  # noqa: F403
