"""Lahar runs neural networks on any GPU with a Vulkan driver."""

from lahar._runner import Runner
from lahar.graphs.builder import GraphBuilder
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
from lahar.graphs.graph import Graph
from lahar.graphs.lahar_file import save
from lahar.graphs.loading import load
from lahar.scheduler.engine import Engine, open_engine
from lahar.scheduler.model import Model
from lahar.scheduler.plan import Plan
from lahar.scheduler.profiling.profile import Profile
from lahar.scheduler.tensors import Tensor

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
    "Tensor",
    "UnsupportedError",
    "load",
    "open_engine",
    "save",
]
