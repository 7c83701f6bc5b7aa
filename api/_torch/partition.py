"""Cuts an ATen graph into parts for the device, and what PyTorch does before, between and after them.

PyTorch always keeps Python's numbers, assertions, random draws, the writes to inputs, and the views that are returned.
So results share memory, and are laid out, as in eager mode. Any other operator that is left to PyTorch *falls back*.
"""

import operator
from collections.abc import Set
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._pytree import tree_leaves

from lahar._torch.mirrors import PARTIAL_WRITES, Mirror
from lahar._torch.options import Options
from lahar._torch.parts import Part
from lahar.graphs.errors import UnsupportedError
from lahar.graphs.formats.aten.decompositions import is_random
from lahar.graphs.formats.aten.operators.indexing.strides import reads_storage
from lahar.graphs.formats.aten.reader import Reader, is_assertion, is_number
from lahar.graphs.formats.aten.registry import aten
from lahar.graphs.formats.aten.types import as_pairs, has_complex, is_symbolic, number_of, symbols_of


class Partition:
    """`parameters` and `buffers` are those of the graph's inputs that belong to a module."""

    def __init__(self, source: GraphModule, options: Options, parameters: Set[Node], buffers: Set[Node]) -> None:
        self._source, self._options, self._graph = source, options, torch.fx.Graph()
        self._updates = {
            x.args[0]: x.args[1] for x in source.graph.find_nodes(op="call_function", target=aten.copy_.default)
        }
        self._parameters, self._buffers = (
            {x for x in group if self._can_be_weight(x)} for group in (parameters, buffers)
        )
        tensors = filter(torch.is_tensor, tree_leaves([x.meta.get("val") for x in source.graph.nodes]))
        self._sizes = {x for tensor in tensors for size in tensor.shape for x in symbols_of(size)}
        """The symbols that some tensor's shape depends on."""
        self._on_host: dict[Node, Node] = {}
        """For each node of the source that PyTorch has so far, its node in the new graph."""
        self._mirrors: dict[Node, Node] = {}
        """For each partial write that has been made on the device, the node that gives its mirror."""
        self._open_part()
        self.fallbacks: list[str] = []
        """Why each operator that falls back does."""
        for node in source.graph.nodes:
            self._add(node)
        self.function = GraphModule(source, self._graph).forward

    def _can_be_weight(self, node: Node) -> bool:
        fake = node.meta["val"]
        is_fixed = not any(map(is_symbolic, map(number_of, (*fake.shape, *fake.stride()))))
        return node not in self._updates and is_fixed and not fake.is_complex()

    def _open_part(self) -> None:
        self._reader, self._members = Reader(self._source.graph), dict[Node, None]()

    def _add(self, node: Node) -> None:
        follows_part = any(x in self._members for x in node.all_input_nodes)
        if node.op == "call_function" and self._try_adding_to_part(node, follows_part):
            self._members[node] = None
            return
        if follows_part or node.op == "output" or _writes(node):
            self._close_part()
        if _writes(node) and (write := node.args[-1]) in self._mirrors:
            arguments = map_arg((write.args, write.kwargs), self._on_host.__getitem__)
            self._graph.call_function(_host_write(write.target), (self._mirrors[write], *arguments[0]), arguments[1])
        else:
            self._copy(node)

    def _try_adding_to_part(self, node: Node, follows_part: bool) -> bool:
        """Lowers a node into the open part, unless PyTorch is to run it. `follows_part` says if it reads the part."""
        if is_assertion(node):
            return follows_part
        is_trivial = _is_on_numbers(node) or node.target is operator.getitem or _is_on_python_floats(node)
        if is_trivial and not (follows_part or self._is_assumed(node)):
            return False
        if (_writes(node) and node.target is aten.copy_.default) or is_random(node.target):
            return False
        for x in node.all_input_nodes:
            if x in self._on_host and x.name not in self._reader.inputs and self._may_overflow(x):
                self._reader.add_input(x, x.name)
        try:
            self._reader.lower(node)
        except UnsupportedError as error:
            if reads_storage(node):  # PyTorch would need the very memory that the part does not keep.
                raise
            if not (_is_on_numbers(node) or _is_view(node)):
                self.fallbacks.append(str(error))
            return False
        return True

    def _is_assumed(self, node: Node) -> bool:
        """Whether PyTorch assumes a node's number. It must then come out of a part, which checks the assumption."""
        return self._reader.is_assumed(node, node.meta.get("val"))

    def _may_overflow(self, node: Node) -> bool:
        """Whether a node is an integer such as `seed * 2**62 % 7`, which Python must compute, as int64 might wrap."""
        symbols = symbols_of(fake := node.meta.get("val"))
        is_integer = isinstance(fake, torch.SymInt) and bool(symbols)
        return is_integer and symbols.isdisjoint(self._sizes) and not number_of(fake).is_polynomial()

    def _copy(self, node: Node) -> Node:
        """Copies a node into PyTorch's graph, with the views and numbers that lead to it from the parts' outputs."""
        if node not in self._on_host:
            self._on_host[node] = self._graph.node_copy(node, self._copy)
        return self._on_host[node]

    def _close_part(self) -> None:
        members = self._members
        writes = {x: x.args[0] for x in members if self._stays_on_device(x)}
        wanted = [x for x in members if x not in writes and (_must_be_on_host(x) or x.users.keys() - members.keys())]
        wanted += filter(self._is_assumed, members)
        wanted += [x for write in writes for x in write.all_input_nodes if x in members]
        sources = {x: self._sources(x) for x in wanted}
        for view in [x for x in wanted if _is_small_view(x, sources)]:
            sources[view] = [view]
        if outputs := dict.fromkeys([*(x for found in sources.values() for x in found), *writes]):
            self._call_part(list(outputs), writes)
        for node in wanted:
            self._copy(node)
        self._open_part()

    def _stays_on_device(self, node: Node) -> bool:
        """Whether a node writes some elements of an input, and PyTorch has no other use for its result."""
        if (
            node.target not in PARTIAL_WRITES
            or _is_complex(node)
            or (target := node.args[0]) not in self._updates
            or self._updates[target] != node
        ):
            return False
        readers = [x for x in node.users if not _writes(x)]
        for reader in readers:
            readers += reader.users if _is_view(reader) else ()
        arguments = [_base(x) for x in node.all_input_nodes[1:]]
        is_read_back = any(x not in self._members for x in readers) or sum(map(_writes, node.users)) > 1
        return not is_read_back and target.op == "placeholder" and self._updates.keys().isdisjoint(arguments)

    def _sources(self, node: Node) -> list[Node]:
        """The tensors that the device must give, so that PyTorch has a node's value."""
        if node not in self._members:
            return []
        is_device_view = reads_storage(node) and _base(node).op != "placeholder"
        is_derived = _is_on_numbers(node) and node.target is not operator.getitem and not self._is_assumed(node)
        if is_derived or is_assertion(node) or (_is_view(node) and not is_device_view):
            return [source for x in node.all_input_nodes for source in self._sources(x)]
        return [node]

    def _call_part(self, outputs: list[Node], writes: dict[Node, Node]) -> None:
        names = {node: f"{node.name}:result" for node in outputs}
        graph = self._reader.build({name: node for node, name in names.items()})
        inputs = {name: self._reader.inputs[name] for name in graph.inputs}
        part = Part(
            graph,
            self._options,
            parameters={name for name, node in inputs.items() if node in self._parameters},
            buffers={name for name, node in inputs.items() if node in self._buffers},
            orders={name: _axis_order(node.meta["val"]) for node, name in names.items() if not is_number(node)},
            writes={names[write]: target.name for write, target in writes.items()},
        )
        feeds = [
            self._graph.call_function(as_pairs, (self._copy(x),)) if _is_complex(x) else self._copy(x)
            for x in inputs.values()
        ]
        call = self._graph.call_function(part, tuple(feeds))
        for place, node in enumerate(outputs):
            found = self._graph.call_function(operator.getitem, (call, place))
            found = self._graph.call_function(torch.view_as_complex, (found,)) if _is_complex(node) else found
            (self._mirrors if node in writes else self._on_host)[node] = found


def _host_write(write: Any) -> Any:
    """Returns a function that repeats, in PyTorch's tensor, a partial write that the device has made."""

    def catch_up(mirror: Mirror, *arguments: Any, **keywords: Any) -> None:
        mirror.catch_up(write, *arguments, **keywords)

    return catch_up


def _writes(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _is_on_numbers(node: Node) -> bool:
    """Whether a node gives a Python number, and does no more with a tensor than read its size or its one element."""
    name = str(node.target)
    return is_number(node) and (
        name.startswith(("aten.sym_", "aten._local_scalar_dense")) or not name.startswith("aten.")
    )


def _is_on_python_floats(node: Node) -> bool:
    """Dynamo passes a float that changes as a float64 of no axes, and many GPUs cannot even convert one."""
    fakes = [x.meta.get("val") for x in (node, *node.all_input_nodes)]
    return all(getattr(x, "ndim", None) == 0 for x in fakes) and any(x.dtype == torch.float64 for x in fakes[1:])


def _is_complex(node: Node) -> bool:
    return has_complex(node.meta.get("val"))


def _is_view(node: Node) -> bool:
    return _is_view(node.args[0]) if node.target is operator.getitem else getattr(node.target, "is_view", False)


def _base(node: Node) -> Node:
    return _base(node.args[0]) if _is_view(node) else node


def _must_be_on_host(node: Node) -> bool:
    """A later part may ask for a symbol that only this node has."""
    return is_assertion(node) or (is_number(node) and getattr(number_of(node.meta["val"]), "is_Symbol", False))


def _is_small_view(node: Node, sources: dict[Node, list[Node]]) -> bool:
    """Whether a node is a returned view, such as the last token's logits, whose base is not worth fetching."""
    base = _base(node)
    if base is node or sources[node] != [base] or not torch.is_tensor(node.meta["val"]):
        return False
    is_only_use = all(x.op == "output" for x in node.users) and sum(base in x for x in sources.values()) == 1
    return is_only_use and statically_known_true(2 * node.meta["val"].numel() <= base.meta["val"].numel())


def _axis_order(fake: torch.Tensor) -> list[int]:
    """A tensor's axes by falling stride, then that of a complex one's parts. Any large size may stand for a symbol."""
    strides = [
        x.subs(dict.fromkeys(x.free_symbols, 1009)) if is_symbolic(x) else x for x in map(number_of, fake.stride())
    ]
    return sorted(range(fake.ndim), key=lambda axis: -strides[axis]) + [fake.ndim] * fake.is_complex()
