"""Gives a graph's weight matrices 4 bits, with no PyTorch. Those with a row for each token get 8, as in llama.cpp.

A few of a layer's input channels are far larger than the rest, whatever the text, and an error in their weights costs
most. One short run on random tokens finds those channels, and the rounding favours them.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

import lahar
from lahar.graphs.cache import disk
from lahar.graphs.cache.fingerprints import run_once
from lahar.graphs.ir.dtypes import Array, DType, wide_type
from lahar.graphs.ir.layers import UNKNOWN, Layer, layers_of, needed_layers, nested_layers
from lahar.graphs.ir.storage.immutable import immutable
from lahar.graphs.model.graph import Graph
from lahar.graphs.tracing.carry import usual_carry
from lahar.text._graphs.blocks import BLOCK, rounded
from lahar.text._reply import TOKEN_INPUTS

CALIBRATION_TOKENS = 128

COMMON_TOKENS = 20_000
"""A tokenizer gives its lowest ids to the most frequent pieces."""

LEAST_IMPORTANCE = 0.1
"""As a part of the median channel's. A channel that random tokens leave quiet may matter to real ones."""

ACCURACY_LEVEL = 2
"""It permits fp16 activations, so a prompt can go through cooperative matrices."""

_QUANTIZED = re.compile(r"NBits|Bnb4|Quantize|Integer|^Q[A-Z]")


def precision_of(graph: Graph) -> str:
    """Returns "none" if no layer has quantised weights, "int4" if some have 4 bits, and otherwise "other"."""
    layers = list(nested_layers(graph))
    if not any(map(_QUANTIZED.search, {layer.op for layer in layers})):
        return "none"
    packed = any(layer.op == "MatMulNBits" and layer.attributes.get("bits", 4) == 4 for layer in layers)
    narrow = any(layer.is_a("Constant") and layer.attributes["value"].dtype.name.endswith("int4") for layer in layers)
    return "int4" if packed or narrow else "other"


def in_four_bits(graph: Graph, longest: int) -> Graph:
    """Returns the graph with MatMulNBits and GatherBlockQuantized layers. It can take `longest` tokens at once."""
    matrices = _matrices(graph)
    products = {layer: matrix for layer in layers_of(graph) if (matrix := _multiplied_by(layer, matrices))}
    lookups = _lookups(graph, matrices)
    vocabulary = max((len(table.array) for table in lookups.values()), default=1)
    tokens = np.random.default_rng(0).integers(min(vocabulary, COMMON_TOKENS), size=min(CALIBRATION_TOKENS, longest))
    importances = _importances(graph, {layer.inputs[0] for layer in products}, tokens.tolist())

    weights, layers, groups = _Weights(), list[Layer](), _groups(products)
    for layer in layers_of(graph):
        if group := groups.get(layer):
            is_output = [len(matrix.array) for matrix in group.values()] == [vocabulary]
            bits, importance = (8, np.ones(1)) if is_output else (4, importances[layer.inputs[0]])
            layers += _products(group, bits, weights.add(list(group.values()), bits, importance))
        elif (table := lookups.get(layer)) and len(table.array) == vocabulary and not table.array.shape[1] % BLOCK:
            layers += _lookup(layer, 8, weights.add([table], 8, np.ones(1)))
        elif layer not in products:
            layers.append(layer)
    layers = weights.constants + layers
    needed = set(needed_layers(Graph(layers, graph.outputs)))
    return Graph([layer for layer in layers if layer in needed or layer.is_a("Input")], graph.outputs, graph.metadata)


# Finding the weights


class _Matrix(NamedTuple):
    """A constant as a layer sees it, after any Transpose or Cast."""

    name: str
    array: Array
    dtype: DType

    def transposed(self) -> Self:
        return self._replace(array=self.array.T)


def _matrices(graph: Graph) -> dict[str, _Matrix]:
    found: dict[str, _Matrix] = {}
    for layer in layers_of(graph):
        name, settings = layer.outputs[0], layer.attributes
        if layer.is_a("Constant"):
            array = settings["value"]
            if array.ndim == 2 and min(array.shape) >= BLOCK and wide_type(array.dtype).kind == "f":
                found[name] = _Matrix(name, array, array.dtype)
        elif layer.inputs and (matrix := found.get(layer.inputs[0])):
            if layer.is_a("Transpose") and tuple(settings.get("perm") or (1, 0)) == (1, 0):
                found[name] = matrix.transposed()
            elif layer.is_a("Cast") and settings["to"] == 1:  # ONNX's number for float32.
                found[name] = matrix._replace(dtype=np.dtype(np.float32))
            elif layer.is_a("Identity"):
                found[name] = matrix
    return found


def _multiplied_by(layer: Layer, matrices: dict[str, _Matrix]) -> _Matrix | None:
    """Returns a product's weights, with a row for each column of its result."""
    settings = layer.attributes
    is_plain = (settings.get("alpha", 1), settings.get("beta", 1), settings.get("transA", 0)) == (1, 1, 0)
    if (layer.is_a("MatMul") or (layer.is_a("Gemm") and is_plain)) and (matrix := matrices.get(layer.inputs[1])):
        return matrix if settings.get("transB") else matrix.transposed()
    return None


def _groups(products: dict[Layer, _Matrix]) -> dict[Layer, dict[Layer, _Matrix]]:
    """Returns the products that become one layer, by the first of them.

    Three of one input are attention's queries, keys and values. Two are a gated unit's, which Lahar fuses by itself.
    """
    by_input = defaultdict[str, dict[Layer, _Matrix]](dict)
    for layer, matrix in products.items():
        by_input[layer.inputs[0]][layer] = matrix
    groups = []
    for group in by_input.values():
        are_joined = len(group) == 3 and all(layer.op == "MatMul" for layer in group)
        groups += [group] if are_joined else [{layer: matrix} for layer, matrix in group.items()]
    return {next(iter(group)): group for group in groups}


def _lookups(graph: Graph, matrices: dict[str, _Matrix]) -> dict[Layer, _Matrix]:
    """Returns the tables that the tokens index. Others hold positions or rotary angles, and must stay exact."""
    from_tokens, found = {"input_ids"}, {}
    for layer in layers_of(graph):
        if layer.is_a("Shape") or from_tokens.isdisjoint(layer.inputs):
            continue
        if layer.is_a("Gather") and not layer.attributes.get("axis") and layer.inputs[0] in matrices:
            found[layer] = matrices[layer.inputs[0]]
        else:
            from_tokens.update(filter(None, layer.outputs))
    return found


def _importances(graph: Graph, values: set[str], tokens: list[int]) -> dict[str, Array]:
    """Runs the graph on the host, and returns the mean square of each channel of these values."""
    carried = {name: graph.outputs[name] for name in usual_carry(graph)}
    feeds = {name: make(tokens, 0) for name, make in TOKEN_INPUTS.items()} | {"token_type_ids": [[0] * len(tokens)]}
    feeds = {name: feed for name, feed in feeds.items() if name in graph.inputs}
    run_once.add(opened := Graph(layers_of(graph), dict.fromkeys(values, UNKNOWN) | carried))
    with lahar.Runner(opened, "host") as runner:
        seen = runner.run(feeds, state=runner.state() if carried else None)
    importances = {}
    for name in values:
        squares = np.square(np.nan_to_num(seen[name]), dtype=np.float64).reshape(-1, seen[name].shape[-1]).mean(0)
        squares += LEAST_IMPORTANCE * np.median(squares) or 1
        importances[name] = (squares / squares.max()).clip(min=1e-12)
    return importances


# The new layers


class _Weights:
    def __init__(self) -> None:
        self.constants: list[Layer] = []
        self._names: dict[object, tuple[str, str]] = {}

    def add(self, matrices: list[_Matrix], bits: int, importance: Array) -> tuple[str, str]:
        """Rounds and stacks matrices, and names their codes and scales. Tied ones share those, as their copies do."""
        codes, scales = map(np.concatenate, zip(*(rounded(x.array, bits, importance) for x in matrices), strict=True))
        name, _, dtype = matrices[0]
        if (key := (codes.shape, dtype, disk.digest(codes.data, scales.data))) not in self._names:
            stem = f"{name}.{len(self._names)}"
            self._names[key] = names = f"{stem}.codes", f"{stem}.scales"
            self.constants += map(_constant, names, (codes, scales.astype(dtype)))
        return self._names[key]


def _constant(name: str, array: Array) -> Layer:
    return Layer(name, "Constant", (), (name,), {"value": immutable(array)})


def _products(group: dict[Layer, _Matrix], bits: int, weights: tuple[str, str]) -> Iterator[Layer]:
    first, widths = next(iter(group)), [len(matrix.array) for matrix in group.values()]
    (x, _, *bias), product = first.inputs, f"{first.name}.product"
    sizes = {"K": group[first].array.shape[1], "N": sum(widths), "bits": bits, "block_size": BLOCK}
    results = (product,) if any(bias) or len(group) > 1 else first.outputs
    options = sizes | {"accuracy_level": ACCURACY_LEVEL}
    yield Layer(first.name, "MatMulNBits", (x, *weights), results, options, "com.microsoft", 1)
    if any(bias):
        yield Layer(f"{first.name}.bias", "Add", (product, *bias), first.outputs)
    elif len(group) > 1:
        yield (split := _constant(f"{first.name}.widths", np.array(widths, np.int64)))
        parts = tuple(layer.outputs[0] for layer in group)
        yield Layer(f"{first.name}.split", "Split", (product, split.name), parts, {"axis": -1})


def _lookup(layer: Layer, bits: int, weights: tuple[str, str]) -> Iterator[Layer]:
    """It takes the codes of a row as one axis, where a product takes an axis of blocks."""
    (codes, scales), shape, rows = weights, f"{layer.name}.shape", f"{layer.name}.rows"
    yield _constant(shape, np.array([0, -1], np.int64))
    yield Layer(rows, "Reshape", (codes, shape), (rows,))
    inputs, sizes = (rows, layer.inputs[1], scales), {"bits": bits, "block_size": BLOCK}
    yield Layer(layer.name, "GatherBlockQuantized", inputs, layer.outputs, sizes, "com.microsoft", 1)
