"""Lahar runs neural networks on any GPU with a Vulkan driver."""

from lahar._runner import Runner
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
from lahar.workers.opening import devices

__version__ = "0.2.0"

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
