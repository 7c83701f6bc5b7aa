"""Rounds a matrix to small integers, in blocks of 32 along each row that share a scale, as llama.cpp's Q4_0 does.

Several scales are tried for each block, and the one that loses least is kept. Zero points would lose less still, but
they slow a token down by a quarter.
"""

import numpy as np

from lahar.graphs.ir.dtypes import Array
from lahar.graphs.ir.storage.mapped_file import in_memory
from lahar.graphs.threads import for_each

BLOCK = 32

OVERSHOOTS = {4: (-1.5, -1.0, -0.6, -0.3, 0.0, 0.3, 0.6, 1.0), 8: (0.0,)}
"""For each scale that is tried, how many steps past the lowest code a block's largest weight lies."""

WEIGHTS_AT_A_TIME = 1 << 16
"""So many fit in a core's cache."""


def rounded(matrix: Array, bits: int, importance: Array) -> tuple[Array, Array]:
    """Returns the packed codes and the scale of each row's blocks.

    A weight is (code − 2 ** (bits − 1)) × scale. `importance` is the cost of a squared error in each column.
    """
    matrix, (rows, depth) = in_memory(matrix), matrix.shape
    blocks, step = -(-depth // BLOCK), max(WEIGHTS_AT_A_TIME // depth, 1)
    codes, scales = np.empty((rows, blocks, BLOCK * bits // 8), np.uint8), np.empty((rows, blocks), np.float32)
    costs = _in_blocks(np.broadcast_to(importance, (step, depth)))

    def round_rows(start: int) -> None:
        x = _in_blocks(matrix[start : start + step])
        found, scale = _round_blocks(x, bits, costs[:, : x.shape[1]])
        packed = found if bits == 8 else found[0::2] | found[1::2] << 4
        codes[start : start + step] = packed.T.reshape(-1, *codes.shape[1:])
        scales[start : start + step] = scale.reshape(-1, blocks)

    for_each(round_rows, range(0, rows, step), rows // step)
    return codes, scales


def _in_blocks(rows: Array) -> Array:
    """Returns a column for each block, since NumPy is slow to reduce short rows."""
    padded = np.pad(rows.astype(np.float32), [(0, 0), (0, -rows.shape[1] % BLOCK)])
    return np.ascontiguousarray(padded.reshape(-1, BLOCK).T)


def _round_blocks(x: Array, bits: int, costs: Array) -> tuple[Array, Array]:
    """A scale's sign sends the block's largest weight to the negative codes, of which there is one more."""
    half, low, high = 1 << bits - 1, x.min(0), x.max(0)
    largest = np.where(-low > high, low, high)
    unit = x / np.where(largest == 0, 1, -largest)

    def codes_at(overshoot: Array | float) -> Array:
        codes: Array = np.rint(unit * (half + overshoot)).clip(-half, half - 1)
        return codes

    def fit(codes: Array) -> tuple[Array, Array]:
        """Returns the least-squares scale for these codes, and how much of the block's energy that keeps."""
        weighted = codes * costs
        along, energy = (np.einsum("ij,ij->j", weighted, other) for other in (unit, codes))
        scale = along / np.where(energy == 0, 1, energy)
        return scale, scale * along

    best = np.argmax([fit(codes_at(overshoot))[1] for overshoot in OVERSHOOTS[bits]], axis=0)
    codes = codes_at(np.array(OVERSHOOTS[bits], np.float32)[best])
    return (codes + half).astype(np.uint8), fit(codes)[0] * -largest
