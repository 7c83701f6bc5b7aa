"""Types and shapes without feeds, so that a mistake is reported where it is made.

Layers are traced with a stand-in value for each free axis. What may hang on that value is not reported, and is found
by the first run instead.
"""

from collections.abc import Iterable
from contextlib import suppress

from lahar.graphs.errors import GraphError, LaharError
from lahar.graphs.facts import NeedsData, NeedsHost, gathering_facts
from lahar.graphs.graph import Layer, TensorType
from lahar.graphs.operators import check_supported
from lahar.graphs.primitives import DType, Input
from lahar.graphs.sizes import Guard, Size, Sizes, Symbol, recording_guards, symbols
from lahar.graphs.trace import trace_layer
from lahar.graphs.values import Value, make

_STAND_IN, _OTHER_STAND_IN = 48, 720720


class Inference:
    def __init__(self) -> None:
        self._values: dict[str, Value] = {}
        self._doubtful: set[str] = set()
        self._symbols: dict[str | tuple[str, int], Size] = {}

    def add(self, layer: Layer) -> None:
        """Raises, and changes nothing, if the layer is wrong whatever is fed."""
        if layer.is_a("Input"):
            self._add_input(layer)
            return
        check_supported([layer])
        if any(name not in self._values for name in layer.reads) or layer.op in ("If", "Loop", "Scan"):
            return
        doubtful = not self._doubtful.isdisjoint(layer.inputs)
        with recording_guards() as guards, gathering_facts({}):
            try:
                results = trace_layer(layer, [self._values[name] if name else None for name in layer.inputs])
            except (NeedsData, NeedsHost):
                return
            except LaharError as error:
                sure = all(_general(g) and (g.answer or not g.exact or _is_free_size(g)) for g in guards)
                if isinstance(error, GraphError) and (doubtful or not sure):
                    return
                raise type(error)(f"{layer}: {error}") from None
        self._values.update(zip(layer.outputs, results, strict=False))
        if doubtful or not all(map(_general, guards)):
            self._doubtful.update(layer.outputs)

    def add_leniently(self, layers: Iterable[Layer]) -> None:
        for layer in layers:
            with suppress(LaharError):
                self.add(layer)

    def dtype(self, name: str) -> DType | None:
        return self._values[name].dtype if name in self._values else None

    def type_of(self, name: str) -> TensorType:
        if name not in self._values:
            return TensorType(None, None)
        names = {size: key for key, size in self._symbols.items() if isinstance(key, str)}
        shape = tuple(size if isinstance(size, int) else names.get(size) for size in self._values[name].shape)
        return TensorType(self.dtype(name), (None,) * len(shape) if name in self._doubtful else shape)

    def _add_input(self, layer: Layer) -> None:
        (name,), shape = layer.outputs, layer.attributes["shape"]
        if shape is not None:
            sizes = [
                size if isinstance(size, int) else self._symbol(size or (name, axis)) for axis, size in enumerate(shape)
            ]
            self._values[name] = make(Input(name), (), sizes, layer.attributes["dtype"])

    def _symbol(self, key: str | tuple[str, int]) -> Size:
        return self._symbols.setdefault(key, Symbol(f"n{len(self._symbols)}", value=_STAND_IN).size)


def _general(guard: Guard) -> bool:
    return guard.passes(Sizes(dict.fromkeys(symbols(guard.size), _OTHER_STAND_IN)))


def _is_free_size(guard: Guard) -> bool:
    """Whether it asks only if some axis is empty."""
    return len(guard.size.terms) == 1
