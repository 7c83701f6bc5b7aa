"""Where onnxruntime defines its Python classes."""

from lahar.ort._binding import IOBinding
from lahar.ort._devices import OrtDevice, OrtDeviceVendorId
from lahar.ort._session import InferenceSession
from lahar.ort._unsupported import STAND_INS
from lahar.ort._values import OrtValue, copy_tensors

__all__ = ["IOBinding", "InferenceSession", "OrtDevice", "OrtDeviceVendorId", "OrtValue", "Session", "copy_tensors"]

Session = InferenceSession

globals().update(STAND_INS)
