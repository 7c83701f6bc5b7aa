"""Every row of docs/barracuda.md."""

import re

import numpy as np
import pytest

from tests.answers import ROOT, assert_close, normal
from tests.graphs.samples import agrees, computed, only_on

ROWS = dict(re.findall(r"(?m)^\| (.+) \| `(.+)` \|$", (ROOT / "docs/barracuda.md").read_text(encoding="utf-8")))
X, C, M = normal(2, 4, 6, 6), normal(4), normal(2, 4)
FEEDS = {"x": X, "z": normal(2, 4, 6, 6, seed=1), "volume": normal(1, 4, 3, 4, 5), "sequence": normal(2, 9, 4), "m": M}
ARRAYS = {"w": normal(4, 4), "filters": normal(4, 4, 3, 3), "gates": normal(1, 16, 4), "c": C}

SCALE, ACROSS = C[:, None, None], {"axis": (0, 2, 3), "keepdims": True}
BY_HAND = {
    "DepthToSpace, not square": np.stack([X[:, :2], X[:, 2:]], -1).reshape(2, 2, 6, 12),
    "SpaceToDepth, not square": np.concatenate([X[:, :, row::3] for row in range(3)], 1),
    "GlobalAvgVariancePool2D": np.stack([X.mean((2, 3)), X.var((2, 3))], -1),
    "Pad2DSymmetric": np.pad(X, [(0, 0), (0, 0), (1, 2), (2, 1)], "symmetric"),
    "ScaleBias": X * SCALE + SCALE,
    "Normalization, pooled over the batch": (X - X.mean(**ACROSS)) / np.sqrt(X.var(**ACROSS) + 1e-5) * SCALE + SCALE,
    "Swish": X / (1 + np.exp(-X)),
}
BY_CHANCE = {
    "Dropout": lambda y: 0.15 < np.mean(y == 0) < 0.35 and np.allclose(y[y != 0], X[y != 0] / 0.75),
    "RandomNormal": lambda y: np.allclose([y.mean(), y.std()], [1, 2], atol=0.15),
    "RandomUniform": lambda y: np.allclose([y.min(), y.mean(), y.max()], [1, 2, 3], atol=0.05),
    "Multinomial": lambda y: np.allclose(np.bincount(y[1]) / 9999, np.exp(M[1]) / np.exp(M[1]).sum(), atol=0.04),
}


@only_on("host", pytest.param("vulkan", marks=pytest.mark.slow))
@pytest.mark.parametrize("name", ROWS)
def test_a_row_is_right(load, name):
    def row(b, *inputs):
        return eval(ROWS[name], {"b": b, **dict(zip(FEEDS, inputs, strict=True)), **ARRAYS})

    if name in BY_HAND:
        assert_close(computed(load, row, **FEEDS), BY_HAND[name])
    elif name in BY_CHANCE:
        assert BY_CHANCE[name](computed(load, row, **FEEDS))
    else:
        agrees(load, row, **FEEDS)
