"""The two transforms of Winograd's minimal filtering, which passes/winograd.py puts around a matmul.

F(m×m, 3×3) computes a tile of m × m outputs as Aᵀ [(G w Gᵀ) ∘ (Bᵀ x B)] A, from a patch x of (m + 2) × (m + 2) inputs.
The matrices come from evaluating polynomials at m + 1 points and at infinity, and interpolating their product.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lahar.graphs.ir.dtypes import Array
from lahar.graphs.ir.primitives.base import Batch, Node, Primitive, Role
from lahar.graphs.ir.sizes import Shape, Size, Sizes

POINTS = {2: (0, 1, -1), 4: (0, math.sqrt(0.5), -math.sqrt(0.5), math.sqrt(2), -math.sqrt(2))}
"""The interpolation points for each m. Those for 4 are nearer to ±1 than the usual ±1 and ±2, and lose fewer bits."""


class Matrices(NamedTuple):
    inputs: Array
    """Bᵀ."""
    filters: Array
    """G."""
    outputs: Array
    """Aᵀ."""


@cache
def matrices(tile: int) -> Matrices:
    def evaluation(terms: int) -> Array:
        return np.vstack([np.vander(POINTS[tile], terms, increasing=True), np.eye(terms)[-1]])

    interpolation = np.linalg.inv(evaluation(tile + 2)).T.round(14)
    # Scaled so that each row of Bᵀ ends in a 1, which saves multiplications in every run. G makes up for it, once.
    scales = np.array([[row[row != 0][-1]] for row in interpolation])
    return Matrices(interpolation / scales, evaluation(3) * scales, evaluation(tile).T)


@dataclass(frozen=True)
class Winograd(Primitive):
    tile: int

    role = Role.CORE

    def mixes_rows(self, node: Node, batch: Batch) -> str | None:
        return "cuts images into tiles"

    def operations(self, node: Node) -> Size:
        return 8 * node.count


class WinogradInput(Winograd):
    """Transforms padded images (batch, height, width, channels) to ((m + 2)², batch, down, across, channels)."""

    def shape(self, inputs: Sequence[Node]) -> Shape:
        batch, height, width, channels = inputs[0].shape
        return (self.tile + 2) ** 2, batch, (height - 2) // self.tile, (width - 2) // self.tile, channels

    def evaluate(self, inputs: Sequence[Array], shape: tuple[int, ...], sizes: Sizes) -> Array:
        patches = sliding_window_view(inputs[0], (self.tile + 2,) * 2, (1, 2))[:, :: self.tile, :: self.tile]
        matrix = matrices(self.tile).inputs
        return np.moveaxis(np.asarray(matrix @ patches @ matrix.T).reshape(*shape[1:], shape[0]), -1, 0)

    def rereads(self, node: Node, position: int) -> bool:
        return False


class WinogradOutput(Winograd):
    """Transforms the matmul's products back to (batch, height, width, outputs). The last tiles may be cut short.

    The other inputs are the same padded image that `WinogradInput` takes, and the filters (channels, 3, 3, outputs).
    The result is their convolution, which a kernel sums directly where the products are not precise enough to give it.
    """

    def shape(self, inputs: Sequence[Node]) -> None:
        return None

    def evaluate(self, inputs: Sequence[Array], shape: tuple[int, ...], sizes: Sizes) -> Array:
        (_, image, filters), (_, height, width, _) = inputs, shape
        windows = sliding_window_view(image, (3, 3), (1, 2))[:, :height, :width]
        return np.tensordot(windows, filters, 3)
