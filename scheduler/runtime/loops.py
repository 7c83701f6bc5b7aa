"""Runs a Loop: its body's stages again and again, with the carried values staying on the device.

If the count is known and no shape changes, many iterations share a submission. Otherwise each is a run of stages.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from itertools import count
from typing import Any, Protocol

import numpy as np

from lahar.graphs.errors import GraphError, InputError
from lahar.graphs.ir.layers import Layer, TensorType
from lahar.graphs.ir.sizes import LARGEST_SIZE
from lahar.graphs.tracing.stages import NEXT, TRIPS, Body, Stage
from lahar.scheduler.memory.tensors import DeviceArray
from lahar.scheduler.runtime.copy_stages import concat_stage
from lahar.scheduler.runtime.feeds import Data

FEWEST_REPEATED = 4
"""A shorter loop saves too few submissions to pay for compiling its body twice."""

FAN_IN = 8
"""Scan outputs are concatenated this many at a time, so a long loop holds few tensors and seldom copies each."""


class StageRunner(Protocol):
    """What a loop needs of the run that it is part of."""

    has_memory_to_give_up: bool

    async def run_stages(self, stage: Stage, given: Mapping[str, Data], keep: tuple[str, ...]) -> dict[str, Data]: ...

    async def output_types(self, stage: Stage, given: Mapping[str, Data]) -> dict[str, TensorType]: ...

    @property
    def can_repeat(self) -> bool: ...

    async def repeat(
        self, stage: Stage, given: Mapping[str, Data], into: Mapping[str, DeviceArray], counter: str, numbers: range
    ) -> bool: ...

    def keep_alive(self, values: dict[Any, Data]) -> AbstractContextManager[dict[Any, Data]]: ...


async def run_loop(
    run: StageRunner, layer: Layer, body: Body, inputs: Sequence[Any], around: Mapping[str, Data]
) -> list[Data]:
    """Returns a Loop's outputs. `around` has the values that its body may read from the enclosing graph."""
    trips, condition, *_ = inputs
    counted = body.steady and run.can_repeat and (condition is None or condition.item())
    if counted and FEWEST_REPEATED <= trips.item() <= LARGEST_SIZE:
        run.has_memory_to_give_up = True  # One iteration at a time needs less.
        if (results := await _run_in_shared_submissions(run, body, inputs, around)) is not None:
            return results
    return await _run_iteration_by_iteration(run, layer, body.plain, inputs, around)


async def _run_in_shared_submissions(
    run: StageRunner, body: Body, inputs: Sequence[Any], around: Mapping[str, Data]
) -> list[Data] | None:
    """Runs a counted loop with many iterations in each submission.

    Returns None if the body turns out to need the host or to change a shape. The loop's inputs are then unchanged.
    """
    (plain, first, steady), (trips, _, *initial) = body, inputs
    assert first and steady
    iteration, _, *carried = list(plain.inputs)[: len(inputs)]
    given = {**around, **dict(zip(carried, initial, strict=True)), iteration: np.array(0), TRIPS: trips}
    made = await run.run_stages(first, given, first.outputs)
    into = {name: x for name, x in made.items() if isinstance(x, DeviceArray)}
    with run.keep_alive({name.removeprefix(NEXT): x for name, x in made.items()}) as values:
        if await run.repeat(steady, {**around, **values}, into, iteration, range(1, trips.item())):
            return [made[name] for name in steady.outputs]
    return None


async def _run_iteration_by_iteration(
    run: StageRunner, layer: Layer, body: Stage, inputs: Sequence[Any], around: Mapping[str, Data]
) -> list[Data]:
    trips, condition, *initial = inputs
    iteration, going, *carried = list(body.inputs)[: len(inputs)]
    limit, still = math.inf if trips is None else trips.item(), np.array(True) if condition is None else condition
    stacks: dict[str, list[tuple[str, int]]] = {name: [] for name in body.outputs[1 + len(carried) :]}
    on_host = {end for name, end in zip(carried, body.outputs[1:], strict=False) if name not in body.tensors}
    keep = tuple(name for name in body.outputs[1:] if name not in on_host)

    with run.keep_alive(dict(zip(carried, initial, strict=True))) as values:

        async def join(stack: list[tuple[str, int]], parts: int) -> None:
            given = {str(number): values.pop(key) for number, key in enumerate(stack[-parts:])}
            del stack[len(stack) - parts + 1 :]
            values[stack[-1]] = (await run.run_stages(concat_stage(parts, given["0"].dtype), given, ("y",)))["y"]

        for number in count():
            if number >= limit or not (condition is None or still.item()):
                break
            given = {**around, **{name: values[name] for name in carried}, iteration: np.array(number), going: still}
            outputs = await run.run_stages(body, given, keep)
            still = outputs[body.outputs[0]]
            values.update(zip(carried, map(outputs.__getitem__, body.outputs[1:]), strict=False))
            for name, stack in stacks.items():
                stack.append((name, number))
                values[name, number] = outputs[name]
            done = number + 1
            while done % FAN_IN == 0:
                done //= FAN_IN
                for stack in stacks.values():
                    await join(stack, FAN_IN)

        results = [values[name] for name in carried]
        if not number:
            given = {**around, **values, iteration: np.array(0), going: still}
            return results + await _empty_scan_outputs(run, layer, body, given, list(stacks))
        for stack in stacks.values():
            while len(stack) > 1:
                await join(stack, min(len(stack), FAN_IN))
            results.append(values[stack[0]])
        return results


async def _empty_scan_outputs(
    run: StageRunner, layer: Layer, body: Stage, given: Mapping[str, Data], names: Sequence[str]
) -> list[Data]:
    """Returns the scan outputs of a loop that never ran. Types that its body does not declare come from tracing it."""
    declared = list(layer.attributes["body"].outputs.values())[len(body.outputs) - len(names) :]
    types = {
        name: TensorType(x.dtype, None if x.shape is None else (0, *x.shape))
        for name, x in zip(names, declared, strict=True)
    }
    if any(dtype is None or shape is None for dtype, shape in types.values()):
        with suppress(GraphError, InputError):  # A body need not suit the values of a loop that does not run it.
            types |= await run.output_types(body, given)
    return [
        np.empty((0, *(size if isinstance(size, int) else 0 for size in (shape or ())[1:])), dtype or np.float32)
        for dtype, shape in map(types.__getitem__, names)
    ]
