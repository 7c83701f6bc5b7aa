"""The types of a graph's outputs, for callers who ask before anything has run."""

from lahar.graphs.graph import Graph, TensorType


def output_types(graph: Graph) -> dict[str, TensorType]:
    """As the file declares them. Those that it leaves out are inferred, where that takes no data."""
    types = dict(graph.outputs)
    if undeclared := [name for name, (dtype, _) in types.items() if dtype is None]:
        types |= Graph(graph._layers, {}).select(undeclared).outputs
    return types
