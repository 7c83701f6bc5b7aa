"""Finds inputs that share memory. A functional graph reads them all before it writes any, and eager mode does not."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch

from lahar.graphs.formats.aten.types import DTYPES, as_array


def overlap(arguments: Sequence[Any], written: Collection[int]) -> bool:
    """Whether an argument at one of the places `written` has an element in common with any other."""
    plain = ((n, x) for n, x in enumerate(arguments) if type(x) in _PLAIN and x.layout == torch.strided)
    storages = sorted([(torch._C._data_address(x), x.untyped_storage().nbytes(), n) for n, x in plain])
    reaching: list[tuple[int, int]] = []
    for start, size, place in storages:
        reaching = [(end, other) for end, other in reaching if end > start]
        for _, other in reaching:
            if (place in written or other in written) and _share_elements(arguments[place], arguments[other]):
                return True
        reaching.append((start + size, place))
    return False


_PLAIN = (torch.Tensor, torch.nn.Parameter)


def _share_elements(a: torch.Tensor, b: torch.Tensor) -> bool:
    return (
        not {a.dtype, b.dtype} <= DTYPES.keys()
        or a.is_neg()
        or b.is_neg()
        or np.shares_memory(as_array(a), as_array(b))
    )
