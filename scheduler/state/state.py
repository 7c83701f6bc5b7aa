"""`lahar.State`: the public face of a track."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, Self

import trio

from lahar.graphs.errors import DisposedError, InputError, UnsupportedError
from lahar.graphs.ir.layers import TensorType, container_of
from lahar.scheduler.mailbox import Finalizer
from lahar.scheduler.runtime.executable import Executable
from lahar.scheduler.runtime.feeds import check_feeds
from lahar.scheduler.state.pairs import carried_pairs
from lahar.scheduler.state.sequencer import Sequencer
from lahar.scheduler.state.track import Track

Block = Callable[[Callable[[], Awaitable[Any]]], Any]
"""How a `Runner` waits for work in its engine's thread."""


class State:
    """Outputs that become the next run's inputs, kept on the device. Get one from `model.state` or `runner.state`.

    Whatever is asked of it happens in the order of asking, after the runs that have been submitted on it.
    """

    def __init__(self, sequencer: Sequencer, track: Track, block: Block | None, parent: State | None = None) -> None:
        carried = {name for _, name in track.pairs}
        self._fed = {name: x for name, x in sequencer.executable.stage.inputs.items() if name not in carried}
        self._block = block
        self._may_move: bool = parent._may_move if parent else True
        self._take(sequencer, track, parent._track if parent else None)

    @property
    def nbytes(self) -> int:
        """The size of its tensors. What it shares with a fork counts for both."""
        track = self._open()
        if self._block:
            self._block(trio.lowlevel.checkpoint)  # What this thread has asked for has then reached the engine.
        return contents.nbytes if (contents := track.contents) else sum(x.nbytes for x in track.initial.values())

    def fork(self) -> State:
        """An independent copy. It copies no tensor."""
        track = self._open()
        return State(self._sequencer, Track(track.pairs, track.initial), self._block, self)

    def arrays(self) -> Any:
        """Its tensors as NumPy arrays by input name, which are valid as `initial`. Under trio, await it."""
        read = partial(self._sequencer.arrays, self._open())
        return self._block(read) if self._block else read()

    def reset(self) -> None:
        """Takes it back to how it began."""
        self._sequencer.reset(self._open())

    def close(self) -> None:
        """Frees it, once the runs on it have ended. Harmless twice."""
        self._finalizer.close()
        self._sequencer.handles.discard(self._track)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __copy__(self) -> State:
        return self.fork()

    def __deepcopy__(self, memo: object) -> State:
        return self.fork()

    def _take(self, sequencer: Sequencer, track: Track, parent: Track | None = None) -> None:
        finalizer = Finalizer(sequencer.executable.tensors.mailbox, self, partial(sequencer.close, track))
        sequencer.open(track, parent)
        self._sequencer, self._track, self._finalizer = sequencer, track, finalizer

    def _open(self) -> Track:
        self._sequencer.executable.check_open()
        if self._finalizer.closed:
            raise DisposedError("the state has been closed")
        return self._track


def open_state(
    sequencer: Sequencer, carry: Mapping[str, str] | None, initial: Mapping[str, Any] | None, block: Block | None
) -> State:
    executable = sequencer.executable
    executable.check_open()
    if any(map(container_of, (*executable.graph.inputs.values(), *executable.graph.outputs.values()))):
        raise UnsupportedError("a graph that takes or gives a sequence or an optional cannot have a state")
    pairs, initial = carried_pairs(executable.graph, carry), {} if initial is None else initial
    carried = [name for _, name in pairs]
    if not isinstance(initial, Mapping) or not set(initial) <= set(carried):
        raise InputError(f"initial must be a dict of arrays for some of the carried inputs, which are {carried}")
    checked = check_feeds(
        {name: executable.stage.inputs[name] for name in initial}, executable.tensors, initial, copy=True
    )
    if checked.tensors:
        raise InputError(f"initial takes arrays, but {next(iter(checked.tensors))!r} is a device tensor. Download it.")
    return State(sequencer, Track(pairs, checked.arrays), block)


def track_of(
    state: State, sequencers: Mapping[Executable, Sequencer], wanted: Executable | None
) -> tuple[Track, Mapping[str, TensorType], Executable]:
    """A state's track, the inputs that are fed beside it, and which of a model's executables it belongs to.

    A state that has never run holds nothing on a device. So it moves to the one that is `wanted`, if any is.
    """
    if not isinstance(state, State):
        raise InputError(f"state must be a lahar.State, but is a {type(state).__name__}")
    if state._sequencer.executable not in sequencers:
        raise InputError("the state belongs to another model. Make one here with its `arrays()` as `initial`.")
    track, may_move, state._may_move = state._open(), state._may_move, False
    if may_move and wanted and wanted is not state._sequencer.executable:
        old = state._finalizer
        state._take(sequencers[wanted], Track(track.pairs, track.initial))
        old.close()
    return state._track, state._fed, state._sequencer.executable
