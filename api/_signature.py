"""The types of a graph's outputs, for callers who ask before anything has run."""

from lahar.graphs.ir.layers import TensorType, layers_of
from lahar.graphs.model.graph import Graph


def output_types(graph: Graph) -> dict[str, TensorType]:
    """Returns each output's declared type, with what the file leaves out inferred wherever that takes no data."""
    types = dict(graph.outputs)
    if partial := [name for name, (dtype, shape) in types.items() if dtype is None or shape is None or None in shape]:
        for name, inferred in Graph(layers_of(graph), {}).select(partial).outputs.items():
            types[name] = _completed(types[name], inferred)
    return types


def _completed(declared: TensorType, inferred: TensorType) -> TensorType:
    shape = inferred.shape if declared.shape is None else declared.shape
    if shape is not None and inferred.shape is not None and len(shape) == len(inferred.shape):
        shape = tuple(found if size is None else size for size, found in zip(shape, inferred.shape, strict=True))
    kind = type(inferred if declared.dtype is None else declared)
    return kind(inferred.dtype if declared.dtype is None else declared.dtype, shape)
