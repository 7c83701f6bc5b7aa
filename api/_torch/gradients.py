"""Makes a result require a gradient where eager mode's would, so that asking for one raises, and gives no wrong one."""

from collections.abc import Collection, Sequence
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


def refusing_backward(results: Sequence[Any], places: Collection[int], arguments: Sequence[Any]) -> list[Any]:
    """Ties the results at these places to the arguments that require a gradient. A view of one is tied already."""
    loose = {id(x): x for x in map(results.__getitem__, places) if not x.requires_grad}
    with torch.enable_grad():
        sources = [x for x in arguments if torch.is_tensor(x) and x.requires_grad]
        tied = dict(zip(loose, _InferenceOnly.apply(list(loose.values()), *sources), strict=True)) if loose else {}
    return [tied.get(id(x), x) for x in results]
