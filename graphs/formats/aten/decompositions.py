"""Chooses how PyTorch breaks down the operators that Lahar does not lower itself."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from lahar.graphs.formats.aten import operators  # noqa: F401, since importing them registers them.
from lahar.graphs.formats.aten.registry import DECOMPOSITIONS, LOWERINGS
from lahar.graphs.formats.aten.types import has_complex


def is_random(operator: Any) -> bool:
    """Attention is tagged as random for the sake of its dropout, which is decomposed where it is on."""
    return torch.Tag.nondeterministic_seeded in getattr(operator, "tags", ()) and "attention" not in str(operator)


def _for_real_numbers(ours: Callable[..., Any], theirs: Callable[..., Any] | None) -> Callable[..., Any]:
    """Only PyTorch's own decompositions are known to be right for complex numbers."""

    def decomposition(*arguments: Any, **keywords: Any) -> Any:
        chosen = theirs if has_complex((arguments, keywords)) and not ours.__module__.startswith("torch.") else ours
        return chosen(*arguments, **keywords) if chosen else NotImplemented

    return decomposition


@cache
def decompositions(*, keep_random: bool) -> dict[Any, Callable[..., Any]]:
    """With `keep_random`, the operators that draw random numbers stay whole, so that they can draw as in eager mode."""
    table = {op: x for op, x in torch._decomp.core_aten_decompositions().items() if op not in LOWERINGS}
    table |= {op: _for_real_numbers(x, table.get(op)) for op, x in DECOMPOSITIONS.items()}
    return {op: x for op, x in table.items() if not (keep_random and is_random(op))}
