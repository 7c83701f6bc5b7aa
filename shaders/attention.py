"""Flash attention: a tile of queries walks along the keys, and its scores never leave the workgroup.

Each query keeps its highest logit so far. When that rises, what it has summed is scaled down to match. The highest
starts at the lowest finite float and not at -inf, whose difference from itself is NaN.
"""

import math
from functools import partial, reduce

import numpy as np

from lahar.graphs.primitives import Attend, MatMul
from lahar.graphs.sizes import ceil_div
from lahar.shaders.elements import Elements, Job
from lahar.shaders.functions import compute
from lahar.shaders.language import Var
from lahar.shaders.products import start_tile
from lahar.shaders.sharing import barrier, fold_lanes
from lahar.shaders.slabs import Slabs, fetch
from lahar.shaders.spirv import F32

SIDE, TEAM = 32, 8
"""Keys, and the features of a head, come SIDE at a time. A TEAM of lanes shares each query."""


def attention(job: Job, height: int, lanes: int) -> Elements:
    core = job.step.core
    assert core and isinstance(core.primitive, Attend)
    (logits, values), (queries, features), keys = core.inputs, core.shape[-2:], core.inputs[0].shape[-1]
    scores = next((x for x in job.step.members if isinstance(x.primitive, MatMul)), None)
    elements, batch, tile_row, _ = start_tile(job, height, int(features), lanes, subgroups=job.target.subgroup > 1)
    k, top, slabs = elements.k, tile_row * height, Slabs(elements.k, height, SIDE, SIDE, TEAM)
    lowest = k.constant(float(np.finfo(F32).min), F32)
    sums = {first: slabs.zeros() for first in range(0, int(features), SIDE)}
    highest, totals = ([k.cell(start) for _ in slabs.rows] for start in (lowest, k.constant(0, F32)))

    with k.loop(ceil_div(keys, SIDE)) as turn:
        left, products = turn * SIDE, slabs.zeros()
        if scores:
            with k.loop(ceil_div(scores.inputs[0].shape[-1], SIDE)) as part:
                lefts = fetch(elements, scores.inputs[0], (*batch, top, part * SIDE), -1, (height, SIDE))
                rights = fetch(elements, scores.inputs[1], (*batch, part * SIDE, left), -2, (SIDE, SIDE))
                lefts.put(slabs.lefts, SIDE // 4)
                rights.put(slabs.rights, SIDE // 4)
                barrier(k)
                slabs.multiply(products)
                barrier(k)

        real = [k.inside((left + j, keys)) for j in slabs.columns]
        tile = [
            [
                elements.read(logits, (*batch, top + i, left + j), {scores: cell.get()} if scores else {})
                for j, cell in zip(slabs.columns, row, strict=True)
            ]
            for i, row in zip(slabs.rows, products, strict=True)
        ]
        olds = [cell.get() for cell in highest]
        own = [reduce(_higher, map(partial(_or, lowest), real, row), old) for row, old in zip(tile, olds, strict=True)]
        for number, (old, new) in enumerate(zip(olds, fold_lanes(_higher, own, TEAM), strict=True)):
            shares = list(map(partial(_or, 0), real, (compute("exp", [x - new], F32) for x in tile[number])))
            slabs.lefts[(slabs.rows[number] * SIDE + slabs.columns[0]) // 4] = shares
            scale = compute("exp", [old - new], F32)
            highest[number].set(new)
            totals[number].set(sum(shares, totals[number].get() * scale))
            for cell in (cell for block in sums.values() for cell in block[number]):
                cell.set(cell.get() * scale)

        for first, block in sums.items():
            fetch(elements, values, (*batch, left, first), -2, (SIDE, SIDE)).put(slabs.rights, SIDE // 4)
            barrier(k)
            slabs.multiply(block)
            barrier(k)

    blind = k.index(keys).equals(0).select(k.constant(0, F32), 0 if core.primitive.forgiving else math.nan)
    factors = [x.equals(0).select(blind, 1 / x) for x in fold_lanes(Var.__add__, [x.get() for x in totals], TEAM)]
    elements.write(
        [
            ((*batch, top + i, at + j), {core: cell.get() * factor}, k.inside((top + i, queries), (at + j, features)))
            for at, block in sums.items()
            for i, row, factor in zip(slabs.rows, block, factors, strict=True)
            for j, cell in zip(slabs.columns, row, strict=True)
        ]
    )
    return elements


def _higher(a: Var, b: Var) -> Var:
    return compute("maximum", [a, b], F32)


def _or(otherwise: Var | float, condition: Var | None, x: Var) -> Var:
    return condition.select(x, otherwise) if condition else x
