"""The rule that picks a kernel. It lists all that can compute a step, the likely fastest first."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from lahar.graphs.layout import fastest_axis, slides
from lahar.graphs.passes.products import unpacks
from lahar.graphs.primitives import Attend, MatMul, Pad, Reduce
from lahar.graphs.recurrence import Recurrence
from lahar.graphs.sizes import Sizes, product
from lahar.graphs.steps import Step, is_free
from lahar.graphs.target import Target
from lahar.graphs.values import Value, ancestry
from lahar.shaders.attention import SIDE, attention
from lahar.shaders.cooperative_tile import cooperative_tile
from lahar.shaders.elements import Elements
from lahar.shaders.elementwise import elementwise
from lahar.shaders.matrix_vector import matrix_vector
from lahar.shaders.recurrence import recurrence
from lahar.shaders.rows import rows
from lahar.shaders.shared_tile import shared_tile
from lahar.shaders.slabs import is_transposed
from lahar.shaders.spirv import F16
from lahar.shaders.spread import Spread, spread
from lahar.shaders.wide_tile import wide_tile

SHARED_TILES = [
    # height, width, depth, lanes, lanes across. None takes more than the 16 KiB that every device has.
    (128, 128, 16, 256, 16),
    (128, 64, 16, 128, 8),
    (128, 32, 16, 128, 8),
    (64, 64, 16, 128, 16),
    (32, 32, 32, 128, 8),
    (16, 32, 32, 64, 8),
]

COOPERATIVE_TILES = [
    # height and width, in matrices; subgroups down and across.
    (8, 8, 2, 4),
    (4, 4, 2, 2),
    (2, 2, 2, 2),
]

SLIGHT = 4096
"""Elements, or multiply-adds."""

UNROLLED = 25
"""A row no longer than this is read by one lane, with no loop."""


class Design(NamedTuple):
    build: Callable[..., Elements]
    options: tuple[Any, ...] = ()

    def __str__(self) -> str:
        return " ".join(map(str, (self.build.__name__, *self.options)))


def candidates(step: Step, target: Target, sizes: Sizes) -> list[Design]:
    match step.core and step.core.primitive, target.family:
        case None, _ if isinstance(step.result.primitive, Recurrence):
            return [Design(recurrence)]
        case None, _:
            return [Design(elementwise, (_spread(step, target, 8 if len(step.members) < 16 else 2),))]
        case MatMul(), "software":
            return _software_products(step, target, sizes)
        case MatMul(), _:
            return _products(step, target, sizes)
        case Attend(), _:
            return _attention(step, target, sizes)
    return _reductions(step, target, sizes)


def _is_slight(step: Step) -> bool:
    """Whether it is always over so soon that the shortest kernel is the best. A driver takes long to compile."""
    core = step.core
    work = step.result.shape if not core else (*core.inputs[0].shape, core.shape[-1] if core.inputs[1:] else 1)
    return all(isinstance(size, int) for size in work) and product(work) <= SLIGHT


def _spread(step: Step, target: Target, vectors: int) -> Spread:
    share = spread(target, vectors)
    return share._replace(each=1) if _is_slight(step) else share


def _software_products(step: Step, target: Target, sizes: Sizes) -> list[Design]:
    assert step.core
    count = step.core.shape[-2]
    if _is_slight(step):
        heights = [1]
    elif not target.uniform_pointers:
        heights = [1, 8] if sizes(count) <= 2 else [16, 8]
    elif isinstance(count, int):
        heights = [math.ceil(count / math.ceil(count / most)) for most in (6, 4, 12)]
    else:
        # Twelve sums, two columns and an element fill 15 of AVX2's registers.
        heights = [1, 2] if sizes(count) <= 2 else [6, 4, 12]
    return [Design(wide_tile, (height,)) for height in dict.fromkeys(heights)]


def _products(step: Step, target: Target, sizes: Sizes) -> list[Design]:
    assert step.core
    (a, b), (*batch, count, columns) = step.core.inputs, sizes.shape(step.core.shape)

    def cost(design: Design) -> int:
        """The busiest core's tiles, times the work in one. Staging an element is taken to cost 32 multiply-adds."""
        height, width = map(int, design.options[:2])
        tiles = math.prod(batch) * math.ceil(count / height) * math.ceil(columns / width)
        return math.ceil(tiles / target.cores) * (height * width + 32 * (height + width))

    fitting = [tile for tile in SHARED_TILES if tile[0] <= target.tallest_tile and tile[3] <= target.lanes]
    tiles = sorted((Design(shared_tile, tile) for tile in fitting), key=cost)
    if count <= 8:
        depth = sizes(a.shape[-1])
        if is_transposed(b):
            short = depth <= 8 * (32 if unpacks(b) else target.quantum)
        else:
            short = depth <= 32 or math.prod(batch) * columns >= 2 * target.cores * 16 * target.quantum
        height = 1 if count <= 2 else 4
        return [*(Design(matrix_vector, (height, team)) for team in ((8, 32) if short else (32, 8))), tiles[0]]
    if target.matrices and all(_in_halves(side, step) for side in (a, b)):
        m, n, depth = target.matrices
        cooperative = [  # Where subgroups are of 16, a lane has half the registers.
            Design(cooperative_tile, (height * m, width * n, 2 * depth, down, across))
            for height, width, down, across in COOPERATIVE_TILES
            if down * across * target.subgroup <= target.lanes and (height < 8 or target.subgroup != 16)
        ]
        return [*sorted(cooperative, key=cost), tiles[0]]
    return tiles


def _in_halves(side: Value, step: Step) -> bool:
    """Whether it is stored as half floats and only moved from there, so that staging it as such loses nothing."""
    return all(
        x.dtype == F16 if x in step.operands else is_free(x) or (isinstance(x.primitive, Pad) and x.primitive.fill == 0)
        for x in ancestry([side], step.operands.__contains__)
    )


def _attention(step: Step, target: Target, sizes: Sizes) -> list[Design]:
    assert step.core
    *batch, queries, features = sizes.shape(step.core.shape)
    if queries <= 8:
        return [Design(attention, shape) for shape in [(8, 64), (16, 128)]]
    tallest = min(128 // math.ceil(features / SIDE), target.tallest_tile // 2)
    heights = [height for height in (64, 32, 16) if height <= tallest]
    filling = [
        height
        for height in heights
        if height < 2 * queries and math.prod(batch) * math.ceil(queries / height) >= 2 * target.cores
    ]
    return [Design(attention, (height, 128)) for height in dict.fromkeys([*filling, *reversed(heights)])]


def _reductions(step: Step, target: Target, sizes: Sizes) -> list[Design]:
    """The options are how rows are spread over lanes, how a row's elements are, and how many windows a lane takes."""
    assert step.core and isinstance(step.core.primitive, Reduce)
    source, axes, quantum = step.core.inputs[0], step.core.primitive.axes, target.quantum
    length, count = math.prod(sizes(source.shape[axis]) for axis in axes), math.prod(sizes.shape(step.core.shape))
    fixed, alone = all(isinstance(source.shape[axis], int) for axis in axes), Spread(1, 1)
    software = target.family == "software"
    windows = not software and any(map(slides, step.members))

    options: list[tuple[Spread, Spread, int]]
    if fixed and 0 < length <= (49 if windows else UNROLLED):
        # Depthwise convolutions and pools: neighbouring windows overlap, and a lane loads what they share once.
        sharing = [n for n in (4, 2) if windows and n * quantum <= min(512 // length, target.tallest_tile // 4)]
        filling = [n for n in sharing if count >= 2 * target.cores * 64 * quantum * n]
        options = [(_spread(step, target, 2), Spread(1, length), n) for n in dict.fromkeys([*filling, 1, *sharing])]
    elif fastest_axis(source) not in axes:
        options = [(_spread(step, target, 2), alone, 1)] + [(Spread(8, quantum), Spread(16, 1), 1)] * (not software)
        options = options if count >= 2 * target.cores * 64 * quantum else options[::-1]
    elif target.uniform_pointers:
        options = [(alone, spread(target, 4), 1)]
    elif software:
        options = [(Spread(target.subgroup, 1), Spread(1, 4), 1)]
    else:
        most = 32 if count >= 8 * target.cores and length <= 1024 else 128
        best = next(team for team in (8, 32, 128) if team == most or team * quantum >= length)
        options = [(Spread(128 // n, 1), Spread(n, quantum), 1) for n in dict.fromkeys([best, 8, 32, 128])]
    return [Design(rows, each) for each in options]
