"""onnxruntime's exception classes. Each is one of Lahar's, so either name catches it."""

from lahar.graphs.errors import DeviceError as EPFail
from lahar.graphs.errors import DeviceLostError as DeviceReset
from lahar.graphs.errors import FormatError, LaharError
from lahar.graphs.errors import GraphError as InvalidGraph
from lahar.graphs.errors import InputError as InvalidArgument
from lahar.graphs.errors import UnsupportedError as NotImplemented

__all__ = [
    "DeviceReset",
    "EPFail",
    "EngineError",
    "Fail",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "NoModel",
    "NoSuchFile",
    "NotImplemented",
    "RuntimeException",
]

Fail = RuntimeException = EngineError = LaharError


class NoSuchFile(FormatError):
    """The model's path leads to no file."""


class InvalidProtobuf(FormatError):
    """The file is damaged, or no model."""


NoModel = InvalidProtobuf
