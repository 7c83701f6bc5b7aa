"""Finds everything that Lahar lacks for a graph, so that one error can name it all before anything runs."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from operator import attrgetter

import numpy as np

from lahar.graphs.errors import UnsupportedError
from lahar.graphs.ir.dtypes import DTYPES
from lahar.graphs.ir.layers import Layer, LayerGraph, needed_layers
from lahar.graphs.operators.arithmetic import ONNX_DTYPES
from lahar.graphs.operators.registry import OPERATORS, Operator, find_operator

_TYPE_ATTRIBUTES = frozenset({"to", "dtype", "output_dtype", "output_datatype", "output_type", "precision"})
"""The attributes whose value is one of ONNX's element types. Zero leaves the type to the operator."""

_FLAGS = frozenset(
    """align_corners allowzero antialias causal ceil_mode center_point_box channels_last count_include_pad
    detect_negative detect_positive do_rotary exclude_outside exclusive fmod input_forget interleaved inverse is_causal
    keepdims largest layout linear_before_reset new_axis noop_with_empty_axes onesided periodic reverse
    rotary_interleaved saturate select_last_index sorted spatial storage_order training_mode unidirectional
    upper""".split()  # noqa: SIM905
)
"""The attributes that are 0 or 1. Runtimes disagree on what any other number means."""

_SCALARS: dict[object, tuple[type, ...]] = {int: (int,), float: (int, float), str: (str,)}
"""For the annotation of an attribute's parameter, the types that its value may have."""

_TYPE_NAMES = {8: "string", 14: "complex64", 15: "complex128"}

_OUTSIDE = (
    "{} outside Lahar's job, which is to run neural networks on tensors of numbers. Do that part before or after."
)
_ADVICE = {
    r"com\.microsoft\.nchwc\.": "The model was saved at ORT_ENABLE_ALL, in a layout that belongs to one CPU. Use the "
    "original file, or save it again with graph_optimization_level = ORT_ENABLE_EXTENDED.",
    r"String|RegexFullMatch|TfIdfVectorizer|.*\bstring$": _OUTSIDE.format("Strings are"),
    r"ImageDecoder": _OUTSIDE.format("Decoding images is"),
    r"ai\.onnx\.preview\.training\.": "Training is outside Lahar's job, which is inference. Export the forward pass.",
    r"ai\.onnx\.ml\.": "Classical machine learning (ai.onnx.ml) is outside Lahar's job, which is neural networks.",
}
"""For what is missing on purpose, by a pattern that the feature's name starts with."""

_name = cache(attrgetter("name"))
"""NumPy works a type's name out anew each time, in Python."""


def is_supported(layer: Layer) -> bool:
    """Whether Lahar has the layer's operator."""
    return layer.is_a("Input") or layer.is_a("Constant") or find_operator(layer) is not None


def check_supported(layers: Iterable[Layer]) -> None:
    """Names every operator, attribute, optional input and element type that Lahar lacks, in subgraphs too."""
    missing, pending = defaultdict(list), list(layers)
    for layer in pending:
        for body in layer.attributes.values():
            pending += needed_layers(body) if isinstance(body, LayerGraph) else []
        for feature in _lacking(layer):
            missing[feature].append(layer)
    match list(missing.items()):
        case []:
            return
        case [(feature, [layer])]:
            problem = f"{layer}: {feature} is not supported"
        case _:
            problem = "these are not supported: " + ", ".join(
                f"{feature} (layer {first.name!r}{f' and {len(others)} more' if others else ''})"
                for feature, (first, *others) in sorted(missing.items())
            )
    advice = [text for pattern, text in _ADVICE.items() if any(re.match(pattern, feature) for feature in missing)]
    advice += [_what_it_takes(x) for feature, (x, *_) in missing.items() if " with the attribute " in feature]
    unknown = [x.full_op for feature, (x, *_) in missing.items() if feature == x.full_op]
    if unknown := [op for op in unknown if not any(re.match(pattern, op) for pattern in _ADVICE)]:
        advice.append(
            f"To define an operator yourself, use lahar.load(model, operators={{{unknown[0]!r}: function}}), "
            "where function(b, *inputs, **attributes) builds it with the GraphBuilder b."
        )
    raise UnsupportedError(" ".join([f"{problem}.", *dict.fromkeys(advice)]) if advice else problem)


def _what_it_takes(layer: Layer) -> str:
    found = find_operator(layer)
    assert found
    names = [name for name in (*found.signature.parameters, *found.only) if name != "outputs"]
    return f"{layer.op} takes {', '.join(names)}."


def _is_understood(found: Operator, name: str, value: object) -> bool:
    """Whether an attribute is one of the operator's choices, or else of the kind that its parameter has."""
    if choices := found.choices.get(name, (0, 1) if name in _FLAGS else ()):
        return isinstance(value, str | int) and value in choices
    wanted = parameter.annotation if (parameter := found.signature.parameters.get(name)) else None
    value = value.tolist() if isinstance(value, np.ndarray) and value.ndim < 2 else value
    if wanted in (Sequence[int], Sequence[int] | None):
        return isinstance(value, tuple | list) and all(isinstance(each, int) for each in value)
    return isinstance(value, _SCALARS.get(wanted, object))


def _lacking(layer: Layer) -> Iterator[str]:
    op = layer.full_op
    if not ((found := find_operator(layer)) or is_supported(layer)):
        yield op + (f" in opset {layer.opset}" if (layer.domain, layer.op) in OPERATORS else "")
        return
    types = [_name(value.dtype) for value in layer.attributes.values() if isinstance(value, np.ndarray)]
    types += [layer.attributes["dtype"]] if layer.is_a("Input") and layer.attributes["dtype"] else []
    for name in types:
        if name not in DTYPES:
            yield f"tensors of {'string' if name == 'object' else name}"
    if not found:
        return
    for name, value in layer.attributes.items():
        if name in found.only:
            if not np.array_equal(value, found.only[name]):
                yield f"{op} with {name}={value!r}"
        elif not found.takes(name):
            yield f"{op} with the attribute {name!r}"
        elif not _is_understood(found, name, value):
            yield f"{op} with {name}={value!r}"
        elif name in _TYPE_ATTRIBUTES and isinstance(value, int) and value and value not in ONNX_DTYPES:
            yield f"{op} with {name}={_TYPE_NAMES.get(value, value)}"
    for place, name in found.unsupported_inputs.items():
        if any(layer.inputs[place : place + 1]):
            yield f"{op} with the input {name!r}"
