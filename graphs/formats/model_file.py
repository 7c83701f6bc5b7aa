"""All that is read from a model's file: its graph, and what a graph does not keep."""

from dataclasses import dataclass, field
from pathlib import Path

from lahar.graphs.ir.layers import TensorType
from lahar.graphs.model.graph import Graph


@dataclass(frozen=True)
class ModelFile:
    graph: Graph
    output_names: tuple[str, ...]
    """By position. ONNX may list an output twice, whereas a graph has each once."""
    producer_name: str = ""
    graph_name: str = ""
    domain: str = ""
    description: str = ""
    graph_description: str = ""
    version: int = 0
    files: tuple[Path, ...] = ()
    """The model's own file, and those of its external data."""
    overridable: dict[str, TensorType] = field(default_factory=dict)
    """The initializers that are listed as inputs too, and so are only defaults."""
    denotations: dict[tuple[str, int], str] = field(default_factory=dict)
    """What an axis of an input stands for, such as "data_batch"."""
