"""Type and shape inference without feeds, so that a mistake in a graph is reported where it is made.

There are no separate shape rules: each layer is traced, with a placeholder size for every free axis. An error or a
shape that may depend on the placeholder is not reported, and the first run finds it instead.
"""

from collections.abc import Iterable
from contextlib import suppress

from lahar.graphs.errors import GraphError, LaharError
from lahar.graphs.ir.constants import NeedsData, NeedsHost, tracing
from lahar.graphs.ir.dtypes import DType
from lahar.graphs.ir.layers import Layer, SequenceType, TensorType
from lahar.graphs.ir.primitives import Input, ParameterRead, hiding_parameters
from lahar.graphs.ir.sizes import Guard, Placeholder, Size, Sizes, recording_guards, symbols
from lahar.graphs.ir.values import Value, make
from lahar.graphs.operators import check_supported
from lahar.graphs.operators.sequences import Items
from lahar.graphs.tracing.desugaring import DESUGARED
from lahar.graphs.tracing.tracer import trace_layer

_PLACEHOLDER, _SECOND_PLACEHOLDER = 48, 720720
"""Free axes are traced at the first size, and guards are checked at the second. Both have many divisors."""


class Inference:
    """Infers types and shapes for layers that are added in topological order.

    A value is unknown if it follows control flow or needs data. It is uncertain if its shape may hold only for the
    placeholder size, and then only its dtype and rank are reported.
    """

    def __init__(self) -> None:
        self._values: dict[str, Value | Items | None] = {}
        self._uncertain: set[str] = set()
        self._symbols: dict[str | tuple[str, int], Size] = {}

    def __copy__(self) -> "Inference":
        """Returns the inference for a subgraph, which sees all that is known and adds nothing to the original."""
        inner = Inference()
        inner._values, inner._uncertain, inner._symbols = dict(self._values), set(self._uncertain), self._symbols
        return inner

    def add(self, layer: Layer) -> None:
        """Infers a layer's outputs. Raises, and changes nothing, if the layer is wrong whatever is fed."""
        if layer.is_a("Input"):
            self._add_input(layer)
            return
        check_supported([layer])
        if any(name not in self._values for name in layer.reads) or layer.op in ("If", "Loop", *DESUGARED):
            return
        uncertain = not self._uncertain.isdisjoint(layer.inputs)
        with recording_guards() as guards, hiding_parameters(), tracing({}):
            try:
                results = trace_layer(layer, [self._values[name] if name else None for name in layer.inputs])
            except (NeedsData, NeedsHost, ParameterRead):
                return
            except LaharError as error:
                if isinstance(error, GraphError) and (uncertain or guards):
                    return
                raise type(error)(f"{layer}: {error}") from None
        self._values.update(zip(layer.outputs, results, strict=False))
        if uncertain or not all(map(_holds_at_other_sizes, guards)):
            self._uncertain.update(layer.outputs)

    def add_leniently(self, layers: Iterable[Layer]) -> None:
        """Adds the layers, and leaves the outputs of any that is wrong unknown."""
        for layer in layers:
            with suppress(LaharError):
                self.add(layer)

    def assume(self, name: str, dtype: DType, shape: Iterable[int | str | None]) -> None:
        """Takes a value to have this type, as if it were an input."""
        sizes = [n if isinstance(n, int) else self._symbol(n or (name, axis)) for axis, n in enumerate(shape)]
        self._values[name] = make(Input(name), (), sizes, dtype)

    def dtype(self, name: str) -> DType | None:
        value = self._values.get(name)
        value = next(iter(value.elements), None) if isinstance(value, Items) else value
        return None if value is None else value.dtype

    def type_of(self, name: str) -> TensorType:
        if not isinstance(value := self._values.get(name), Value):
            return (TensorType if value is None else SequenceType)(self.dtype(name), None)
        names = {size: key for key, size in self._symbols.items() if isinstance(key, str)}
        shape = tuple(size if isinstance(size, int) else names.get(size) for size in value.shape)
        return TensorType(value.dtype, (None,) * len(shape) if name in self._uncertain else shape)

    def _add_input(self, layer: Layer) -> None:
        (name,), shape = layer.outputs, layer.attributes["shape"]
        if shape is not None and layer.attributes["dtype"] and "container" not in layer.attributes:
            self.assume(name, layer.attributes["dtype"], shape)

    def _symbol(self, key: str | tuple[str, int]) -> Size:
        name = key if isinstance(key, str) else f"{key[0]}.shape[{key[1]}]"
        return self._symbols.setdefault(key, Placeholder(name, value=_PLACEHOLDER).size)


def _holds_at_other_sizes(guard: Guard) -> bool:
    """Whether what the trace assumed is also true at the second placeholder, and so is probably general."""
    return guard.passes(Sizes(dict.fromkeys(symbols(guard.size), _SECOND_PLACEHOLDER)))
