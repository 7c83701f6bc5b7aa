"""Which outputs a state carries to which inputs."""

from collections.abc import Mapping

from lahar.graphs.errors import InputError
from lahar.graphs.ir.dtypes import Array
from lahar.graphs.ir.layers import INITIAL, LayerGraph, constant_named
from lahar.graphs.ir.storage.mapped_file import in_memory
from lahar.graphs.tracing.carry import usual_carry
from lahar.graphs.tracing.first_state import Pairs


def carried_pairs(graph: LayerGraph, carry: Mapping[str, str] | None) -> Pairs:
    """Checks a caller's `carry`, and returns it as pairs of an output and the input that it becomes."""
    carry = usual_carry(graph) if carry is None else carry
    if not isinstance(carry, Mapping) or not carry:
        raise InputError(
            "a state needs `carry`, a dict from outputs to the inputs that they become, unless those are named like "
            f"'present_0' and 'past_0'. The outputs are {list(graph.outputs)}, and the inputs {list(graph.inputs)}."
        )
    for output, name in carry.items():
        for kind, wanted, known in (("output", output, graph.outputs), ("input", name, graph.inputs)):
            if not isinstance(wanted, str) or wanted not in known:
                raise InputError(f"there is no {kind} {wanted!r} to carry. The {kind}s are {list(known)}.")
        if (made := graph.outputs[output].dtype) is not None and made != graph.inputs[name].dtype:
            raise InputError(
                f"output {output!r} is {made}, so it cannot become input {name!r}, of {graph.inputs[name].dtype}"
            )
    if len(set(carry.values())) < len(carry):
        raise InputError("two outputs cannot be carried to the same input")
    return tuple(carry.items())


def default_initial(graph: LayerGraph, pairs: Pairs) -> dict[str, Array]:
    """Returns the initial contents that the graph itself has for some carried inputs, such as a module's buffers."""
    found = {name: constant_named(graph, name + INITIAL) for _, name in pairs}
    return {name: in_memory(x) for name, x in found.items() if x is not None}
