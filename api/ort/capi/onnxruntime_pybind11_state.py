"""onnxruntime's native module. Each of its exception classes is one of Lahar's, so either name catches it."""

# ruff: noqa: F401, F403
from lahar.graphs.errors import DeviceError, DeviceLostError, GraphError, InputError, LaharError, UnsupportedError
from lahar.ort._binding import SessionIOBinding
from lahar.ort._devices import *
from lahar.ort._environment import *
from lahar.ort._errors import InvalidProtobuf, ModelLoadCanceled, NoSuchFile
from lahar.ort._options import ExecutionMode, ExecutionOrder, GraphOptimizationLevel, RunOptions, SessionOptions
from lahar.ort._session import InferenceSession, ModelMetadata, NodeArg
from lahar.ort._unsupported import STAND_INS
from lahar.ort._values import OrtValue, copy_tensors

Fail = RuntimeException = EngineError = ModelLoaded = LaharError
InvalidArgument = NotFound = InputError
NotImplemented = ModelRequiresCompilation = UnsupportedError
InvalidGraph, NoModel, EPFail, DeviceReset = GraphError, InvalidProtobuf, DeviceError, DeviceLostError

get_default_session_options = SessionOptions

globals().update(STAND_INS)
