"""Makes a tensor require a gradient where eager mode's would, so that asking for one raises, and gives no wrong one."""

from collections.abc import Sequence, Set
from typing import Any, NoReturn

import torch

from lahar.graphs.errors import UnsupportedError


class _InferenceOnly(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, results: list[torch.Tensor], *sources: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The results come in a list, where autograd does not see them, so that they may still be changed in place."""
        return tuple(x.detach() for x in results)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> NoReturn:
        raise UnsupportedError(
            'backend="lahar" is for inference, and has no backward pass. Train with the module that is not compiled, '
            "or call the compiled one under torch.no_grad() if no gradient should pass through it."
        )


class Gradients:
    """Knows which of a graph's results, and which of the inputs that it writes, eager mode would differentiate."""

    def __init__(self, graph: torch.fx.Graph) -> None:
        """The graph is Dynamo's, whose fake tensors have been through it with autograd watching."""
        (results,), inputs = graph.output_node().args, graph.find_nodes(op="placeholder")
        self._results = [place for place, x in enumerate(results) if getattr(_fake(x), "requires_grad", False)]
        self._inputs = {place for place, x in enumerate(inputs) if _has_recorded_write(_fake(x))}

    def refuse(self, results: Sequence[Any], arguments: Sequence[Any], written: Set[int]) -> Sequence[Any]:
        """Ties those tensors to the arguments that require a gradient. A view of one is tied already."""
        if not (self._results or self._inputs):
            return results
        sources = [x for x in arguments if torch.is_tensor(x) and x.requires_grad]
        with torch.enable_grad():
            for place in self._inputs & written:
                arguments[place].copy_(*_InferenceOnly.apply([arguments[place]], *sources))
            loose = {id(x): x for x in map(results.__getitem__, self._results) if not x.requires_grad}
            tied = dict(zip(loose, _InferenceOnly.apply(list(loose.values()), *sources), strict=True)) if loose else {}
        return [tied.get(id(x), x) for x in results]


def _fake(node: Any) -> Any:
    return getattr(node, "meta", {}).get("example_value")


def _has_recorded_write(fake: Any) -> bool:
    """A fake input starts as a leaf, or with a node named Error in place of its history. A write replaces either."""
    base = fake._base if torch.is_tensor(fake) and fake._is_view() else fake
    return (history := getattr(base, "grad_fn", None)) is not None and type(history).__name__ != "Error"
