"""Reads what `torch.export.export` gives into an ordinary graph, which has its own copy of the weights."""

import warnings
from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from lahar.graphs.errors import UnsupportedError
from lahar.graphs.formats.aten.builder import AtenBuilder
from lahar.graphs.formats.aten.decompositions import decompositions
from lahar.graphs.formats.aten.operators.images.upsampling import upsamplings_kept_whole
from lahar.graphs.formats.aten.operators.indexing.strides import check_functionalizable
from lahar.graphs.formats.aten.operators.modules import free_lengths_kept
from lahar.graphs.formats.aten.reader import Reader, is_assertion
from lahar.graphs.formats.aten.signature import (
    OWN_TENSORS,
    axis_names,
    check_distinct,
    check_examples_apart,
    input_names,
    named_outputs,
    shares_memory,
    updated_weights,
    with_axis_names,
)
from lahar.graphs.formats.aten.types import SYMBOLIC, Number, as_array, as_pairs, is_symbolic, number_of
from lahar.graphs.ir.layers import INITIAL, Layer, layers_of
from lahar.graphs.ir.storage.immutable import immutable
from lahar.graphs.model.builder import Result
from lahar.graphs.model.graph import Graph


def read_exported(program: ExportedProgram) -> Graph:
    check_examples_apart(program)
    check_functionalizable(program.graph.nodes)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # PyTorch warns of its own code.
        try:
            _replay_guards(program)
            with upsamplings_kept_whole(), free_lengths_kept(program.graph.nodes):
                program = program.run_decompositions(dict(decompositions(keep_random=False)))
        except Exception as error:  # Tracing a decomposition can raise anything.
            advice = f". An example shares memory with another or with a weight. {OWN_TENSORS}" * shares_memory(program)
            raise UnsupportedError(f"PyTorch fails to decompose the program: {error!r}{advice}") from error
    reader = Reader(program.graph)
    initial = _add_inputs(reader, program)
    reader.conditions |= {f"the export requires {text}": x for text, x in _size_conditions(reader, program)}
    _lower_nodes(reader, program.graph)
    named = [(f"{name}.output" if name in reader.inputs else name, x) for name, x in named_outputs(program)]
    check_distinct("outputs", (name for name, _ in named))
    if not named:
        raise UnsupportedError("the program returns no tensor or number, and updates none")
    graph = reader.build_with_all_inputs(dict(named))
    return with_axis_names(Graph([*layers_of(graph), *initial], graph.outputs), axis_names(reader.inputs))


def _add_inputs(reader: Reader, program: ExportedProgram) -> list[Layer]:
    """Gives each placeholder its value. Returns the constants that a state of the updated buffers starts from."""
    signature, initial = program.graph_signature, []
    weights, updated = {**program.state_dict, **program.constants}, set(updated_weights(program).values())
    check_distinct("inputs", [*input_names(program), *(f"past.{name}" for name in updated)])
    names, numbers = iter(input_names(program)), list[Number]()
    for node, spec in zip(program.graph.find_nodes(op="placeholder"), signature.input_specs, strict=True):
        if spec.kind == InputKind.USER_INPUT:
            name, fake = next(names), node.meta.get("val")
            if isinstance(fake, (torch.Tensor, *SYMBOLIC)):  # Any other argument is fixed at its value in the export.
                reader.add_input(node, name)
                numbers += map(number_of, getattr(fake, "shape", ()))
        elif spec.kind == InputKind.TOKEN:  # It only orders effects, and an operator that has any is refused.
            continue
        elif not isinstance(weight := weights.get(spec.target), torch.Tensor):
            raise UnsupportedError(f"the program has a {spec.kind.name.lower().replace('_', ' ')} among its inputs")
        elif weight.is_meta or torch._subclasses.fake_tensor.is_fake(weight):
            raise UnsupportedError(f"the weight {spec.target!r} has no contents. Load the weights before exporting.")
        elif spec.target in updated:
            reader.add_input(node, name := f"past.{spec.target}")
            if weight.any():
                value = {"value": immutable(as_array((as_pairs(weight) if weight.is_complex() else weight).cpu()))}
                initial.append(Layer(name + INITIAL, "Constant", (), (name + INITIAL,), value))
        else:
            reader.add_constant(node, weight.cpu(), f"self.{spec.target}")
    _solve_derived_sizes(reader.builder, numbers)
    return initial


def _step(size: Number) -> int:
    """For an axis that is declared as `2 * n + 1`, the 2. For any other, 0."""
    is_derived = is_symbolic(size) and not size.is_Symbol and len(size.free_symbols) == 1 and size.is_polynomial()
    return int(size.coeff(*size.free_symbols)) if is_derived else 0


def _solve_derived_sizes(b: AtenBuilder, sizes: list[Number]) -> None:
    """An axis that is declared as `2 * n + 1` may be the only one to tell what n is."""
    for size in filter(_step, sizes):
        if (symbol := next(iter(size.free_symbols))) not in sizes:
            b.define(symbol, (b.scalar(size) - int(size.subs(symbol, 0))) / _step(size))


def _lower_nodes(reader: Reader, graph: torch.fx.Graph) -> None:
    """Raises with every operator that Lahar lacks, and not only the first."""
    lacking: list[str] = []
    for node in graph.nodes:
        try:
            if is_assertion(node):
                reader.require(node)
            elif node.op == "call_function":
                reader.lower(node)
        except UnsupportedError as error:
            is_consequence = lacking and not isinstance(node.target, torch._ops.OperatorBase)
            lacking += [] if is_consequence else [str(error)]
    if lacking:
        raise UnsupportedError(f"Lahar cannot run {'; '.join(dict.fromkeys(lacking))}")


# What the program assumes of sizes


def _placeholders(program: ExportedProgram) -> list[Any]:
    pairs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    return [node.meta.get("val") for node, spec in pairs if spec.kind == InputKind.USER_INPUT]


def _replay_guards(program: ExportedProgram) -> None:
    """A program that was saved has its guards only as code. Running that on its symbolic inputs records them anew."""
    if program._guards_code and (check := getattr(program.module(), "_guards_fn", None)):
        check(*_placeholders(program))


def _size_conditions(reader: Reader, program: ExportedProgram) -> Iterator[tuple[str, Result]]:
    """The export may have left out a branch that other sizes take. As in PyTorch, a lower bound of 2 admits 0 and 1."""
    b, labels, conditions = reader.builder, dict[Number, sympy.Symbol](), list[Number]()
    for name, node in reader.inputs.items():
        for axis, size in enumerate(getattr(fake := node.meta["val"], "shape", [fake])):
            if not is_symbolic(expression := number_of(size)):
                continue
            label = name if size is fake else f"{name}.shape[{axis}]"
            actual = b.scalar(expression) if size is fake else b.Gather(b.Shape(reader.result(node)), axis)
            if expression in labels:
                yield f"{label} == {labels[expression]}", actual == b.scalar(expression)
            elif step := _step(expression):
                first = int(expression.subs(*expression.free_symbols, 0))
                yield f"{label} % {step} == {first % step}", b.Mod(actual - first, step) == 0
            labels.setdefault(expression, sympy.Symbol(label))
            low, high = (bounds := size.node.shape_env.bound_sympy(expression)).lower, bounds.upper
            conditions += [sympy.Ge(expression, low, evaluate=False)] * bool(low > 2 and not _step(expression))
            conditions += [sympy.Le(expression, high, evaluate=False)] * bool(high < 2**31)
            conditions += size.node.shape_env.get_nontrivial_guards() if len(labels) == 1 else []
    known = {symbol for expression in labels for symbol in expression.free_symbols}
    for condition in conditions:
        if is_symbolic(condition) and condition.free_symbols <= known:
            yield str(condition.xreplace(labels)), b.scalar(condition)
