"""`lahar.State`: a caller's handle on a state, which any thread may use. The engine's side of it is in slot.py."""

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
from lahar.scheduler.state.slot import StateSlot, Turn
from lahar.scheduler.state.states import States

T = TypeVar("T")

Waiter = Callable[[Callable[[], Awaitable[Any]]], Any]
"""How a `Runner` waits for work in its engine's thread."""


class State:
    """Outputs that become the next run's inputs, kept on the device. Get one from `model.state` or `runner.state`.

    Calls on a state take effect in the order that they are made, after the runs that have been submitted on it.
    """

    def __init__(self, states: States, slot: StateSlot, wait: Waiter | None, parent: State | None = None) -> None:
        self._fed: Mapping[str, TensorType] = parent._fed if parent else _fed_inputs(states, slot)
        self._wait = wait
        self._may_move: bool = parent._may_move if parent else True
        self._bind(states, slot)
        if parent:
            states.executable.tensors.mailbox.call(_fill_fork, parent._slot, slot, now=True)

    @property
    def nbytes(self) -> int:
        """The size of the state's tensors. What it shares with a fork counts for both."""
        slot = self._open_slot()
        return self._in_turn(lambda: slot.contents.nbytes)

    @property
    def length(self) -> int:
        """The state's size along the axis that grows, such as the tokens in a KV cache. It is 0 if no axis grows."""
        slot = self._open_slot()
        return self._in_turn(lambda: slot.contents.length)

    def truncate(self, n: int) -> None:
        """Keeps the first `n` of the state's `length`. If some tensor cannot go back, it raises and changes none."""
        slot = self._open_slot()
        if not isinstance(n, Integral) or n < 0:
            raise InputError(f"a state is truncated to a whole number from 0 up, but this is {n!r}")
        if not (self._wait or slot.is_idle):
            raise InputError("a run on the state has not ended. Await it before truncating.")
        self._may_move = False
        self._in_turn(lambda: slot.replace(slot.contents.truncated(int(n))))

    def fork(self) -> State:
        """Returns an independent copy of the state. No tensor is copied."""
        slot = self._open_slot()
        return State(self._states, StateSlot(slot.pairs, slot.initial), self._wait, self)

    def arrays(self) -> Any:
        """Returns the state's tensors as NumPy arrays by input name, valid as `initial`. Under trio, await it."""
        read = partial(_arrays, self._states, self._open_slot())
        return self._wait(read) if self._wait else read()

    def reset(self) -> None:
        """Takes the state back to its initial contents."""
        slot = self._open_slot()
        self._states.executable.tensors.mailbox.call(slot.call_in_turn, partial(slot.replace, slot.initial), now=True)

    def close(self) -> None:
        """Frees the state, once the runs on it have ended. Closing twice does nothing."""
        self._finalizer.close()
        self._states.open_slots.discard(self._slot)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __copy__(self) -> State:
        return self.fork()

    def __deepcopy__(self, memo: object) -> State:
        return self.fork()

    def _bind(self, states: States, slot: StateSlot) -> None:
        finalizer = Finalizer(states.executable.tensors.mailbox, self, partial(states.close, slot))
        states.open_slots.add(slot)
        self._states, self._slot, self._finalizer = states, slot, finalizer

    def _open_slot(self) -> StateSlot:
        self._states.executable.check_open()
        if self._finalizer.closed:
            raise DisposedError("the state has been closed")
        return self._slot

    def _in_turn(self, function: Callable[[], T]) -> T:
        """Calls a function after the earlier operations on the state, and returns its result.

        Under trio a plain call cannot wait, so there the function sees the state as the runs that have ended left it.
        """
        result: T = self._wait(partial(_await_in_turn, self._slot, function)) if self._wait else function()
        return result


def open_state(
    states: States, carry: Mapping[str, str] | None, initial: Mapping[str, Any] | None, wait: Waiter | None
) -> State:
    """Checks the arguments of `Model.state`, and returns a new state on one device."""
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
    return State(states, StateSlot(pairs, states.initial(pairs, checked.arrays)), wait)


def bind_state(
    state: State, known: Mapping[Executable, States], wanted: Executable | None
) -> tuple[StateSlot, Mapping[str, TensorType], Executable]:
    """Binds a state to one device for good. Returns its slot, the inputs that it does not carry, and its executable.

    A state that has never run holds nothing on a device. So it moves to the executable that is `wanted`, if one is.
    """
    if not isinstance(state, State):
        raise InputError(f"state must be a lahar.State, but is a {type(state).__name__}")
    if state._states.executable not in known:
        raise InputError("the state belongs to another model. Make one here with its `arrays()` as `initial`.")
    slot, may_move, state._may_move = state._open_slot(), state._may_move, False
    if may_move and wanted and wanted is not state._states.executable:
        old = state._finalizer
        state._bind(known[wanted], StateSlot(slot.pairs, replace(slot.initial, executable=wanted)))
        old.close()
    return state._slot, state._fed, state._states.executable


def make_evictable(state: State) -> None:
    """Keeps a state only as a cache, to be forked. The device may evict it at any time to make room."""
    state._states.open_slots.discard(state._slot)
    state._states.executable.tensors.mailbox.call(state._states.make_evictable, state._open_slot(), now=True)


def is_evicted(state: State) -> bool:
    """Whether an evictable state has lost its contents.

    To know that a fork of it is intact, first wait for any call on the fork, such as `length`, and then ask this.
    """
    return state._slot.closed


def _fed_inputs(states: States, slot: StateSlot) -> dict[str, TensorType]:
    carried = {name for _, name in slot.pairs}
    return {name: x for name, x in states.executable.stage.inputs.items() if name not in carried}


def _fill_fork(parent: StateSlot, fork: StateSlot) -> None:
    """Gives a fork its parent's contents, in the parent's next turn. Whatever is asked of the fork waits till then."""

    def share() -> None:
        fork.replace(parent.contents.copy())
        leave()

    fork.join(birth := Turn(fork), lambda: None)
    leave = partial(parent.initial.executable.tensors.mailbox.call, fork.leave, birth, now=parent.is_idle)
    parent.call_in_turn(share)


async def _await_in_turn(slot: StateSlot, function: Callable[[], T]) -> T:
    """Calls a function in the slot's next free turn, and returns its result."""
    outcome = Outcome[T]()

    def call() -> None:
        try:
            outcome.succeed(function())
        except LaharError as error:
            outcome.fail(error)

    slot.call_in_turn(call)
    await outcome.done.wait()
    return outcome.result()


async def _arrays(states: States, slot: StateSlot) -> dict[str, Array]:
    """Downloads a state's contents as they are in its next turn. Later runs need not wait for the download."""
    executable = states.executable

    def start() -> Job[dict[str, Array]]:
        async def read() -> dict[str, Array]:
            try:
                return await executable.device.reclaimer.fit(contents.arrays)
            finally:
                contents.release()
                if slot not in states.open_slots:
                    states.release_unused()

        job, contents = executable.jobs.start(read), slot.contents.copy()
        contents.hold()
        return job

    return await (await _await_in_turn(slot, start)).wait()
