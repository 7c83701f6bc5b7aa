"""onnxruntime's functions that describe or set up the whole process."""

import logging

from lahar.graphs.errors import InputError, UnsupportedError
from lahar.ort._devices import PROVIDER

__all__ = [
    "create_and_register_allocator",
    "create_and_register_allocator_v2",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "has_collective_ops",
    "preload_dlls",
    "print_debug_info",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_global_thread_pool_sizes",
    "set_seed",
]

VERSION = "1.23.0"
"""The release of onnxruntime whose interface Lahar follows, since callers compare it with the one that they need."""


def get_available_providers() -> list[str]:
    """Callers insist on the CPU's provider, so Lahar goes by that name on any device."""
    return [PROVIDER]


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
    return VERSION


def get_build_info() -> str:
    return f"Lahar, with the interface of onnxruntime {VERSION}"


def print_debug_info() -> None:
    print(get_build_info())


def has_collective_ops() -> bool:
    return False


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


def create_and_register_allocator(*arguments: object) -> None:
    """Sessions on one device share its memory already."""


create_and_register_allocator_v2 = create_and_register_allocator


def set_global_thread_pool_sizes(intra_op_num_threads: int = 0, inter_op_num_threads: int = 0) -> None:
    """Lahar has no pools of threads."""
