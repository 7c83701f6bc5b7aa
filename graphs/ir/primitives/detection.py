"""The primitives of object detectors, whose loops are as long as their data says."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise

import numpy as np

from lahar.graphs.ir.dtypes import Array
from lahar.graphs.ir.primitives.base import Batch, Node, Primitive
from lahar.graphs.ir.sizes import Shape, Size, Sizes

IOU_OPERATIONS = 16
SAMPLE_OPERATIONS = 8
"""Four multiply-adds, for one channel."""


@dataclass(frozen=True)
class Suppress(Primitive):
    """Greedy non-maximum suppression, within each of several lists of boxes that lie one after another, best first.

    The inputs are int32 zeros (boxes + lists), the boxes as (low, low, high, high), the int32 starts of the lists
    followed by their end, and the IoU above which a box is dropped. From each list's start on, the result holds the
    numbers of its boxes that are kept, counted from 1. After all the lists comes how many each has kept.
    """

    most: Size
    """How many boxes one list may keep."""
    longest: Size
    """An upper bound on the length of a list."""

    overwrites = 0

    @property
    def sizes(self) -> Shape:
        return self.most, self.longest

    def shape(self, inputs: Sequence[Node]) -> Shape:
        return inputs[0].shape

    def evaluate(self, inputs: Sequence[Array], shape: tuple[int, ...], sizes: Sizes) -> Array:
        zeros, boxes, starts, threshold = inputs
        result, lows, highs = zeros.copy(), boxes[:, :2], boxes[:, 2:]
        areas = (highs - lows).prod(1)
        for number, (start, end) in enumerate(pairwise(starts)):
            left, kept = np.arange(start, end), 0
            while left.size and kept < sizes(self.most):
                best, left = left[0], left[1:]
                result[start + kept], kept = best + 1, kept + 1
                shared = (np.minimum(highs[left], highs[best]) - np.maximum(lows[left], lows[best])).clip(0).prod(1)
                left = left[~(shared / (areas[left] + areas[best] - shared) > threshold)]
            result[len(boxes) + number] = kept
        return result

    def operations(self, node: Node) -> Size:
        """Counts the worst case, in which each box is tested against as many as may be kept."""
        return node.inputs[1].shape[0] * self.most * IOU_OPERATIONS

    def effort(self, node: Node) -> Size:
        """Counts one test for each box. The kernel cuts its work into short dispatches, and most find nothing to do."""
        return node.inputs[1].shape[0] * IOU_OPERATIONS

    def scratch(self, node: Node) -> Size:
        return 4 * node.count + 4 * node.inputs[1].count * node.inputs[1].dtype.itemsize

    def mixes_rows(self, node: Node, batch: Batch) -> str | None:
        return "compares boxes with one another"


@dataclass(frozen=True)
class RoiPool(Primitive):
    """The sum or the maximum of the bilinear samples in each cell of each region, as (regions, *cells, channels).

    The inputs are images (batch, height, width, channels), the int32 number of each region's image, and the regions
    as (regions, 3, 2): down and across, where the first cell starts, a cell's size, and how many samples a cell has.
    The maximum is over the samples' weighted corners, as in onnxruntime. A sample outside the image is 0.
    """

    cells: tuple[int, int]
    function: str
    most: Size
    """An upper bound on the samples in one cell, which is at least 1."""
    typical: Size
    """The mean number of samples in a cell, which only sets the cost."""

    @property
    def sizes(self) -> Shape:
        return self.most, self.typical

    def shape(self, inputs: Sequence[Node]) -> Shape:
        return (inputs[1].shape[0], *self.cells, inputs[0].shape[-1])

    def evaluate(self, inputs: Sequence[Array], shape: tuple[int, ...], sizes: Sizes) -> Array:
        images, numbers, regions = inputs
        fold = getattr(np, self.function)
        result = np.full(shape, 0 if self.function == "add" else -np.inf, images.dtype)
        for total, number, region in zip(result, numbers, regions, strict=True):
            image = images[np.clip(number, 0, len(images) - 1)]
            (has_row, down), (has_column, across) = (
                _corners(region[:, i], self.cells[i], image.shape[i]) for i in range(2)
            )
            for sample in range(int(region[2, 0]) if region[2, 1] else 0):  # A row at a time, to bound the memory.
                terms = [
                    image[ys[:, sample, None, None], xs] * (tall[:, sample, None, None] * wide)[..., None]
                    for ys, tall in down
                    for xs, wide in across
                ]
                inside = has_row[:, sample, None, None] & has_column
                fold(total, fold.reduce(np.where(inside[..., None], reduce(fold, terms), 0), 2), out=total)
        return result

    def operations(self, node: Node) -> Size:
        return node.count * self.typical * SAMPLE_OPERATIONS

    def effort(self, node: Node) -> Size:
        return 8 * self.operations(node)

    def mixes_rows(self, node: Node, batch: Batch) -> str | None:
        return "reads regions from any image of the batch"


def _corners(region: Array, cells: int, size: int) -> tuple[Array, list[tuple[Array, Array]]]:
    """Places a region's samples along one axis, as arrays of shape (cells, samples).

    Returns whether each sample is in the image, and the index and the weight of each of its two neighbours.
    """
    start, cell, count = region
    steps = np.arange(int(count), dtype=start.dtype) + 0.5
    places = start + np.arange(cells, dtype=start.dtype)[:, None] * cell + steps * cell / count
    inside = (places >= -1) & (places <= size)
    places = np.where(inside, places, 0).clip(0, size - 1)
    fraction, low = places - np.floor(places), places.astype(int)
    return inside, [(low, 1 - fraction), (np.minimum(low + 1, size - 1), fraction)]
