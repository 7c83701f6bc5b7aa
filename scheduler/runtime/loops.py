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
from lahar.graphs.tracing.stages import NEXT, TRIPS, LoopBody, Stage
from lahar.scheduler.memory.tensors import DeviceArray
from lahar.scheduler.runtime.copy_stages import concat_stage
from lahar.scheduler.runtime.feeds import Data

FEWEST_REPEATED = 4
"""A shorter loop saves too few submissions to pay for compiling its body twice."""

FAN_IN = 8
"""Scan outputs are concatenated this many at a time, so a long loop holds few tensors and seldom copies each."""


class StageRunner(Protocol):
    """What a loop needs of the run that it is part of. `Run` describes each method."""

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
    run: StageRunner, layer: Layer, body: LoopBody, inputs: Sequence[Any], around: Mapping[str, Data]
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
    run: StageRunner, body: LoopBody, inputs: Sequence[Any], around: Mapping[str, Data]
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
    """Runs any loop, with each iteration as stages of its own. The body's inputs and outputs are in ONNX's order."""
    trips, condition, *initial = inputs
    iteration, condition_input, *carried = list(body.inputs)[: len(inputs)]
    condition_output, *results = body.outputs
    scanned = results[len(carried) :]
    on_host = {output for name, output in zip(carried, results, strict=False) if name not in body.tensors}
    keep = tuple(name for name in results if name not in on_host)
    limit, goes_on = math.inf if trips is None else trips.item(), np.array(True) if condition is None else condition

    with run.keep_alive(dict(zip(carried, initial, strict=True))) as values, run.keep_alive({}) as pieces:
        scans = {name: _ScanOutput(run, pieces) for name in scanned}
        for number in count():
            given = {**around, **values, iteration: np.array(number), condition_input: goes_on}
            if number >= limit or not (condition is None or goes_on.item()):
                break
            outputs = await run.run_stages(body, given, keep)
            goes_on = outputs[condition_output]
            values.update((name, outputs[output]) for name, output in zip(carried, results, strict=False))
            for name, scan in scans.items():  # All must be kept alive before any runs a stage to merge.
                scan.append(outputs[name])
            for scan in scans.values():
                await scan.merge(number + 1)
        if not number:
            return [*values.values(), *await _empty_scan_outputs(run, layer, body, given, scanned)]
        return [*values.values(), *[await scan.finish() for scan in scans.values()]]


class _ScanOutput:
    """Collects one scan output of a loop. Its pieces are merged like the digits of a counter in base `FAN_IN`."""

    def __init__(self, run: StageRunner, kept_alive: dict[object, Data]) -> None:
        self._run, self._kept_alive = run, kept_alive
        self._keys: list[object] = []
        """The key of each piece in `kept_alive`, in the order of the iterations."""

    def append(self, piece: Data) -> None:
        self._keys.append(key := object())
        self._kept_alive[key] = piece

    async def merge(self, iterations: int) -> None:
        """Concatenates the last `FAN_IN` pieces, once for each power of `FAN_IN` that divides `iterations`."""
        while iterations % FAN_IN == 0:
            iterations //= FAN_IN
            await self._concatenate_last(FAN_IN)

    async def finish(self) -> Data:
        """Returns the whole output, which stays in `kept_alive`."""
        while len(self._keys) > 1:
            await self._concatenate_last(min(len(self._keys), FAN_IN))
        return self._kept_alive[self._keys[0]]

    async def _concatenate_last(self, pieces: int) -> None:
        given = {str(number): self._kept_alive.pop(key) for number, key in enumerate(self._keys[-pieces:])}
        del self._keys[-pieces:]
        self.append((await self._run.run_stages(concat_stage(pieces, given["0"].dtype), given, ("y",)))["y"])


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
