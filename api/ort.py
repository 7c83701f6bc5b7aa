"""onnxruntime's interface, on Lahar: `import lahar.ort as onnxruntime`."""

import io
import logging
import os
import sys
import threading
import warnings
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import Any

import onnx

from lahar._runner import Runner
from lahar._signature import output_types
from lahar.graphs import lahar_file
from lahar.graphs.errors import InputError
from lahar.graphs.graph import Graph, TensorType
from lahar.graphs.loading import load
from lahar.graphs.primitives import Array

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "SessionOptions",
    "get_available_providers",
    "get_device",
    "install",
    "set_default_logger_severity",
]

__version__ = "1.23.0"
"""The release of onnxruntime whose interface this follows, since callers compare it with the one that they need."""

_PROVIDER = "CPUExecutionProvider"

_runners: weakref.WeakSet[Runner] = weakref.WeakSet()
"""Those of the live sessions. Their engine ends with the last of them."""
_opening = threading.Lock()


def install() -> None:
    """Makes `import onnxruntime` give this module, for libraries that import it themselves. Call it before them."""
    if sys.modules.get("onnxruntime") not in (None, sys.modules[__name__]):
        warnings.warn(
            "onnxruntime was imported before lahar.ort.install(), and what imported it keeps it", stacklevel=2
        )
    sys.modules["onnxruntime"] = sys.modules[__name__]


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


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True)
class SessionOptions:
    """These tune onnxruntime's own threads, arenas, passes and logs, so a session accepts them and needs none."""

    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    intra_op_num_threads: int = 0
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    optimized_model_filepath: str = ""
    profile_file_prefix: str = "onnxruntime_profile_"
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        if key not in self._entries:
            raise InputError(f"the options have no entry {key!r}")
        return self._entries[key]


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class InferenceSession:
    """A model on the best device. Any number of threads may run it, and it is freed when Python collects it."""

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: SessionOptions | None = None,
        providers: Sequence[str | tuple[str, Mapping[str, Any]]] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **options: object,
    ) -> None:
        if not isinstance(path_or_bytes, str | os.PathLike | bytes):
            raise InputError(f"a session needs a path or bytes, but this is a {type(path_or_bytes).__name__}")
        if absent := [name for name in _provider_names(providers or ()) if name != _PROVIDER]:
            warnings.warn(f"Lahar has no {absent[0]}. Its {_PROVIDER} runs on the best device.", stacklevel=2)
        if sess_options and (sess_options.enable_profiling or sess_options.optimized_model_filepath):
            warnings.warn("Lahar writes neither onnxruntime's profile nor its optimized model", stacklevel=2)
        source = path_or_bytes if isinstance(path_or_bytes, bytes) else Path(path_or_bytes)
        graph = load(source)
        self._metadata, self._outputs = _metadata(source, graph), output_types(graph)
        with _opening:
            other = next(iter(_runners), None)
            self._runner = other.load(graph) if other else Runner(graph)
            _runners.add(self._runner)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: object = None
    ) -> list[Array]:
        """The outputs that are named, or else all of them, in order."""
        names = list(output_names or self._outputs)
        if unknown := [name for name in names if name not in self._outputs]:
            raise InputError(f"there is no output {unknown[0]!r}. The outputs are {list(self._outputs)}.")
        outputs = self._runner.run(input_feed)
        return [outputs[name] for name in names]

    def get_inputs(self) -> list[NodeArg]:
        return [_node_arg(name, declared) for name, declared in self._runner.graph.inputs.items()]

    def get_outputs(self) -> list[NodeArg]:
        return [_node_arg(name, declared) for name, declared in self._outputs.items()]

    def get_providers(self) -> list[str]:
        return [_PROVIDER]

    def get_modelmeta(self) -> ModelMetadata:
        return self._metadata


def _provider_names(providers: Sequence[object]) -> list[str]:
    names = []
    for provider in [providers] if isinstance(providers, str) else providers:
        match provider:
            case str(name) | (str(name), Mapping()):
                names.append(name)
            case _:
                raise InputError(f"a provider is a name, or a name and a dict of options, but this is {provider!r}")
    return names


def _node_arg(name: str, declared: TensorType) -> NodeArg:
    number = 0 if declared.dtype is None else onnx.helper.np_dtype_to_tensor_dtype(declared.dtype)
    return NodeArg(name, f"tensor({onnx.TensorProto.DataType.Name(number).lower()})", list(declared.shape or ()))


def _metadata(source: Path | bytes, graph: Graph) -> ModelMetadata:
    """A graph keeps only the custom part, so the rest is read from the file again."""
    with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file:
        is_onnx = not lahar_file.resembles(file.read(16))
        file.seek(0)
        model = onnx.ModelProto.FromString(file.read() if is_onnx else b"")
    return ModelMetadata(
        model.producer_name,
        model.graph.name,
        model.domain,
        model.doc_string,
        model.graph.doc_string,
        model.model_version,
        dict(graph.metadata),
    )
