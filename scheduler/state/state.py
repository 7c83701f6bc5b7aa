"""`lahar.State`: the public face of a track."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any, Self, TypeVar

from lahar.graphs.errors import DisposedError, InputError, LaharError, UnsupportedError
from lahar.graphs.ir.dtypes import Array
from lahar.graphs.ir.layers import TensorType, container_of
from lahar.scheduler.mailbox import Finalizer
from lahar.scheduler.runtime.executable import Executable
from lahar.scheduler.runtime.feeds import check_feeds
from lahar.scheduler.runtime.jobs import Job, Outcome
from lahar.scheduler.state.pairs import carried_pairs, default_initial
from lahar.scheduler.state.states import States
from lahar.scheduler.state.track import Track, Turn

T = TypeVar("T")

Waiter = Callable[[Callable[[], Awaitable[Any]]], Any]
"""How a `Runner` waits for work in its engine's thread."""


class State:
    """Outputs that become the next run's inputs, kept on the device. Get one from `model.state` or `runner.state`.

    Whatever is asked of it happens in the order of asking, after the runs that have been submitted on it.
    """

    def __init__(self, states: States, track: Track, wait: Waiter | None, parent: State | None = None) -> None:
        self._fed: Mapping[str, TensorType] = parent._fed if parent else _fed_inputs(states, track)
        self._wait = wait
        self._may_move: bool = parent._may_move if parent else True
        self._take(states, track)
        if parent:
            states.executable.tensors.mailbox.call(_share, parent._track, track, now=True)

    @property
    def nbytes(self) -> int:
        """The size of its tensors. What it shares with a fork counts for both."""
        track = self._open()
        return self._in_turn(lambda: track.contents.nbytes)

    @property
    def length(self) -> int:
        """How long it is along the axis that grows, such as the tokens in a KV cache. It is 0 if no axis does."""
        track = self._open()
        return self._in_turn(lambda: track.contents.length)

    def truncate(self, n: int) -> None:
        """Keeps the first `n` of its `length`. If some tensor cannot go back, it raises and changes none."""
        track = self._open()
        if not isinstance(n, Integral) or n < 0:
            raise InputError(f"a state is truncated to a whole number from 0 up, but this is {n!r}")
        if not (self._wait or track.is_idle):
            raise InputError("a run on the state has not ended. Await it before truncating.")
        self._may_move = False
        self._in_turn(lambda: track.replace(track.contents.truncated(int(n))))

    def fork(self) -> State:
        """An independent copy. It copies no tensor."""
        track = self._open()
        return State(self._states, Track(track.pairs, track.initial), self._wait, self)

    def arrays(self) -> Any:
        """Its tensors as NumPy arrays by input name, which are valid as `initial`. Under trio, await it."""
        read = partial(_arrays, self._states, self._open())
        return self._wait(read) if self._wait else read()

    def reset(self) -> None:
        """Takes it back to how it began."""
        track = self._open()
        self._states.executable.tensors.mailbox.call(track.ask, partial(track.replace, track.initial), now=True)

    def close(self) -> None:
        """Frees it, once the runs on it have ended. Harmless twice."""
        self._finalizer.close()
        self._states.tracks.discard(self._track)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __copy__(self) -> State:
        return self.fork()

    def __deepcopy__(self, memo: object) -> State:
        return self.fork()

    def _take(self, states: States, track: Track) -> None:
        finalizer = Finalizer(states.executable.tensors.mailbox, self, partial(states.close, track))
        states.tracks.add(track)
        self._states, self._track, self._finalizer = states, track, finalizer

    def _open(self) -> Track:
        self._states.executable.check_open()
        if self._finalizer.closed:
            raise DisposedError("the state has been closed")
        return self._track

    def _in_turn(self, function: Callable[[], T]) -> T:
        """Under trio a plain call cannot wait, so it sees the state as the runs that have ended left it."""
        result: T = self._wait(partial(_in_turn, self._track, function)) if self._wait else function()
        return result


def open_state(
    states: States, carry: Mapping[str, str] | None, initial: Mapping[str, Any] | None, wait: Waiter | None
) -> State:
    executable = states.executable
    executable.check_open()
    if any(map(container_of, (*executable.graph.inputs.values(), *executable.graph.outputs.values()))):
        raise UnsupportedError("a graph that takes or gives a sequence or an optional cannot have a state")
    pairs, initial = carried_pairs(executable.graph, carry), {} if initial is None else initial
    carried = [name for _, name in pairs]
    if not isinstance(initial, Mapping) or not set(initial) <= set(carried):
        raise InputError(f"initial must be a dict of arrays for some of the carried inputs, which are {carried}")
    initial = default_initial(executable.graph, pairs) | dict(initial)
    checked = check_feeds(
        {name: executable.stage.inputs[name] for name in initial}, executable.tensors, initial, copy=True
    )
    if checked.tensors:
        raise InputError(f"initial takes arrays, but {next(iter(checked.tensors))!r} is a device tensor. Download it.")
    return State(states, Track(pairs, states.initial(pairs, checked.arrays)), wait)


def bind_state(
    state: State, known: Mapping[Executable, States], wanted: Executable | None
) -> tuple[Track, Mapping[str, TensorType], Executable]:
    """Binds a state to one of a model's executables for good. Returns its track, the inputs fed beside it, and that.

    A state that has never run holds nothing on a device. So it moves to the one that is `wanted`, if any is.
    """
    if not isinstance(state, State):
        raise InputError(f"state must be a lahar.State, but is a {type(state).__name__}")
    if state._states.executable not in known:
        raise InputError("the state belongs to another model. Make one here with its `arrays()` as `initial`.")
    track, may_move, state._may_move = state._open(), state._may_move, False
    if may_move and wanted and wanted is not state._states.executable:
        old = state._finalizer
        state._take(known[wanted], Track(track.pairs, replace(track.initial, executable=wanted)))
        old.close()
    return state._track, state._fed, state._states.executable


def make_evictable(state: State) -> None:
    """Keeps a state only as a cache, to be forked. The device may evict it at any time to make room."""
    state._states.tracks.discard(state._track)
    state._states.executable.tensors.mailbox.call(state._states.make_evictable, state._open(), now=True)


def is_evicted(state: State) -> bool:
    """A fork is whole if this is false of its parent once any call on the fork, such as `length`, has returned."""
    return state._track.closed


def _fed_inputs(states: States, track: Track) -> dict[str, TensorType]:
    carried = {name for _, name in track.pairs}
    return {name: x for name, x in states.executable.stage.inputs.items() if name not in carried}


def _share(parent: Track, fork: Track) -> None:
    """A fork's first turn lasts until its parent's has come."""

    def share() -> None:
        fork.replace(parent.contents.copy())
        leave()

    fork.join(birth := Turn(fork), lambda: None)
    leave = partial(parent.initial.executable.tensors.mailbox.call, fork.leave, birth, now=parent.is_idle)
    parent.ask(share)


async def _in_turn(track: Track, function: Callable[[], T]) -> T:
    outcome = Outcome[T]()

    def call() -> None:
        try:
            outcome.succeed(function())
        except LaharError as error:
            outcome.fail(error)

    track.ask(call)
    await outcome.done.wait()
    return outcome.result()


async def _arrays(states: States, track: Track) -> dict[str, Array]:
    executable = states.executable

    def start() -> Job[dict[str, Array]]:
        async def read() -> dict[str, Array]:
            try:
                return await executable.device.room.fit(contents.arrays)
            finally:
                contents.release()
                if track not in states.tracks:
                    states.tidy()

        job, contents = executable.jobs.start(read), track.contents.copy()
        contents.hold()
        return job

    return await (await _in_turn(track, start)).wait()
