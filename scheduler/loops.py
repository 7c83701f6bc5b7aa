"""Runs a Loop: its body's stages again and again, with the carried values staying on the device."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import count
from typing import TYPE_CHECKING, Any

import numpy as np

from lahar.graphs.graph import Layer, TensorType
from lahar.graphs.primitives import DType
from lahar.graphs.stages import Stage
from lahar.scheduler.execution import Data

if TYPE_CHECKING:
    from lahar.scheduler.run import Run

FAN = 8
"""Scan outputs are joined this many at a time, so that a long loop holds few tensors and copies each few times."""


@cache
def joining(parts: int, dtype: DType) -> Stage:
    """A stage that concatenates its inputs as `y`."""
    names = tuple(map(str, range(parts)))
    return Stage(
        (Layer("join", "Concat", names, ("y",), {"axis": 0}),), ("y",), dict.fromkeys(names, TensorType(dtype, None))
    )


async def run_loop(
    run: Run, layer: Layer, body: Stage, inputs: Sequence[Any], around: Mapping[str, Data]
) -> list[Data]:
    trips, condition, *initial = inputs
    turn, going, *carried = list(body.inputs)[: len(inputs)]
    limit, still = math.inf if trips is None else trips.item(), np.array(True) if condition is None else condition
    stacks: dict[str, list[tuple[str, int]]] = {name: [] for name in body.outputs[1 + len(carried) :]}

    with run.frame(dict(zip(carried, initial, strict=True))) as values:

        async def join(stack: list[tuple[str, int]], parts: int) -> None:
            given = {str(number): values.pop(key) for number, key in enumerate(stack[-parts:])}
            del stack[len(stack) - parts + 1 :]
            values[stack[-1]] = (await run.stages(joining(parts, given["0"].dtype), given, ("y",)))["y"]

        for number in count():
            if number >= limit or not (condition is None or still.item()):
                break
            given = {**around, **{name: values[name] for name in carried}, turn: np.array(number), going: still}
            outputs = await run.stages(body, given, body.outputs[1:])
            still = outputs[body.outputs[0]]
            values.update(zip(carried, map(outputs.__getitem__, body.outputs[1:]), strict=False))
            for name, stack in stacks.items():
                stack.append((name, number))
                values[name, number] = outputs[name]
            done = number + 1
            while done % FAN == 0:
                done //= FAN
                for stack in stacks.values():
                    await join(stack, FAN)

        results = [values[name] for name in carried]
        declared = list(layer.attributes["body"].outputs.values())[1 + len(carried) :]
        for stack, (dtype, shape) in zip(stacks.values(), declared, strict=True):
            while len(stack) > 1:
                await join(stack, min(len(stack), FAN))
            empty = (0, *(size if isinstance(size, int) else 0 for size in shape or ()))
            results.append(values[stack[0]] if stack else np.empty(empty, dtype or np.float32))
        return results
