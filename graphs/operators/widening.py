"""Lets every operator take narrow types such as bfloat16: it computes in the wide type, and rounds its results once."""

from collections.abc import Callable, Sequence
from typing import Any

from lahar.graphs.ir.dtypes import NARROW, wide_type
from lahar.graphs.ir.layers import Layer
from lahar.graphs.ir.values import Value, cast
from lahar.graphs.operators.operands import is_known_tensor

AS_THEY_ARE = frozenset(
    """Assert Concat Expand Flatten Gather GatherElements GatherND Identity MoveAxis Reshape Shape Size Slice
    Split Squeeze Tile Transpose Unsqueeze Where
    ConcatFromSequence Optional OptionalGetElement OptionalHasElement SequenceConstruct SequenceInsert SplitToSequence
    MatMulBlockQuantizedFp8Weight
    BitCast Cast CastLike DequantizeLinear GatherBlockQuantized QLinearMatMul QMoE QuantizeLinear""".split()  # noqa: SIM905
)
"""The operators that only move elements, and those that convert them."""

_TYPED_BY = {
    "Attention": {2: 2},
    "BatchNormalization": {1: 3, 2: 4},
    "LinearAttention": {1: 3, 2: 3},
    "OneHot": {0: 2},
    "Pow": {0: 0},
    "RMSNormalization": {0: 1},
    "SimplifiedLayerNormalization": {0: 1},
}
"""For each result that does not have the type of the first float among the inputs, the input whose type it has."""

_PARTLY_FLOAT32 = frozenset(
    """GatedDeltaNet LayerNormalization SimplifiedLayerNormalization SkipLayerNormalization
    SkipSimplifiedLayerNormalization""".split()  # noqa: SIM905
)
"""Their second and third outputs, which are statistics or states, are float32 whatever the data is."""


def in_wide_types(layer: Layer, inputs: Sequence[Any], compute: Callable[[Sequence[Any]], list[Any]]) -> list[Any]:
    tensors = list(filter(is_known_tensor, inputs))
    if layer.op in AS_THEY_ARE or not any(x.dtype in NARROW for x in tensors):
        return compute(inputs)
    results = compute([cast(x, wide_type(x.dtype)) if is_known_tensor(x) else x for x in inputs])
    if layer.attributes.get("dtype") or layer.op == "MelWeightMatrix":
        return results
    first = next(x for x in tensors if x.dtype in NARROW or x.dtype.kind == "f")

    def rounded(place: int, y: Value) -> Value:
        source = _TYPED_BY.get(layer.op, {}).get(place, len(inputs))
        like = inputs[source] if source < len(inputs) and inputs[source] is not None else first
        stays_wide = layer.op in _PARTLY_FLOAT32 and place in (1, 2)
        return cast(y, like.dtype) if y.dtype == wide_type(like.dtype) and not stays_wide else y

    return [rounded(place, y) for place, y in enumerate(results)]
