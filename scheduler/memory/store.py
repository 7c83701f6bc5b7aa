"""The refcounted store, which disposes each tensor after its last consumer."""

from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Set
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


class TensorStore(Generic[T]):
    """Keeps each tensor alive while it has holders: layers yet to read it, a run, a model, or a caller's handle.

    Planning walks it over a program's steps to find lifetimes, and an engine keeps one for the memory that outlasts a
    step. The count is a set of holders, so `x + x` is safe and a leak names its holder.
    """

    def __init__(self, release: Callable[[T], None] = lambda _: None) -> None:
        self._release = release
        self._holders: dict[T, set[Hashable]] = {}
        self._held: dict[Hashable, dict[T, None]] = {}

    @property
    def alive(self) -> Mapping[T, Set[Hashable]]:
        return self._holders

    def hold(self, holder: Hashable, tensors: Iterable[T]) -> None:
        """Adds a holder to each tensor. A layer holds its own result too, so one that nobody reads goes with it."""
        for tensor in tensors:
            self._holders.setdefault(tensor, set()).add(holder)
            self._held.setdefault(holder, {})[tensor] = None

    def is_last_holder(self, holder: Hashable, tensor: T) -> bool:
        """Whether nobody else needs a tensor, so that the holder may overwrite it."""
        return self._holders.get(tensor) == {holder}

    def dispose_after(self, holder: Hashable, keeping: Container[T] = ()) -> list[T]:
        """Removes a finished holder, and releases and returns the tensors left with none. Calling it twice is safe."""
        disposed = []
        for tensor in self._held.pop(holder, ()):
            if tensor in keeping:
                self.hold(holder, [tensor])
                continue
            self._holders[tensor].remove(holder)
            if not self._holders[tensor]:
                del self._holders[tensor]
                disposed.append(tensor)
        for tensor in disposed:
            self._release(tensor)
        return disposed
