"""A part: the nodes of an ATen graph that run on the device in one go, as a function of PyTorch's tensors.

Dynamo uses one graph for every module of a class, and passes the weights in each call. So a part loads its `Graph`
once for each module that it meets, with that module's weights as its parameters.
"""

import threading
import weakref
from collections.abc import Mapping, Sequence, Set
from typing import Any

import numpy as np
import torch

from lahar._runner import Runner, release
from lahar._torch.mirrors import mirror_of
from lahar._torch.options import Options
from lahar._torch.snapshots import Checkpoints
from lahar._torch.weights import Weight, weight_of
from lahar.graphs.formats.aten.types import TORCH_DTYPES, as_array
from lahar.graphs.model.graph import Graph
from lahar.graphs.model.parameters import with_inputs_bound

_binding = threading.RLock()


class _Instance:
    """The graph as it is loaded for one module."""

    def __init__(self, runner: Runner, weights: Mapping[str, Weight]) -> None:
        self.runner: Runner | None = runner
        self.weights = dict(weights)
        for weight in weights.values():
            weight.users.add(self)

    def close(self) -> None:
        runner, self.runner, self.weights = self.runner, None, {}
        if runner:
            release(runner)

    __del__ = close


class Part:
    """It takes the graph's inputs in order, and returns its outputs in order.

    The inputs that are `parameters` tell modules apart. They and the `buffers` are packed once. `orders` has the axes
    of each output that is no Python number, as PyTorch lays them out, slowest first. An output in `writes` is the new
    contents of that input: it stays on the device, and its `Mirror` is returned.
    """

    __name__ = "on_the_device"

    def __init__(
        self,
        graph: Graph,
        options: Options,
        parameters: Set[str],
        buffers: Set[str],
        orders: Mapping[str, Sequence[int]],
        writes: Mapping[str, str],
    ) -> None:
        self.graph, self._options, self._orders, self._writes = graph, options, orders, writes
        self._names = list(graph.inputs)
        self._parameters = [name for name in self._names if name in parameters]
        self._buffers, self._mirrored = set(buffers), set(writes.values())
        self._fed = [x for x in self._names if x not in parameters and x not in buffers and x not in self._mirrored]
        self._instances: dict[tuple[int, ...], tuple[_Instance, dict[str, weakref.ref[torch.Tensor]]]] = {}
        """By the ids of a module's parameters: its instance, and the tensors that it was last called with."""

    def __call__(self, *arguments: Any) -> list[Any]:
        given = dict(zip(self._names, arguments, strict=True))
        with _binding:
            instance = self._instance(given)  # Holding it keeps its runner open, if another thread replaces it.
            runner = instance.runner
        assert runner
        feeds: dict[str, Any] = {x: as_array(given[x]) if torch.is_tensor(given[x]) else given[x] for x in self._fed}
        mirrors = {
            x: mirror_of(given[x], self._options.engine, runner) for x in self._mirrored & runner.graph.inputs.keys()
        }
        feeds.update((name, mirror.on_device) for name, mirror in mirrors.items())
        written = {output: mirrors[name] for output, name in self._writes.items()}
        for mirror in written.values():
            mirror.diverge()
        outputs = runner.run(feeds, into={name: x.on_device for name, x in written.items()} or None)
        return [written.get(name) or _laid_out(outputs[name], self._orders.get(name)) for name in self.graph.outputs]

    def _instance(self, given: Mapping[str, Any]) -> _Instance:
        """Returns the instance of the module whose weights these are, after bringing its parameters up to date."""
        key = tuple([id(given[name]) for name in self._parameters])
        instance, tensors = self._instances.get(key, (None, {}))
        if instance and all(tensor() is given[name] for name, tensor in tensors.items()):
            for name, weight in instance.weights.items():
                if not weight.is_current(given[name]):
                    weight.refresh(given[name])
            if instance.runner:
                return instance
        if all(tensors[name]() is given[name] for name in self._parameters if name in tensors):
            # A module that has bound a buffer anew will do so again, and loading the graph each time would be slow.
            rebound = {name for name, tensor in tensors.items() if tensor() is not given[name]}
            self._buffers, self._mirrored = self._buffers - rebound, self._mirrored | rebound
        return self._load(key, {name: given[name] for name in (*self._parameters, *self._buffers)})

    def _load(self, key: tuple[int, ...], tensors: Mapping[str, torch.Tensor]) -> _Instance:
        checkpoints = Checkpoints()
        weights = {name: weight_of(tensor, checkpoints) for name, tensor in tensors.items()}
        runner = self._options.load(with_inputs_bound(self.graph, {name: x.parameter for name, x in weights.items()}))
        self._instances = {old: entry for old, entry in self._instances.items() if entry[0].runner}
        self._instances[key] = _Instance(runner, weights), {name: weakref.ref(x) for name, x in tensors.items()}
        return self._instances[key][0]


def _laid_out(array: Any, order: Sequence[int] | None) -> Any:
    """Copies an output into PyTorch's own memory. NumPy does the copying, so PyTorch's threads stay asleep."""
    if order is None:
        return array.item()
    tensor = torch.empty_permuted(array.shape, order, dtype=TORCH_DTYPES[array.dtype], device="cpu")
    np.copyto(as_array(tensor, writeable=True), array)
    return tensor
