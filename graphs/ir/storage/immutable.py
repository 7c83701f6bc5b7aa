"""Arrays that cannot change under a graph. NumPy's flag does not prove that, since an array's owner can set it back."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from lahar.graphs.ir.dtypes import Array


class Sealed:
    """Marks an owner of memory whose contents are never seen to change once it has been made read-only."""


class SealedArray(Sealed, np.ndarray[Any, Any]):
    """An array that its maker fills once. The maker hands out only views, which NumPy refuses to make writeable."""


def owners(array: Array) -> Iterator[Any]:
    """Yields the array, what it is a view of, and so on down to the object that has the memory."""
    owner: Any = array
    while owner is not None:
        yield owner
        owner = owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)


def _is_writeable(owner: Any) -> bool:
    return (
        owner.flags.writeable if isinstance(owner, np.ndarray) else isinstance(owner, memoryview) and not owner.readonly
    )


def is_immutable(array: Array) -> bool:
    """Whether nobody, its owner included, can change the contents that Lahar reads from the array."""
    chain = list(owners(array))
    return isinstance(chain[-1], bytes | Sealed) and not any(map(_is_writeable, chain))


def immutable(array: Array) -> Array:
    """Returns the array if it cannot change, and otherwise a copy that cannot."""
    if is_immutable(array):
        return array
    copy = SealedArray(array.shape, array.dtype)
    copy[...], copy.flags.writeable = array, False
    return np.asarray(copy)


def frozen(array: Array) -> Array:
    """Returns the array if it and every array beneath it is read-only, and otherwise an immutable copy."""
    return immutable(array) if any(map(_is_writeable, owners(array))) else array
