"""Kernel selection. `RULES`, at the end, is the one table from a primitive to the kernels that compute it."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from lahar.graphs.errors import UnsupportedError
from lahar.graphs.ir.dtypes import E8M0
from lahar.graphs.ir.layout import fastest_axis
from lahar.graphs.ir.primitives import (
    Attention,
    Bits,
    Concat,
    Copy,
    FoldBarrier,
    Gather,
    Iota,
    Map,
    MatMul,
    Merge,
    Pad,
    PoolRows,
    Primitive,
    Reduce,
    Reshape,
    RoiPool,
    Scan,
    Scatter,
    SizeData,
    Suppress,
    View,
    WinogradInput,
    WinogradOutput,
    Words,
    slides,
)
from lahar.graphs.ir.recurrence import Recurrence
from lahar.graphs.ir.sizes import Sizes, product, replaced
from lahar.graphs.ir.steps import Step, is_free
from lahar.graphs.ir.target import Target
from lahar.graphs.ir.values import Value, toposort
from lahar.graphs.passes.attention import is_few
from lahar.graphs.passes.lowering.sort import BITONIC_BLOCK
from lahar.graphs.passes.lowering.splitting import CHUNK
from lahar.graphs.passes.matmul import GEMV_ROWS, is_dequantized
from lahar.shaders.codegen.elements import Elements
from lahar.shaders.codegen.spread import Spread, spread
from lahar.shaders.kernels.depthwise import depthwise
from lahar.shaders.kernels.elementwise import elementwise
from lahar.shaders.kernels.flash_decoding import flash_decoding, team_size
from lahar.shaders.kernels.gpu.bitonic_sort import bitonic_sort
from lahar.shaders.kernels.gpu.block_scan import block_scan
from lahar.shaders.kernels.gpu.cooperative_attention import WIDEST_HEAD, cooperative_attention
from lahar.shaders.kernels.gpu.cooperative_tile import cooperative_tile
from lahar.shaders.kernels.gpu.flash_attention import SIDE, flash_attention
from lahar.shaders.kernels.gpu.gemv import gemv
from lahar.shaders.kernels.gpu.segmented_scatter import segmented_scatter
from lahar.shaders.kernels.gpu.shared_tile import shared_tile
from lahar.shaders.kernels.gpu.staging import is_transposed
from lahar.shaders.kernels.merge import merge_by_rank
from lahar.shaders.kernels.recurrence import recurrence
from lahar.shaders.kernels.reduction import reduction
from lahar.shaders.kernels.roi_pool import roi_pool
from lahar.shaders.kernels.scan import serial_scan
from lahar.shaders.kernels.scatter import serial_scatter, unique_scatter
from lahar.shaders.kernels.software.wide_tile import wide_tile
from lahar.shaders.kernels.suppress import suppress
from lahar.shaders.kernels.winograd import winograd
from lahar.shaders.spirv.assembler import F16

SHARED_TILES = [
    # height, width, depth, lanes, lanes across. None takes more than the 16 KiB that every device has.
    (128, 128, 16, 256, 16),
    (128, 64, 16, 128, 8),
    (128, 32, 16, 128, 8),
    (64, 64, 16, 128, 16),
    (64, 64, 32, 256, 16),
    (32, 32, 32, 128, 8),
    (16, 32, 32, 64, 8),
]

COOPERATIVE_TILES = [
    # height and width, in matrices; subgroups down and across.
    (8, 8, 2, 2),
    (8, 8, 2, 4),
    (4, 4, 2, 2),
    (2, 2, 2, 2),
]

DEPTHWISE_BLOCKS = [(2, 4), (1, 4), (1, 2), (1, 1)]

TINY = 4096
"""A step of no more elements, or multiply-adds, takes less time to run than a larger kernel would to compile."""

UNROLLED = 25
"""A row no longer than this is read by one lane, with no loop."""


class KernelConfig(NamedTuple):
    """A kernel generator, with the arguments that it takes after the `KernelSpec`."""

    build: Callable[..., Elements]
    options: tuple[Any, ...] = ()

    def __str__(self) -> str:
        return " ".join(map(str, (self.build.__name__, *self.options)))


Selector: TypeAlias = Callable[[Step, Target, Sizes], list[KernelConfig]]


def candidates(step: Step, target: Target, sizes: Sizes) -> list[KernelConfig]:
    """Every kernel that can compute a step, the likely fastest first. `lahar tune` times the others."""
    value = step.result if step.core is None else step.core
    if not (rule := RULES.get(type(value.primitive), {}).get(target.family)):
        raise UnsupportedError(f"layer {value.layer!r} needs {value.primitive}, which this device has no kernel for")
    return rule(step, target, sizes)


def _elementwise(step: Step, target: Target, sizes: Sizes) -> list[KernelConfig]:
    share = _spread(step, target, 8 if len(step.members) < 16 else 2)
    return [KernelConfig(elementwise, (each,)) for each in dict.fromkeys([share, share._replace(each=1)])]


def _is_tiny(step: Step) -> bool:
    """Whether it is always over so soon that the shortest kernel is the best. A driver takes long to compile."""
    core = step.core
    work = step.result.shape if core is None else (*core.inputs[0].shape, core.shape[-1] if core.inputs[1:] else 1)
    return all(isinstance(size, int) for size in work) and product(work) <= TINY


def _spread(step: Step, target: Target, vectors: int) -> Spread:
    share = spread(target, vectors)
    return share._replace(each=1) if _is_tiny(step) else share


def _software_matmul(step: Step, target: Target, sizes: Sizes) -> list[KernelConfig]:
    assert step.core is not None
    count, columns = step.core.shape[-2:]
    if _is_tiny(step):
        heights = [1]
    elif not target.uniform_pointers:
        heights = [1, 8] if sizes(count) <= 2 else [16, 8]
    else:
        tallest = min(target.simd_accumulators * target.subgroup // target.panel_width(columns), 12)
        heights = [tallest, 4, 2 * tallest] if isinstance(count, int) or sizes(count) > 2 else [1, 2]
        if isinstance(count, int):
            heights = [math.ceil(count / math.ceil(count / most)) for most in heights]
        elif tallest < sizes(count) <= GEMV_ROWS and is_dequantized(step.core.inputs[1]):
            heights.insert(0, GEMV_ROWS // 2)  # A batch of tokens in quantised weights: two even tiles waste no rows.
    return [KernelConfig(wide_tile, (height,)) for height in dict.fromkeys(heights)]


def _gpu_matmul(step: Step, target: Target, sizes: Sizes) -> list[KernelConfig]:
    assert step.core is not None
    (a, b), (*batch, count, columns) = step.core.inputs, sizes.shape(step.core.shape)

    def cost(config: KernelConfig) -> int:
        """The busiest core's tiles, times the work in one. Staging an element is taken to cost 32 multiply-adds."""
        height, width = map(int, config.options[:2])
        tiles = math.prod(batch) * math.ceil(count / height) * math.ceil(columns / width)
        return math.ceil(tiles / target.cores) * (height * width + 32 * (height + width))

    fitting = [x for x in SHARED_TILES if x[0] * x[1] <= x[3] * target.accumulators and x[3] <= target.lanes]
    tiles = sorted((KernelConfig(shared_tile, tile) for tile in fitting), key=cost)
    if count <= GEMV_ROWS or len(step.matmuls) > 1:
        depth = sizes(a.shape[-1])
        if is_transposed(b):
            short = depth <= 8 * (32 if is_dequantized(b) else target.vector_width)
        else:
            short = depth <= 32 or math.prod(batch) * columns >= 2 * target.cores * 16 * target.vector_width
        height = 1 if count <= 2 else 4
        gemvs = [KernelConfig(gemv, (height, team)) for team in ((8, 32) if short else (32, 8))]
        return gemvs if len(step.matmuls) > 1 else [*gemvs, tiles[0]]
    if target.precision != "fp16" or not all(_in_fp16(side, step) for side in (a, b)):
        return tiles
    if target.matrices:
        m, n, depth = target.matrices
        cooperative = [  # Where subgroups are of 16, a lane has half the registers.
            KernelConfig(cooperative_tile, (height * m, width * n, 2 * depth, down, across))
            for height, width, down, across in COOPERATIVE_TILES
            if down * across * target.subgroup <= target.lanes and (height < 8 or target.subgroup != 16)
        ]
        return [*sorted(cooperative, key=cost), tiles[0]]
    packed = [(*x[:2], 32, x[3], min(x[4], x[1] // 8), "fp16") for x in fitting]
    return [*sorted((KernelConfig(shared_tile, tile) for tile in packed), key=cost), tiles[0]]


def _in_fp16(side: Value, step: Step) -> bool:
    """Whether it is stored as fp16 or as bytes, and only moved from there, so that staging it as fp16 loses nothing."""

    def is_exact(x: Value) -> bool:
        if x in step.operands:
            return x.dtype == F16 or (x.dtype.itemsize == 1 and x.dtype != E8M0)
        widens = x.primitive == Map("cast") and x.dtype.kind == "f" and x.inputs[0].dtype.itemsize == 1
        return widens or is_free(x) or (isinstance(x.primitive, Pad) and x.primitive.fill == 0)

    return all(map(is_exact, toposort([side], step.operands.__contains__)))


def _decoding_heights(step: Step, target: Target) -> list[int]:
    """How many queries a workgroup may take, most first. Their queries and outputs have to fit a lane's registers."""
    assert step.core is not None
    queries, features = step.core.inputs[0].shape[-2], int(step.core.inputs[1].shape[-1])
    most = max(min(32 * team_size(target) // features, 4), 1)
    even = math.ceil(queries / math.ceil(queries / most)) if isinstance(queries, int) and queries else most
    return list(dict.fromkeys([even, 1]))


def _software_attention(step: Step, target: Target, sizes: Sizes) -> list[KernelConfig]:
    return [KernelConfig(flash_decoding, (height, 1)) for height in _decoding_heights(step, target)]


def _gpu_attention(step: Step, target: Target, sizes: Sizes) -> list[KernelConfig]:
    assert step.core is not None
    *batch, queries, features = sizes.shape(step.core.shape)
    if is_few(step.core.inputs[0].shape[-2]) and target.subgroup > 1:
        teams = 128 // team_size(target)
        return [KernelConfig(flash_decoding, (height, teams)) for height in _decoding_heights(step, target)]
    if queries <= 8:
        return [KernelConfig(flash_attention, shape) for shape in [(8, 64), (16, 128)]]
    tallest = max(2 * target.accumulators // max(math.ceil(features / SIDE), 2), 16)
    heights = [height for height in (64, 32, 16) if height <= tallest]
    filling = [
        height
        for height in heights
        if height < 2 * queries and math.prod(batch) * math.ceil(queries / height) >= 2 * target.cores
    ]
    scalar = [KernelConfig(flash_attention, (height, 128)) for height in dict.fromkeys([*filling, *reversed(heights)])]
    return [KernelConfig(cooperative_attention, (4,)), scalar[0]] if _suits_tensor_cores(step, target) else scalar


def _suits_tensor_cores(step: Step, target: Target) -> bool:
    """Whether attention's queries, keys and values are all in fp16, and narrow enough."""
    if not (step.core is not None and step.matmuls and target.matrices and target.attends_in_matrices):
        return False
    (queries, keys), values = step.matmuls[0].inputs, step.core.inputs[1]
    fits = (
        max(int(queries.shape[-1]), int(values.shape[-1])) <= WIDEST_HEAD and target.subgroup <= 4 * target.matrices[0]
    )
    return fits and all(_in_fp16(side, step) for side in (queries, keys, values))


def _reduction(step: Step, target: Target, sizes: Sizes) -> list[KernelConfig]:
    """The options are how rows are spread over lanes, and how a row's elements are."""
    assert step.core is not None and isinstance(step.core.primitive, Reduce)
    source, axes, vector_width = step.core.inputs[0], step.core.primitive.axes, target.vector_width
    length, count = math.prod(sizes(source.shape[axis]) for axis in axes), math.prod(sizes.shape(step.core.shape))
    fixed, alone = all(isinstance(source.shape[axis], int) for axis in axes), Spread(1, 1)
    software = target.subgroup_is_simd
    if fixed and length and _is_one_window(step):
        return _depthwise(step, target, count)

    options: list[tuple[Spread, Spread]]
    if fixed and 0 < length <= UNROLLED:
        share = _spread(step, target, 2)
        options = [(share, Spread(1, length))] + [(share, alone)] * (not software)
        if share.each * length > target.accumulators // 2 and not software:
            options = [(share._replace(each=min(share.each, 4)), alone), (share._replace(each=1), Spread(1, length))]
            options = options if _reductions(step) == 1 else options[::-1]
    elif fastest_axis(source) not in axes:
        options = [(_spread(step, target, 2), alone)] + [(Spread(8, vector_width), Spread(16, 1))] * (not software)
        options = options if count >= 2 * target.cores * 64 * vector_width else options[::-1]
    elif target.uniform_pointers:
        options = [(Spread(1, 2 if count > 2 else 1), spread(target, 4))]
    elif software:
        options = [(Spread(target.subgroup, 1), Spread(1, 4))]
    else:
        most = 32 if count >= 8 * target.cores and length <= 1024 else 128
        best = next(team for team in (8, 32, 128) if team == most or team * vector_width >= length)
        options = [(Spread(128 // n, 1), Spread(n, vector_width)) for n in dict.fromkeys([best, 8, 32, 128])]
    return [KernelConfig(reduction, each) for each in options]


def _reductions(step: Step) -> int:
    return sum(isinstance(x.primitive, Reduce) for x in step.members)


def _is_one_window(step: Step) -> bool:
    """Whether its one reduction is over sliding windows, and each gives one element of the result."""
    assert step.core is not None
    return _reductions(step) == 1 and any(map(slides, step.members)) and step.result.count == step.core.count


def _depthwise(step: Step, target: Target, count: int) -> list[KernelConfig]:
    """The largest block that fits a lane's registers, and leaves enough workgroups."""
    if _is_tiny(step):
        return [KernelConfig(depthwise, (_spread(step, target, 1), 1, 1))]
    share = spread(target, 1) if target.subgroup_is_simd else Spread(64, 4)
    blocks = [(height, width) for height, width in DEPTHWISE_BLOCKS if 8 * height * width <= target.accumulators]
    filling = [block for block in blocks if count >= 2 * target.cores * share.width * math.prod(block)]
    return [KernelConfig(depthwise, (share, *block)) for block in dict.fromkeys([*filling, *reversed(blocks)])]


def _winograd(step: Step, target: Target, sizes: Sizes) -> list[KernelConfig]:
    return [KernelConfig(winograd, (spread(target, 1) if target.subgroup_is_simd else Spread(64, 1),))]


def _recurrence(step: Step, target: Target, sizes: Sizes) -> list[KernelConfig]:
    return [KernelConfig(recurrence)]


def _software_scan(step: Step, target: Target, sizes: Sizes) -> list[KernelConfig]:
    return [KernelConfig(serial_scan, (target.subgroup,))]


def _gpu_scan(step: Step, target: Target, sizes: Sizes) -> list[KernelConfig]:
    """A lane for each line is best if lines are short, or so many that they fill the device with loads that merge."""
    assert step.core is not None and isinstance(step.core.primitive, Scan)
    scan, shape = step.core.primitive, sizes.shape(step.core.shape)
    length, lines = scan.chunk or shape[scan.axis], math.prod(replaced(shape, scan.axis))
    configs = [KernelConfig(serial_scan, (64,)), KernelConfig(block_scan, (2 if length <= 256 else CHUNK // 128,))]
    if not scan.may_regroup(step.core.dtype):
        return configs[:1]
    across = fastest_axis(step.core.inputs[0]) != scan.axis and lines >= 64 * target.cores
    return configs if length <= 32 or across else configs[::-1]


def _software_merge(step: Step, target: Target, sizes: Sizes) -> list[KernelConfig]:
    return [KernelConfig(merge_by_rank, (64,))]


def _gpu_merge(step: Step, target: Target, sizes: Sizes) -> list[KernelConfig]:
    merge = step.result.primitive
    assert isinstance(merge, Merge)
    block = sizes(merge.blocks(step.result.inputs[0].shape[-1])[1])
    if merge.run == 1 and 64 < block <= BITONIC_BLOCK:
        return [KernelConfig(bitonic_sort, (256 if block <= 256 else BITONIC_BLOCK,))]
    return [KernelConfig(merge_by_rank, (64,))]


def _software_scatter(step: Step, target: Target, sizes: Sizes) -> list[KernelConfig]:
    assert isinstance(step.result.primitive, Scatter)
    if step.result.primitive.unique:
        return [KernelConfig(unique_scatter, (spread(target, 2),))]
    return [KernelConfig(serial_scatter, (target.subgroup,))]


def _gpu_scatter(step: Step, target: Target, sizes: Sizes) -> list[KernelConfig]:
    assert isinstance(step.result.primitive, Scatter)
    if step.result.primitive.unique:
        return [KernelConfig(unique_scatter, (spread(target, 2),))]
    return [KernelConfig(segmented_scatter) if step.result.primitive.sorted else KernelConfig(serial_scatter, (64,))]


def _suppress(step: Step, target: Target, sizes: Sizes) -> list[KernelConfig]:
    return [KernelConfig(suppress, (target.subgroup if target.subgroup_is_simd else max(target.subgroup, 64),))]


def _roi_pool(step: Step, target: Target, sizes: Sizes) -> list[KernelConfig]:
    return [KernelConfig(roi_pool, (spread(target, 4),))]


_ELEMENTWISE = Map, View, Reshape, FoldBarrier, Copy, Pad, Concat, Gather, PoolRows, Bits, Words, Iota, SizeData

RULES: dict[type[Primitive], dict[str, Selector]] = {
    MatMul: {"gpu": _gpu_matmul, "software": _software_matmul},
    Attention: {"gpu": _gpu_attention, "software": _software_attention},
    Reduce: {"gpu": _reduction, "software": _reduction},
    Scan: {"gpu": _gpu_scan, "software": _software_scan},
    Merge: {"gpu": _gpu_merge, "software": _software_merge},
    Scatter: {"gpu": _gpu_scatter, "software": _software_scatter},
    Suppress: {"gpu": _suppress, "software": _suppress},
    RoiPool: {"gpu": _roi_pool, "software": _roi_pool},
    WinogradInput: {"gpu": _winograd, "software": _winograd},
    WinogradOutput: {"gpu": _winograd, "software": _winograd},
    Recurrence: {"gpu": _recurrence, "software": _recurrence},
    **{primitive: {"gpu": _elementwise, "software": _elementwise} for primitive in _ELEMENTWISE},
}
"""For the primitive that a step is built around, and each family of device, the rule that lists its kernels."""
