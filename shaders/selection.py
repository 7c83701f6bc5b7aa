"""Kernel selection: asks each kernel whether it applies to a step, and sorts those that do by their own costs."""

from lahar.graphs.errors import UnsupportedError
from lahar.graphs.ir.sizes import Sizes
from lahar.graphs.ir.steps import Step
from lahar.graphs.ir.target import Target
from lahar.shaders.kernels.attention.flash_decoding import FlashDecoding
from lahar.shaders.kernels.base import KernelConfig, Problem
from lahar.shaders.kernels.depthwise import Depthwise
from lahar.shaders.kernels.elementwise import Elementwise
from lahar.shaders.kernels.gpu.bitonic_sort import BitonicSort
from lahar.shaders.kernels.gpu.block_scan import BlockScan
from lahar.shaders.kernels.gpu.cooperative_attention import CooperativeAttention
from lahar.shaders.kernels.gpu.cooperative_tile import CooperativeTile
from lahar.shaders.kernels.gpu.dot_tile import DotTile
from lahar.shaders.kernels.gpu.flash_attention import FlashAttention
from lahar.shaders.kernels.gpu.gemv import Gemv
from lahar.shaders.kernels.gpu.segmented_scatter import SegmentedScatter
from lahar.shaders.kernels.gpu.shared_tile import SharedTile
from lahar.shaders.kernels.linear_attention import LinearAttentionKernel
from lahar.shaders.kernels.merge import MergeByRank
from lahar.shaders.kernels.recurrence import PersistentRecurrence, SteppedRecurrence
from lahar.shaders.kernels.reduction import Reduction
from lahar.shaders.kernels.roi_pool import RoiPoolKernel
from lahar.shaders.kernels.scan import SerialScan
from lahar.shaders.kernels.scatter import SerialScatter, UniqueScatter
from lahar.shaders.kernels.software.wide_attention import WideAttention
from lahar.shaders.kernels.software.wide_tile import WideTile
from lahar.shaders.kernels.suppress import SuppressKernel
from lahar.shaders.kernels.winograd import WinogradKernel

KERNELS: list[type[KernelConfig]] = [
    *(Gemv, CooperativeTile, SharedTile, DotTile, WideTile),
    *(FlashDecoding, WideAttention, CooperativeAttention, FlashAttention),
    *(Depthwise, Reduction),
    LinearAttentionKernel,
    *(SerialScan, BlockScan),
    *(MergeByRank, BitonicSort),
    *(UniqueScatter, SegmentedScatter, SerialScatter),
    *(SteppedRecurrence, PersistentRecurrence),
    *(Elementwise, RoiPoolKernel, SuppressKernel, WinogradKernel),
]
"""Every kernel. Of two that cost the same, the earlier is taken."""


def candidates(step: Step, target: Target, sizes: Sizes) -> list[KernelConfig]:
    """Returns every variant of the cheapest kernel for a step, cheapest first, and then the best of each other kernel.

    A plan takes the first unless it spills registers, and `lahar tune` times them all.
    """
    problem, rivals = Problem(step, target, sizes), []
    for kernel in KERNELS:
        suits = type(problem.core.primitive) in kernel.primitives and target.family in kernel.families
        if suits and (kernel.has_prologue or not step.prologue) and kernel.applies(problem):
            rivals.append(sorted(dict.fromkeys(kernel.variants(problem)), key=lambda config: config.cost(problem)))
    if not rivals:
        core = problem.core
        raise UnsupportedError(f"layer {core.layer!r} needs {core.primitive}, which this device has no kernel for")
    favourite, *others = sorted(rivals, key=lambda configs: configs[0].cost(problem))
    return [*favourite, *(configs[0] for configs in others)]
