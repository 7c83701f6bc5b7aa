"""A request: one run that a caller asks of a model. `run`, `submit`, streams and the server all make the same type."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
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
    """A run's checked arguments, and its outcome once it has ended.

    Any thread may make one. From `RequestQueue.submit` on, only the engine's thread may change it. `executable` is set
    if the request is bound to one device: by its state, by its tensors, or because there is no other. `seed` sets its
    random draws.
    """

    keep: tuple[str, ...] = ()
    """The outputs that stay on the device as new tensors."""
    destinations: Mapping[str, Tensor] = {}
    """The caller's tensors that outputs are written into, by output name."""
    into: Mapping[str, DeviceArray] = {}
    """The device arrays behind `destinations`."""
    context: Context | None = None
    """The caller's context, whose innermost scope takes the tensors in `keep`."""
    borrowed: Sequence[Block] = ()
    """The blocks of the caller's tensors."""
    is_batchable = True
    """Whether its feeds and outputs are all host arrays and no observer watches it, so that it may share a batch."""
    turn: Turn | None = None
    """The request's place in its state's queue, if it has a state."""
    observer: Observer | None = None
    epoch: Epoch | None = None
    """Set for the parts of one request, which must all see the same parameters."""

    max_batch = 1
    max_delay = 0.0
    """How many seconds it may wait for other requests to share its batch."""
    deadline = math.inf
    rows = 1
    padded: Feeds | None = None
    """The feeds with a stream's padding. They replace `feeds` if one trace holds for both."""
    unpadded: Shapes | None = None
    """The shapes to trim its outputs to, once the padded feeds have been taken."""

    withdrawn = False
    on_done: Callable[[], None] | None = None
    seconds = 0.0
    """How long its batch took to run."""

    def __init__(self, name: str, feeds: Feeds, executable: Executable | None, seed: tuple[int, int]) -> None:
        super().__init__()
        self.feeds, self.executable, self.seed, self.lease = feeds, executable, seed, Lease(name)
        if feeds.tensors:
            self.borrowed, self.is_batchable = [x.block for x in feeds.tensors.values()], False

    def leave_on_device(self, keep: Collection[str], into: Mapping[str, Tensor] | None, executable: Executable) -> None:
        """Checks and notes which outputs stay on the device: `keep` as new tensors, and `into` in the caller's."""
        if not isinstance(keep or (), Collection) or not isinstance(into, Mapping | None):
            raise InputError("keep must be a list of outputs' names, and into a dict from names to tensors")
        keep, into = [keep] if isinstance(keep, str) else keep or (), dict(into or {})
        carry = dict(self.turn.slot.pairs if self.turn else ())
        outputs = [name for name in executable.graph.outputs if name not in carry]
        if unknown := [name for name in (*keep, *into) if name not in outputs]:
            beside = " beside the state" if self.turn else ""
            raise InputError(f"there is no output {unknown[0]!r}{beside}. The outputs are {outputs}.")
        self.keep, self.destinations = tuple(name for name in dict.fromkeys(keep) if name not in into), into
        self.into = {name: executable.tensors.device_array(tensor) for name, tensor in into.items()}
        if len({array.block for array in self.into.values()}) < len(into):
            raise InputError("two outputs cannot be written into the same tensor")
        self.borrowed = [*self.borrowed, *(x.block for x in self.into.values())]
        self.context, self.is_batchable = copy_context(), not (self.keep or self.borrowed)

    def admit(self) -> bool:
        """Holds the model and the caller's tensors for the run, so that closing them is safe from here on.

        If a tensor has been closed already, the request ends with an error and this returns False.
        """
        if executable := self.executable:
            if self.borrowed and not executable.tensors.are_held([*self.feeds.tensors.values(), *self.into.values()]):
                self.end(DisposedError("a tensor was closed before the run that uses it had begun"))
                return False
            apply_or_journal(executable.begin, self.lease, self.borrowed)
        return True

    def end(self, result: Outputs | Exception) -> None:
        """Ends the request. On success the caller gets the outputs and the state its new contents, in one step.

        Ending it again does nothing.
        """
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
