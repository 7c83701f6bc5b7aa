"""Lahar runs neural networks on any GPU with a Vulkan driver."""

from importlib import import_module
from typing import TYPE_CHECKING

from lahar.graphs.collector import importing
from lahar.graphs.errors import (
    DeviceError,
    DeviceLostError,
    DisposedError,
    FormatError,
    GraphError,
    InputError,
    LaharError,
    OutOfMemoryError,
    UnsupportedError,
)

__version__ = "0.3.0"

__all__ = [
    "DeviceError",
    "DeviceLostError",
    "DisposedError",
    "Engine",
    "FormatError",
    "Graph",
    "GraphBuilder",
    "GraphError",
    "InputError",
    "LaharError",
    "Model",
    "OutOfMemoryError",
    "Plan",
    "Profile",
    "Runner",
    "State",
    "Tensor",
    "UnsupportedError",
    "devices",
    "load",
    "open_engine",
    "save",
]

_MODULES = {
    "Engine": "lahar.scheduler.engine",
    "Graph": "lahar.graphs.model.graph",
    "GraphBuilder": "lahar.graphs.model.builder",
    "Model": "lahar.scheduler.model",
    "Plan": "lahar.scheduler.planning.plan",
    "Profile": "lahar.scheduler.diagnostics.profile",
    "Runner": "lahar._runner",
    "State": "lahar.scheduler.state.state",
    "Tensor": "lahar.scheduler.memory.tensors",
    "devices": "lahar.workers.vulkan.discovery",
    "load": "lahar.graphs.formats.loading",
    "open_engine": "lahar.scheduler.engine",
    "save": "lahar.graphs.formats.lahar_file",
}
"""The module behind each export that is imported on first use, so that a program pays only for what it needs."""

if TYPE_CHECKING:
    from lahar import text as text
    from lahar._runner import Runner
    from lahar.graphs.formats.lahar_file import save
    from lahar.graphs.formats.loading import load
    from lahar.graphs.model.builder import GraphBuilder
    from lahar.graphs.model.graph import Graph
    from lahar.scheduler.diagnostics.profile import Profile
    from lahar.scheduler.engine import Engine, open_engine
    from lahar.scheduler.memory.tensors import Tensor
    from lahar.scheduler.model import Model
    from lahar.scheduler.planning.plan import Plan
    from lahar.scheduler.state.state import State
    from lahar.workers.vulkan.discovery import devices
else:  # A type checker that saw `__getattr__` would accept any misspelt name.

    def __getattr__(name: str) -> object:
        if name == "text":  # It needs an extra, so it is not in `__all__`.
            with importing():
                return import_module("lahar.text")
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with importing():
            globals()[name] = getattr(import_module(_MODULES[name]), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*__all__, *(name for name in globals() if name.startswith("__"))})
