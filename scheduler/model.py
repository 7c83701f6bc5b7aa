"""`lahar.Model`: the public face of a graph's executables, one on each device, which checks its caller's options."""

from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from functools import partial
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple

import trio

from lahar.graphs.errors import InputError
from lahar.graphs.ir.dtypes import Array
from lahar.graphs.ir.layers import TensorType
from lahar.graphs.model.graph import Graph
from lahar.scheduler.batching.batcher import Batcher
from lahar.scheduler.batching.padding import Padding
from lahar.scheduler.batching.stream import Items, Stream
from lahar.scheduler.diagnostics.profile import Profile
from lahar.scheduler.diagnostics.profiler import Profiler
from lahar.scheduler.mailbox import Finalizer
from lahar.scheduler.memory.tensors import Tensor
from lahar.scheduler.planning.plan import Plan, in_sequence
from lahar.scheduler.runtime.executable import Executable
from lahar.scheduler.runtime.feeds import Feeds, check_feeds
from lahar.scheduler.runtime.jobs import Begun, Job
from lahar.scheduler.runtime.lone import Lone, submit_alone
from lahar.scheduler.runtime.replicas import Replicas
from lahar.scheduler.runtime.request import Observer, Outputs
from lahar.scheduler.state.sequencer import Sequencer
from lahar.scheduler.state.state import Block, State, open_state, track_of
from lahar.scheduler.state.track import Receipt, Track
from lahar.workers.backend import INLINE_WAIT


def check_count(name: str, count: object) -> None:
    if not isinstance(count, Integral) or int(count) < 1:
        raise InputError(f"{name} must be a whole number from 1 up, but is {count!r}")


def _check_batching(max_batch: int, max_delay: object) -> None:
    check_count("max_batch", max_batch)
    if not isinstance(max_delay, Real) or not float(max_delay) >= 0:
        raise InputError(f"max_delay must be a number of seconds from 0 up, but is {max_delay!r}")


class Model:
    """Get one from `engine.load`. Any number of tasks may run it at once."""

    def __init__(
        self, replicas: Replicas, download: Callable[[Tensor], Awaitable[Array]], max_batch: int, max_delay: float
    ) -> None:
        _check_batching(max_batch, max_delay)
        self._replicas, self._executable, self._download = replicas, replicas.first, download
        self._batcher = Batcher(replicas, max_batch, max_delay) if max_batch > 1 else None
        self._sequencers = {x.executable: Sequencer(x.executable, max_batch, max_delay) for x in replicas.each}
        self._finalizer = Finalizer(replicas.first.tensors.mailbox, self, replicas.close)

    @property
    def graph(self) -> Graph:
        return self._executable.graph

    @trio.lowlevel.enable_ki_protection
    async def run(
        self,
        feeds: Mapping[str, Any],
        *,
        keep: Collection[str] = (),
        into: Mapping[str, Tensor] | None = None,
        state: State | None = None,
    ) -> Outputs:
        """The outputs by name, as NumPy arrays that are the caller's to keep.

        Those named in `keep` stay on the device as new tensors, and those in `into` are written to the tensors given.
        With a `state`, the inputs that it carries are not fed, and the outputs that it carries are not returned.
        """
        await trio.lowlevel.checkpoint_if_cancelled()
        for name, tensor in strays(self, feeds, into, state).items():
            feeds = {**feeds, name: await self._download(tensor)}
        return await _run(self, check_call(self, feeds, keep, into, state))

    def state(self, carry: Mapping[str, str] | None = None, initial: Mapping[str, Any] | None = None) -> State:
        """A state for `run`. `carry` maps outputs to the inputs that they become, by default `present…` to `past…`.

        `initial` has arrays by input name. Any other input starts empty along an axis that grows, and else as zeros.
        """
        return state_for(self, carry, initial, None)

    def stream(
        self,
        items: Items,
        *,
        max_batch: int = 32,
        max_delay: float = 0.005,
        pad: Mapping[str, int] | None = None,
        errors: Literal["raise", "return"] = "raise",
    ) -> Stream:
        """Runs each of `items`, in batches of up to `max_batch` rows where that cannot change an answer.

        An item waits at most `max_delay` for company. `pad` maps the name of an axis to a multiple, up to which it is
        padded with zeros. A bad item raises at its own position or, with `errors="return"`, is yielded as its error.
        """
        self._executable.check_open()
        _check_batching(max_batch, max_delay)
        if errors not in ("raise", "return"):
            raise InputError(f"errors must be 'raise' or 'return', but is {errors!r}")
        if not isinstance(pad, Mapping | None):
            raise InputError(f"pad must be a dict from the name of an axis to a multiple, but is {pad!r}")
        for axis, multiple in (pad or {}).items():
            check_count(f"the multiple for {axis!r}", multiple)
        padding, batcher = Padding(self.graph, pad) if pad else None, Batcher(self._replicas, max_batch, max_delay)

        def submit(feeds: Feeds) -> Job[Outputs]:
            self._executable.check_open()  # Naming the model keeps it from being collected while the stream lasts.
            if padding:
                return batcher.add(feeds, padding.pad(feeds))
            if feeds.tensors:
                executable = self._replicas.with_blocks(feeds)
                return executable.jobs.start(partial(executable.run, executable.request(feeds)))
            return batcher.add(feeds)

        return Stream(
            items,
            check=lambda feeds: self._nearest(feeds).check(feeds, copy=True),
            submit=submit,
            start=self._executable.jobs.start,
            batcher=batcher,
            window=max_batch * (8 if pad else 3) * len(self._replicas.each),
            return_errors=errors == "return",
        )

    async def plan(self, feeds: Mapping[str, Any]) -> Plan:
        """Compiles for these feeds without running. A shape tuple may stand for an array.

        A graph whose sizes depend on computed data needs real feeds, and does run, to find its later stages.
        """
        executable = self._nearest(feeds)
        executable.check_open()
        job = executable.jobs.start(partial(executable.plans, executable.check(feeds, shapes_only=True)))
        plans, host_layers = await job.wait()
        return in_sequence([plan.summary for plan in plans], host_layers)

    async def profile(self, feeds: Mapping[str, Any]) -> Profile:
        """Runs twice, first to warm up and then with every step timed, and says where the time and the memory went."""
        await observe(self, feeds, None)
        await observe(self, feeds, profiler := Profiler(self._nearest(feeds)))
        return await trio.to_thread.run_sync(profiler.profile)

    def close(self) -> None:
        """Frees its weights and plans, once the runs that have begun are over. Harmless twice."""
        self._finalizer.close()

    def _nearest(self, feeds: object) -> Executable:
        """The one whose device has the tensors among the feeds, or else the first that works."""
        found = self._replicas.holding(_values(feeds))
        return found or self._replicas.working()[0].executable


# Every method of `Model` is public and must be supported for good. The rest of Lahar uses these functions instead.


def executable_of(model: Model) -> Executable:
    """That on the first device."""
    return model._executable


def replicas_of(model: Model) -> Replicas:
    return model._replicas


class Call(NamedTuple):
    """The arguments of `Model.run`, checked."""

    feeds: Feeds
    keep: list[str]
    into: dict[str, Tensor]
    track: Track | None
    executable: Executable | None
    """The one that it is bound to, by its state or its tensors or because there is no other."""


def check_call(
    model: Model,
    feeds: Mapping[str, Any],
    keep: Collection[str],
    into: Mapping[str, Tensor] | None,
    state: State | None,
    *,
    copy: bool = False,
) -> Call:
    """It is safe in any thread."""
    bound, track = _by_tensors(model, feeds, into), None
    inputs: Mapping[str, TensorType] = model._executable.stage.inputs
    if state is not None:
        track, inputs, bound = track_of(state, model._sequencers, bound)
        if isinstance(feeds, Mapping) and (
            carried := [x for x in feeds if x not in inputs and x in model.graph.inputs]
        ):
            raise InputError(f"input {carried[0]!r} is carried by the state, so it is not fed. Give it as `initial`.")
    checked = check_feeds(inputs, (bound or model._executable).tensors, feeds, copy=copy)
    model._executable.check_open()
    if isinstance(keep, tuple) and not keep and into is None:
        return Call(checked, [], {}, track, bound)
    if not isinstance(keep or (), Collection) or not isinstance(into, Mapping | None):
        raise InputError("keep must be a list of outputs' names, and into a dict from names to tensors")
    keep, into = [keep] if isinstance(keep, str) else list(dict.fromkeys(keep or ())), dict(into or {})
    carry = dict(track.pairs if track else ())
    outputs = [name for name in model.graph.outputs if name not in carry]
    if unknown := [name for name in (*keep, *into) if name not in outputs]:
        raise InputError(
            f"there is no output {unknown[0]!r}{' beside the state' * bool(track)}. The outputs are {outputs}."
        )
    return Call(checked, keep, into, track, bound)


def strays(model: Model, feeds: Mapping[str, Any], into: object, state: State | None) -> dict[str, Tensor]:
    """The fed tensors that lie on another of the engine's devices than the run's. They must go through the host."""
    if len(model._sequencers) == 1 or not (bound := _by_tensors(model, feeds, into)) or not _values(feeds):
        return {}
    if state is not None:
        _, _, bound = track_of(state, model._sequencers, bound)
    return {name: x for name, x in feeds.items() if model._replicas.holding([x]) not in (None, bound)}


def _by_tensors(model: Model, feeds: object, into: object) -> Executable | None:
    return model._replicas.holding(x for group in (into, feeds) for x in _values(group))


def _values(given: object) -> Iterable[object]:
    return given.values() if isinstance(given, Mapping) else ()


def state_for(
    model: Model, carry: Mapping[str, str] | None, initial: Mapping[str, Any] | None, block: Block | None
) -> State:
    """`Model.state`, in any thread. It stays on the device where one more state would be served soonest."""
    sequencers, working = model._sequencers, model._replicas.working()
    known = all(len(x.paces) > 1 for x in working)
    best = min(working, key=lambda x: (len(sequencers[x.executable].handles) + 1) * (min(x.paces) if known else 1))
    return open_state(sequencers[best.executable], carry, initial, block)


def receipt_for(call: Call) -> Receipt | None:
    """Returns what a caller outside the engine's thread needs if it runs on a state."""
    return Receipt(call.track, call.executable.tensors.mailbox) if call.track and call.executable else None


def begin_alone(model: Model, call: Call, receipt: Receipt | None = None) -> Lone | None:
    """Takes the warm path, if it is open to this call. lone.py says when it may be tried."""
    if not (executable := call.executable) or call.keep or _is_batched(model, call):
        return None
    if call.track:
        return model._sequencers[executable].submit_alone(call.track, call.feeds, call.into, receipt)
    return submit_alone(executable, executable.stage, call.feeds, call.into)


def prepare_run(model: Model, call: Call, receipt: Receipt | None = None) -> Callable[[], Begun[Outputs]]:
    """It is safe in any thread. Call the result in the engine's, to hold the tensors and take the state's next turn."""
    if model._batcher and _is_batched(model, call):
        return partial(Begun, partial(model._batcher.run, call.feeds))
    executable = call.executable or model._executable
    if not (call.executable or call.into):
        return partial(Begun, lambda: executable.jobs.start(partial(model._replicas.run, call.feeds, call.keep)).wait())
    request = executable.checked_request(call.feeds, call.keep, call.into)

    def begin() -> Begun[Outputs]:
        request.borrow(executable.tensors)
        if not call.track:
            return Begun(lambda: executable.jobs.start(partial(executable.run, request)).wait())
        unsettled = model._sequencers[executable].run(call.track, request, receipt)
        return Begun(partial(Job.wait, unsettled), unsettled.settle)

    return begin


def _is_batched(model: Model, call: Call) -> bool:
    return model._batcher is not None and not (call.keep or call.into or call.feeds.tensors or call.track)


async def _run(model: Model, call: Call) -> Outputs:
    if not (run := begin_alone(model, call)):
        (finish, settle), outputs = prepare_run(model, call)(), None
        try:
            return (outputs := await finish())
        finally:
            settle(outputs is not None)
    if (outputs := run.outputs(INLINE_WAIT * run.brief)) is None:
        return await run.hand_over().wait()
    await trio.lowlevel.cancel_shielded_checkpoint()
    return outputs


async def observe(model: Model, feeds: Mapping[str, Any], observer: Observer | None) -> Outputs:
    """Runs the model outside any batch, with `observer` executing each stage's commands."""
    executable = model._nearest(feeds)
    executable.check_open()
    request = executable.request(executable.check(feeds), observer=observer)
    return await executable.jobs.start(partial(executable.run, request)).wait()
