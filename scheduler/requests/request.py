"""A request: what a caller asks of a model, from the door to the commit. Every door makes the same kind."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextvars import Context, copy_context

from lahar.graphs.errors import DisposedError, InputError
from lahar.graphs.ir.formulas import Shapes
from lahar.graphs.ir.primitives import Epoch
from lahar.scheduler.memory.lease import Lease
from lahar.scheduler.memory.tensors import DeviceArray, Tensor
from lahar.scheduler.requests.padding import trim
from lahar.scheduler.runtime.executable import Executable
from lahar.scheduler.runtime.executor import Observer
from lahar.scheduler.runtime.feeds import Feeds, Outputs
from lahar.scheduler.runtime.jobs import Outcome
from lahar.scheduler.state.slot import Turn
from lahar.workers.backend import Block
from lahar.workers.eager import apply_or_journal


class Request(Outcome[Outputs]):
    """Any thread may make one. From `RequestQueue.submit` on, it belongs to the engine's.

    `executable` is the one that it is bound to, by its state or its tensors or because there is no other. `seed` sets
    its random draws.
    """

    keep: tuple[str, ...] = ()
    destinations: Mapping[str, Tensor] = {}
    into: Mapping[str, DeviceArray] = {}
    """The same, as a run knows them."""
    context: Context | None = None
    """The caller's, whose scope takes the outputs that are kept."""
    borrowed: Sequence[Block] = ()
    """The blocks of the caller's tensors."""
    is_batchable = True
    """Whether it goes from arrays to arrays, so that it may share a batch."""
    turn: Turn | None = None
    observer: Observer | None = None
    epoch: Epoch | None = None
    """Set for the parts of one request, which must all see the same parameters."""

    max_batch = 1
    max_delay = 0.0
    """How long it may wait for other requests."""
    deadline = math.inf
    rows = 1
    padded: Feeds | None = None
    """The feeds to take instead, if that changes nothing but lengths."""
    unpadded: Shapes | None = None
    """What to trim its outputs to."""

    withdrawn = False
    on_done: Callable[[], None] | None = None
    seconds = 0.0
    """How long its batch ran."""

    def __init__(self, name: str, feeds: Feeds, executable: Executable | None, seed: tuple[int, int]) -> None:
        super().__init__()
        self.feeds, self.executable, self.seed, self.lease = feeds, executable, seed, Lease(name)
        if feeds.tensors:
            self.borrowed, self.is_batchable = [x.block for x in feeds.tensors.values()], False

    def leave_on_device(self, keep: list[str], into: Mapping[str, Tensor], executable: Executable) -> None:
        self.keep, self.destinations = tuple(name for name in keep if name not in into), into
        self.into = {name: executable.tensors.device_array(tensor) for name, tensor in into.items()}
        if len({array.block for array in self.into.values()}) < len(into):
            raise InputError("two outputs cannot be written into the same tensor")
        self.borrowed = [*self.borrowed, *(x.block for x in self.into.values())]
        self.context, self.is_batchable = copy_context(), not (self.keep or self.borrowed)

    def admit(self) -> bool:
        """From here on the caller may close the model and the tensors. If it has closed a tensor, the request ends."""
        if executable := self.executable:
            if self.borrowed and not executable.tensors.are_held([*self.feeds.tensors.values(), *self.into.values()]):
                self.end(DisposedError("a tensor was closed before the run that uses it had begun"))
                return False
            apply_or_journal(executable.begin, self.lease, self.borrowed)
        return True

    def end(self, result: Outputs | Exception) -> None:
        """Commits: the outputs go to the caller, and the new contents to the state, together. Harmless twice."""
        if self.done.is_set():
            return
        if self.executable:
            apply_or_journal(self.executable.end, self.lease)
        if turn := self.turn:
            if turn.after and not (self.withdrawn or isinstance(result, Exception)):
                turn.slot.commit(turn)
            for contents in filter(None, (turn.before, turn.after)):
                apply_or_journal(contents.release)
            turn.before = turn.after = None
        if isinstance(result, Exception):
            self.fail(result)
        else:
            self.succeed(trim(result, self.unpadded) if self.unpadded else result)
        if on_done := self.on_done:
            self.on_done = None
            on_done()
        if turn:
            apply_or_journal(turn.slot.leave, turn)
