"""`lahar.Model`, which checks a caller's arguments and turns them into requests for the model's queue."""

from __future__ import annotations

import secrets
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from functools import partial
from itertools import count
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Literal

import trio

from lahar.graphs.errors import InputError
from lahar.graphs.ir.dtypes import Array
from lahar.graphs.ir.layers import TensorType
from lahar.graphs.ir.primitives import Epoch
from lahar.graphs.model.graph import Graph
from lahar.scheduler.diagnostics.plan_collector import PlanCollector
from lahar.scheduler.mailbox import Finalizer
from lahar.scheduler.memory.tensors import Tensor
from lahar.scheduler.planning.plan import DetailedPlan, DeviceBindings, Plan, combine_plans
from lahar.scheduler.requests.dispatcher import Dispatcher
from lahar.scheduler.requests.padding import Padding
from lahar.scheduler.requests.queue import RequestQueue
from lahar.scheduler.requests.request import Request
from lahar.scheduler.requests.stream import Items, Stream
from lahar.scheduler.runtime.executable import Executable
from lahar.scheduler.runtime.executor import Observer
from lahar.scheduler.runtime.feeds import Outputs, check_feeds
from lahar.scheduler.runtime.replicas import Replica, Replicas
from lahar.scheduler.state.slot import Turn
from lahar.scheduler.state.state import State, Waiter, bind_state, open_state

if TYPE_CHECKING:
    from lahar.scheduler.diagnostics.profile import Profile


def check_count(name: str, number: object) -> None:
    if not isinstance(number, Integral) or int(number) < 1:
        raise InputError(f"{name} must be a whole number from 1 up, but is {number!r}")


def _check_batching(max_batch: int, max_delay: object) -> None:
    check_count("max_batch", max_batch)
    if not isinstance(max_delay, Real) or not float(max_delay) >= 0:
        raise InputError(f"max_delay must be a number of seconds from 0 up, but is {max_delay!r}")


class Model:
    """A graph that is loaded on an engine's devices. Get one from `engine.load`. Many tasks may run it at once."""

    def __init__(
        self, replicas: Replicas, download: Callable[[Tensor], Awaitable[Array]], max_batch: int, max_delay: float
    ) -> None:
        _check_batching(max_batch, max_delay)
        self._replicas, self._executable, self._download = replicas, replicas.first, download
        self._queue, self._max_batch, self._max_delay = RequestQueue(Dispatcher(replicas)), max_batch, max_delay
        self._states_by_device = self._queue.dispatcher.states
        self._numbers, self._entropy, self._run_name = count(), secrets.randbits(32), f"a run of {replicas.first.name}"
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
        """Runs the model, and returns its outputs by name, as NumPy arrays that the caller owns.

        The outputs named in `keep` stay on the device as new tensors, and those in `into` are written to the tensors
        given. With a `state`, the inputs that it carries are not fed, and the outputs that it carries are not returned.
        """
        await trio.lowlevel.checkpoint_if_cancelled()
        for name, tensor in tensors_on_other_devices(self, feeds, into, state).items():
            feeds = {**feeds, name: await self._download(tensor)}
        return await run_request(self, make_request(self, feeds, keep, into, state))

    def state(self, carry: Mapping[str, str] | None = None, initial: Mapping[str, Any] | None = None) -> State:
        """Returns a new state to pass to `run`, which feeds some of each run's outputs to the next run.

        `carry` maps those outputs to the inputs that they become, by default `present…` to `past…`. `initial` has their
        first contents by input name. Any other carried input starts empty if it has an axis that grows, and otherwise
        as zeros.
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

        An item waits at most `max_delay` for others. `pad` maps the name of an axis to a multiple, up to which it is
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
        padding = Padding(self.graph, pad) if pad else None

        def check(feeds: Mapping[str, Any]) -> Request:
            request = make_request(self, feeds, copy=True)  # Naming the model keeps it from being collected meanwhile.
            request.max_batch, request.max_delay = max_batch, max_delay
            request.padded = padding.pad(request.feeds) if padding else None
            return request

        # Padded items fall into several lengths, and so it takes more of them to fill a batch of each.
        window = max_batch * (8 if pad else 3) * len(self._replicas.all)
        jobs = self._executable.jobs
        return Stream(items, check=check, queue=self._queue, jobs=jobs, window=window, return_errors=errors == "return")

    async def plan(self, feeds: Mapping[str, Any]) -> Plan:
        """Compiles for these feeds without running. A shape tuple may stand for an array.

        A graph whose sizes depend on computed data needs real feeds, and does run, to find its later stages.
        """
        plans, host_layers = await plans_of(self, feeds)
        return combine_plans([plan.summary for plan in plans], host_layers)

    async def profile(self, feeds: Mapping[str, Any]) -> Profile:
        """Runs twice, first to warm up and then with every step timed, and says where the time and the memory went."""
        from lahar.scheduler.diagnostics.profiler import Profiler

        await observe(self, feeds, None)
        await observe(self, feeds, profiler := Profiler(self._executable_for(feeds)))
        return await trio.to_thread.run_sync(profiler.profile)

    def close(self) -> None:
        """Frees the model's weights and plans, once the runs that have begun are over. Closing twice does nothing."""
        self._finalizer.close()

    def _executable_for(self, feeds: object) -> Executable:
        """Returns the executable on the device that holds the fed tensors, or else on the first usable device."""
        found = self._replicas.executable_holding(_values(feeds))
        return found or self._replicas.usable()[0].executable


# Every method of `Model` is public and must be supported for good. The rest of Lahar uses these functions instead.


def executable_of(model: Model) -> Executable:
    """Returns the model's executable on the engine's first device."""
    return model._executable


def queue_of(model: Model) -> RequestQueue:
    return model._queue


def make_request(
    model: Model,
    feeds: Mapping[str, Any],
    keep: Collection[str] = (),
    into: Mapping[str, Tensor] | None = None,
    state: State | None = None,
    *,
    copy: bool = False,
) -> Request:
    """Checks the arguments of `Model.run`, and returns them as a request. Any thread may call it."""
    bound, slot = _bound_by_tensors(model, feeds, into), None
    inputs: Mapping[str, TensorType] = model._executable.stage.inputs
    if state is not None:
        slot, inputs, bound = bind_state(state, model._states_by_device, bound)
        names = feeds if isinstance(feeds, Mapping) else ()
        if carried := [x for x in names if x not in inputs and x in model.graph.inputs]:
            raise InputError(f"input {carried[0]!r} is carried by the state, so it is not fed. Give it as `initial`.")
    checked = check_feeds(inputs, (bound or model._executable).tensors, feeds, copy=copy, graph=model.graph)
    model._executable.check_open()
    request = Request(model._run_name, checked, bound, (next(model._numbers), model._entropy))
    request.max_batch, request.max_delay = model._max_batch, model._max_delay
    request.turn = Turn(slot) if slot else None
    if not isinstance(keep, tuple) or keep or into is not None:
        request.leave_on_device(keep, into, bound or model._executable)
    return request


def request_for(
    model: Model,
    feeds: Mapping[str, Any],
    keep: Collection[str],
    into: Mapping[str, Tensor] | None,
    state: State | None,
    download: Callable[[Tensor], Array],
    *,
    copy: bool,
) -> Request:
    """Does what `make_request` does, after fetching with `download` the fed tensors that are on other devices."""
    for name, tensor in tensors_on_other_devices(model, feeds, into, state).items():
        feeds = {**feeds, name: download(tensor)}
    return make_request(model, feeds, keep, into, state, copy=copy)


@trio.lowlevel.enable_ki_protection
async def run_request(model: Model, request: Request) -> Outputs:
    """Takes a request through the model's queue and returns its outputs, for a caller in the engine's own loop."""
    queue = model._queue
    if not (eager_run := queue.eager(request)):
        queue.submit(request)
    elif not eager_run.start():
        queue.take_over(request, eager_run)
    try:
        if request.done.is_set():
            await trio.lowlevel.cancel_shielded_checkpoint()
        else:
            await request.done.wait()
    except BaseException:
        queue.withdraw(request)
        raise
    if request.turn:
        request.turn.acknowledged = True
        request.turn.slot.advance()
    return request.result()


async def observe(model: Model, feeds: Mapping[str, Any], observer: Observer | None) -> Outputs:
    """Runs the model outside any batch, with `observer` executing each stage's commands."""
    request = make_request(model, feeds)
    request.executable, request.observer, request.is_batchable = model._executable_for(feeds), observer, False
    return await run_request(model, request)


async def plans_of(model: Model, feeds: Mapping[str, Any]) -> tuple[list[DetailedPlan], list[str]]:
    """Returns the plan of each stage, and the layers that the host computes between stages.

    A model with several stages is run to find them.
    """
    executable = model._executable_for(feeds)
    executable.check_open()
    checked = executable.check(feeds, shapes_only=True)
    compiler = executable.executor.compiler
    prepare = partial(compiler.prepare, executable.stage, checked, DeviceBindings(), Epoch.current)
    prepared = await executable.jobs.start(partial(prepare, exact=True, detailed=True)).wait()
    assert isinstance(prepared.plan, DetailedPlan)
    executable.save_programs()
    if not prepared.trace.cut:
        return [prepared.plan], []
    if len(checked.arrays) + len(checked.tensors) < len(checked.shapes):
        raise InputError("this graph's sizes depend on data, so it must be planned with arrays, not shapes")
    await observe(model, feeds, collector := PlanCollector(executable.backend))
    return list(collector.plans), list(collector.host_layers)


def state_for(
    model: Model, carry: Mapping[str, str] | None, initial: Mapping[str, Any] | None, wait: Waiter | None
) -> State:
    """Does what `Model.state` does, in any thread. The state goes to the device that would serve it soonest."""
    states, usable = model._states_by_device, model._replicas.usable()
    all_timed = all(len(x.seconds_per_element) > 1 for x in usable)

    def load_with_one_more(replica: Replica) -> float:
        count = len(states[replica.executable].open_slots) + 1
        return count * min(replica.seconds_per_element) if all_timed else count

    return open_state(states[min(usable, key=load_with_one_more).executable], carry, initial, wait)


def tensors_on_other_devices(
    model: Model, feeds: Mapping[str, Any], into: object, state: State | None
) -> dict[str, Tensor]:
    """Returns the fed tensors that are not on the run's device, and so must be copied through the host.

    As a side effect, a state that has never run is bound to that device.
    """
    if len(model._states_by_device) == 1 or not (bound := _bound_by_tensors(model, feeds, into)) or not _values(feeds):
        return {}
    if state is not None:
        _, _, bound = bind_state(state, model._states_by_device, bound)
    return {name: x for name, x in feeds.items() if model._replicas.executable_holding([x]) not in (None, bound)}


def _bound_by_tensors(model: Model, feeds: object, into: object) -> Executable | None:
    """Returns the executable that a run must use: the only one, or the one on the device of the run's first tensor."""
    if len(model._states_by_device) == 1:
        return model._executable
    return model._replicas.executable_holding(x for group in (into, feeds) for x in _values(group))


def _values(given: object) -> Iterable[object]:
    return given.values() if isinstance(given, Mapping) else ()
