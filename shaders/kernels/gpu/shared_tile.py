"""Matmul (GEMM) and implicit-GEMM convolution for real GPUs: shared-memory tiles, and a register tile in each lane.

A workgroup computes a `height` × `width` tile of C = A @ B, and takes `depth` of K in each iteration. Its lanes form a
grid that is `across` wide and repeats over the tile. With 4 lanes, 2 across, an accumulator is held by lane:

                                          width
                               +-------------------------------------+
                        depth  |         B, in shared memory         |
                 depth         +-------------------------------------+
            +-------------+    +------------------+------------------+
            |             |    | 0 0 0 0  1 1 1 1 | 0 0 0 0  1 1 1 1 |
            |    A, in    |    | 2 2 2 2  3 3 3 3 | 2 2 2 2  3 3 3 3 |
    height  |   shared    |    +------------------+------------------+
            |   memory    |    | 0 0 0 0  1 1 1 1 | 0 0 0 0  1 1 1 1 |
            |             |    | 2 2 2 2  3 3 3 3 | 2 2 2 2  3 3 3 3 |
            +-------------+    +------------------+------------------+

For a convolution, A is an im2col view of the padded input. The windows are gathered as the tile is loaded, so the
im2col matrix is never stored. An 8-bit matmul is one of words, each with four values of k (passes/quantized/).
"""

from lahar.graphs.ir.sizes import ceil_div
from lahar.shaders.codegen.elements import Elements, KernelSpec
from lahar.shaders.codegen.functions import register_type
from lahar.shaders.kernels.gpu.register_tile import RegisterTile
from lahar.shaders.kernels.gpu.staging import Part, fetch
from lahar.shaders.kernels.tiling import start_tile
from lahar.shaders.spirv.assembler import F16
from lahar.shaders.spirv.workgroup import barrier


def shared_tile(
    spec: KernelSpec, height: int, width: int, depth: int, lanes: int, across: int, staged_as: str = ""
) -> Elements:
    """With "fp16", operands that are stored so stay so in shared memory, which halves the reads from there."""
    core = spec.step.core
    assert core is not None
    (a, b), (rows, columns) = core.inputs, core.shape[-2:]
    elements, batch, tile_row, tile_column = start_tile(spec, height, width, lanes)
    k, top, left, k_tiles = elements.k, tile_row * height, tile_column * width, ceil_div(a.shape[-1], depth)
    tiles = RegisterTile(k, height, width, depth, across, F16 if staged_as else register_type(core.dtype))
    accumulators = tiles.accumulators()

    # Double buffering through registers: iteration i prefetches tile i while it multiplies tile i - 1, which hides the
    # latency of global memory. That takes one iteration more than there are tiles.
    with k.loop(k_tiles + 1) as iteration:
        start = k.clamp(iteration, k_tiles) * depth
        store = fetch(elements, Part(a, (*batch, top, start), -1, tiles.a), Part(b, (*batch, start, left), -2, tiles.b))
        with k.when(k.index(iteration) > 0):
            tiles.multiply(accumulators)
        barrier(k)
        store()
        barrier(k)

    elements.write(
        [
            ((*batch, top + i, left + j), {core: accumulator.get()}, k.inside((top + i, rows), (left + j, columns)))
            for i, row in zip(tiles.rows, accumulators, strict=True)
            for j, accumulator in zip(tiles.columns, row, strict=True)
        ]
    )
    return elements
