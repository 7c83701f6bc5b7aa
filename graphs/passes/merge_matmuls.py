"""Makes one matmul of three that share their left side, as attention's queries, keys and values do.

    (x @ Wq + bq) * s
     x @ Wk               -->     (x @ [Wq Wk Wv] + [bq -0 bv]) * [s 1 1],  and three slices, which cost nothing
     x @ Wv + bv

Two are left alone, since fusion makes twins of a gated unit's. So are more than three: those are the projections of
many layers, whose results would all be alive at once. So are three of which several go on to other elementwise work,
since each such epilogue would become a dispatch of its own.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from lahar.graphs.ir.arrays import concat, full, matmul, narrow, reshape
from lahar.graphs.ir.primitives import Map, MatMul, Reshape
from lahar.graphs.ir.sizes import Size
from lahar.graphs.ir.steps import is_literal, is_view, rearranges
from lahar.graphs.ir.target import Target
from lahar.graphs.ir.values import Value, apply, broadcast, with_inputs, within_layer
from lahar.graphs.passes.fold_scales import channel_vector
from lahar.graphs.passes.fp16 import fits_fp16
from lahar.graphs.passes.quantized.weights import is_quantized
from lahar.graphs.passes.rewrite import Surveyed

MOST_WEIGHTS = 1 << 21
"""For each of the three. Beside a larger matmul a dispatch is nothing, and streamed weights would need more room."""


class _Projection(NamedTuple):
    matmul: Value
    vectors: dict[str, Value]
    """What is added to its columns, and what they are then multiplied by."""
    absorbed: dict[Value, Value]
    """The values that did so, each with its other input."""
    has_epilogue: bool = False
    """Whether other elementwise work follows, which its own kernel could have done."""


def merge_matmuls(results: Sequence[Value], target: Target) -> list[Value]:
    results = Surveyed.of(results)
    if not (trios := _trios(results.unfolded, results, target) if target.runs_kernels else {}):
        return results
    absorbed = {old: x for trio in trios.values() for each in trio for old, x in each.absorbed.items()}
    new: dict[Value, Value] = {}
    for value in results.unfolded:
        inputs = [new.get(x, x) for x in value.inputs]
        with within_layer(value.layer):
            if value in trios:
                new |= _merged(inputs[0], trios[value])
            elif value in absorbed:
                new[value] = new[absorbed[value]]
            elif value not in new and inputs != list(value.inputs):
                new[value] = with_inputs(value, inputs)
    return [new.get(x, x) for x in results]


def _trios(order: Sequence[Value], results: Sequence[Value], target: Target) -> dict[Value, list[_Projection]]:
    """Each by its first matmul."""
    readers = defaultdict(list, {x: [x, x] for x in results})  # Nothing may be absorbed past a result.
    siblings, plain = defaultdict(list), MatMul()
    for value in order:
        for x in value.inputs:
            readers[x].append(value)
        if value.rank == 2 and value.primitive == plain and value.dtype.kind == "f" and value.inputs[1].folded:
            siblings[value.inputs[0]].append(value)
    trios = [
        [_projection(x, readers) for x in matmuls]
        for matmuls in siblings.values()
        if len(matmuls) == 3
        and all(0 < x.inputs[1].count <= MOST_WEIGHTS and not is_quantized(x.inputs[1]) for x in matmuls)
        and (target.precision != "fp16" or len({fits_fp16(x.inputs[1]) for x in matmuls}) == 1)
    ]
    return {trio[0].matmul: trio for trio in trios if sum(x.has_epilogue for x in trio) < 2}


def _projection(value: Value, readers: Mapping[Value, list[Value]]) -> _Projection:
    """Follows a matmul through rearrangements to its bias, and on to a scale, while nothing else reads it."""
    found, columns, in_order = _Projection(value, {}, {}), value.shape[-1], True
    while len(readers[value]) == 1:
        (reader,) = readers[value]
        other = next((x for x in reader.inputs if x is not value), value)
        scale = other.inputs[0] if is_view(other) else other
        takes_bias = reader.primitive == Map("add") and in_order and not found.vectors
        if takes_bias and (bias := channel_vector(other, other.rank - 1)) is not None:
            found.vectors["add"], found.absorbed[reader] = bias, value
        elif reader.primitive == Map("multiply") and is_literal(scale) and "multiply" not in found.vectors:
            found.vectors["multiply"], found.absorbed[reader] = broadcast(reshape(scale, (1,)), (columns,)), value
        elif rearranges(reader):
            in_order = in_order and isinstance(reader.primitive, Reshape) and reader.shape[-1:] == (columns,)
        else:
            return found._replace(has_epilogue=isinstance(reader.primitive, Map))
        value = reader
    return found


def _merged(left: Value, trio: Sequence[_Projection]) -> dict[Value, Value]:
    """The slice that stands for each matmul. Adding -0 and multiplying by 1 change nothing."""
    whole = matmul(left, concat([x.matmul.inputs[1] for x in trio], 1))
    for function, identity in {"add": -0.0, "multiply": 1.0}.items():
        if any(function in x.vectors for x in trio):
            vectors = [x.vectors.get(function, full(x.matmul.shape[1:], identity, whole.dtype)) for x in trio]
            whole = apply(function, whole, concat(vectors, 0))
    slices = {}
    start: Size = 0
    for own in (x.matmul for x in trio):
        with within_layer(own.layer):
            slices[own] = narrow(whole, 1, start, own.shape[1])
        start += own.shape[1]
    return slices
