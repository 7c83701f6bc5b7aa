"""What an exported program takes and gives: the names of its inputs, outputs and axes, and whether inputs are apart."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch._dynamo.source import ConstantSource
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.utils._pytree import tree_flatten, tree_leaves

from lahar.graphs.errors import UnsupportedError
from lahar.graphs.formats.aten.registry import aten
from lahar.graphs.formats.aten.types import is_symbolic, number_of
from lahar.graphs.ir.layers import layers_of
from lahar.graphs.model.graph import Graph

OWN_TENSORS = "Give each input a tensor of its own, such as x.clone(), and export again."
_READ_NO_ELEMENT = aten.sym_size.int, aten._assert_tensor_metadata.default

# Names of inputs and outputs


def check_distinct(kind: str, names: Iterable[str]) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise UnsupportedError(f"two of the program's {kind} would be named {repeated[0]!r}. Rename a key.")


def _leaf_names(structure: Any) -> list[list[Any]]:
    """For each leaf of a nest of tuples and dicts, the indices and keys that lead to it."""
    if structure.is_leaf():
        return [[]]
    children, context = structure.children(), structure.context
    keys = context._fields if hasattr(context, "_fields") else context
    keys = keys[0] if isinstance(keys, list) and keys and isinstance(keys[0], list) else keys  # A dataclass's.
    has_keys = isinstance(keys, list | tuple) and len(keys) == len(children)
    pairs = zip(keys if has_keys else range(len(children)), children, strict=True)
    return [[key, *rest] for key, child in pairs for rest in _leaf_names(child)]


def input_names(program: ExportedProgram, structure: Any = None) -> Iterator[str]:
    """Those of `forward`'s parameters. An element of a list or a dict adds its index or key, after a dot.

    `structure` is that of some arguments and keywords, and by default the program's own.
    """
    parameters = program.module_call_graph[0].signature.forward_arg_names or ()
    for is_keyword, key, *rest in _leaf_names(structure or program.call_spec.in_spec):
        name = key if is_keyword else parameters[key] if key < len(parameters) else f"input_{key}"
        yield ".".join(map(str, [name, *rest]))


def updated_weights(program: ExportedProgram) -> dict[int, str]:
    kinds = OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION
    return {place: x.target for place, x in enumerate(program.graph_signature.output_specs) if x.kind in kinds}


def named_outputs(program: ExportedProgram) -> Iterator[tuple[str, Any]]:
    """What the program returns, then the buffers and the inputs that it updates."""
    (values,), specs = program.graph.output_node().args, program.graph_signature.output_specs
    returned = [x for x, spec in zip(values, specs, strict=True) if spec.kind == OutputKind.USER_OUTPUT]
    for place, (path, x) in enumerate(zip(_leaf_names(program.call_spec.out_spec), returned, strict=True)):
        if isinstance(x, Node | int | float):
            yield ".".join(map(str, path)) if path and isinstance(path[0], str) else f"output_{place}", x
    yield from ((f"present.{name}", values[place]) for place, name in updated_weights(program).items())
    given = [x.arg.name for x in program.graph_signature.input_specs if x.kind == InputKind.USER_INPUT]
    names = dict(zip(given, input_names(program), strict=True))
    written = ((spec, x) for spec, x in zip(specs, values, strict=True) if spec.kind == OutputKind.USER_INPUT_MUTATION)
    yield from ((f"{names[spec.target]}.updated", x) for spec, x in written)


# Names of axes


def axis_names(inputs: Mapping[str, Node]) -> dict[str, str]:
    """Returns a name for each free size, by PyTorch's text for it, such as `s77`.

    It is the name of the size's `Dim`. `Dim.AUTO` has none and a saved program has lost them, so there it is `x.0` for
    axis 0 of the first input that has the size.
    """
    names: dict[str, str] = {}
    declared: dict[str, str] = {}
    for name, node in inputs.items():
        for axis, size in enumerate(getattr(fake := node.meta["val"], "shape", [fake])):
            if is_symbolic(number_of(size)):
                names.setdefault(str(number_of(size)), name if size is fake else f"{name}.{axis}")
                declared = declared or _declared_names(size.node.shape_env)
    return names | declared


def _declared_names(sizes: Any) -> dict[str, str]:
    """`sizes` is a ShapeEnv. A `Dim` that no axis has by itself, such as the n of `2 * n`, has a constant source."""
    names: dict[str, str] = {}
    for symbol, sources in sizes.var_to_sources.items():
        for source in sources:
            name = (
                source.name if isinstance(source, ConstantSource) else sizes.source_name_to_debug_name.get(source.name)
            )
            if name and is_symbolic(size := sizes.replace(symbol)):
                names.setdefault(str(size), name)
    return names


def with_axis_names(graph: Graph, names: Mapping[str, str]) -> Graph:
    """Renames the free sizes in the shapes of inputs and outputs, and in the messages of PyTorch's assertions."""

    def renamed(text: str) -> str:
        return names.get(text) or re.sub(r"\bs\d+\b", lambda symbol: names.get(symbol[0], symbol[0]), text)

    def shape(sizes: Any) -> Any:
        return sizes and tuple(renamed(size) if isinstance(size, str) else size for size in sizes)

    layers = []
    for layer in layers_of(graph):
        if layer.is_a("Input"):
            layer = replace(layer, attributes={**layer.attributes, "shape": shape(layer.attributes["shape"])})
        elif layer.op == "Assert":
            layer = replace(layer, attributes={"message": renamed(layer.attributes["message"])})
        layers.append(layer)
    return Graph(layers, {name: x._replace(shape=shape(x.shape)) for name, x in graph.outputs.items()})


# Examples that PyTorch confuses


def check_examples_apart(program: ExportedProgram) -> None:
    """Refuses a program in which one tensor was the example of two inputs, or of an input and a weight.

    PyTorch tells tensors apart by identity, so such a program reads one of the two in place of both. Views of one
    tensor stay apart.
    """
    if program.example_inputs is None:
        return
    tensors, structure = tree_flatten(program.example_inputs)
    examples = dict(zip(input_names(program, structure), tensors, strict=True))
    weights = {**program.state_dict, **program.constants}
    names, read_inputs, read_weights = input_names(program), set[str](), set[str]()
    for node, spec in zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True):
        name, read = (next(names), read_inputs) if spec.kind == InputKind.USER_INPUT else (spec.target, read_weights)
        if any(user.target not in _READ_NO_ELEMENT for user in node.users):
            read.add(name)
    for name, example in examples.items():
        if not isinstance(example, torch.Tensor):
            continue
        twins = {f"input {other!r}": other in read_inputs for other, x in examples.items() if x is example}
        twins |= {f"weight {other!r}": other in read_weights for other, x in weights.items() if _is_weight(example, x)}
        for twin, is_read in twins.items():
            if is_read != (name in read_inputs):
                raise UnsupportedError(
                    f"the export had one tensor as input {name!r} and as {twin}, so PyTorch's program reads one in "
                    f"place of both. {OWN_TENSORS}"
                )


def shares_memory(program: ExportedProgram) -> bool:
    """Whether an example is a view of another, or of a weight. PyTorch cannot trace some such programs again."""
    examples = [x for x in tree_leaves(program.example_inputs) if isinstance(x, torch.Tensor)]
    tensors = [*examples, *program.state_dict.values()]
    return any(torch._C._is_alias_of(x, y) for place, x in enumerate(examples) for y in tensors[place + 1 :])


def _is_weight(example: torch.Tensor, weight: Any) -> bool:
    """A program that was saved has copies of both, and only an example that is a Parameter still tells."""
    are_parameters = all(isinstance(x, torch.nn.Parameter) and not x.is_meta for x in (example, weight))
    return example is weight or (are_parameters and example.dtype == weight.dtype and torch.equal(example, weight))
