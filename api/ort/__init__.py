"""onnxruntime's interface, on Lahar: `import lahar.ort as onnxruntime`."""

import logging
import sys
import warnings

from lahar.graphs.errors import InputError, UnsupportedError
from lahar.ort._binding import IOBinding
from lahar.ort._options import ExecutionMode, ExecutionOrder, GraphOptimizationLevel, RunOptions, SessionOptions
from lahar.ort._package import stand_in
from lahar.ort._session import PROVIDER as _PROVIDER
from lahar.ort._session import InferenceSession, ModelMetadata, NodeArg
from lahar.ort._values import OrtValue

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "install",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
]

__version__ = "1.23.0"
"""The release of onnxruntime whose interface this follows, since callers compare it with the one that they need."""


def install() -> None:
    """Makes `import onnxruntime` give this module, for libraries that import it themselves. Call it before them."""
    if sys.modules.get("onnxruntime") not in (None, sys.modules[__name__]):
        warnings.warn(
            "onnxruntime was imported before lahar.ort.install(), and what imported it keeps it", stacklevel=2
        )
    stand_in(sys.modules[__name__])


def get_available_providers() -> list[str]:
    """Callers insist on the CPU's provider, so Lahar goes by that name on any device."""
    return [_PROVIDER]


def get_device() -> str:
    """Callers take "GPU" to mean that there is CUDA."""
    return "CPU"


def set_default_logger_severity(severity: int) -> None:
    """Sets the level of the `lahar` logger, from 0 for verbose to 4 for fatal."""
    if severity not in range(5):
        raise InputError(f"severity must be from 0 to 4, but is {severity!r}")
    logging.getLogger("lahar").setLevel(logging.DEBUG * (severity + 1))


def get_all_providers() -> list[str]:
    return get_available_providers()


def get_version_string() -> str:
    return __version__


def get_build_info() -> str:
    return f"Lahar, with the interface of onnxruntime {__version__}"


def set_seed(seed: int) -> None:
    raise UnsupportedError("Lahar has no global seed. Give the model's random layers their `seed` attribute.")


def set_default_logger_verbosity(verbosity: int) -> None:
    """Lahar's log has no levels of verbosity."""


def disable_telemetry_events() -> None:
    """Lahar has no telemetry."""


def enable_telemetry_events() -> None:
    """Lahar has no telemetry."""


def preload_dlls(*arguments: object, **options: object) -> None:
    """Lahar needs no CUDA libraries."""
