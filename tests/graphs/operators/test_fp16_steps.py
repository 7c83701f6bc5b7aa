"""An fp16 layer rounds once, at its end: no step overflows, and no attribute is rounded."""

import numpy as np
import pytest

from tests.graphs.samples import computed, only_on

X = np.float16([[-3, 0, 0, 0.3]])
STANDARD = (X.astype(float) - X.astype(float).mean()) / np.sqrt(X.astype(float).var() + 1e-5)
SCALE, BIAS = np.full(4, 50000, "f2"), np.float16([60000, 0, 0, 0])

CASES = {
    "LayerNormalization": (lambda b, x: b.LayerNormalization(x, SCALE, BIAS), STANDARD * SCALE + BIAS),
    "InstanceNormalization": (
        lambda b, x: b.InstanceNormalization(b.Unsqueeze(x, [0]), SCALE[:1], np.float16([25000])),
        STANDARD * SCALE + np.float16(25000),
    ),
    "Mean": (lambda b, x: b.Mean(SCALE, SCALE, x), (1e5 + X.astype(float)) / 3),
    "Sum": (lambda b, x: b.Sum(x, SCALE, SCALE, -SCALE), 5e4 + X.astype(float)),
    "Gemm": (lambda b, x: b.Gemm(x, SCALE[:, None], alpha=0.25), X.astype(float) @ SCALE / 4),
    "LeakyRelu": (lambda b, x: b.LeakyRelu(x / 64, alpha=1e5), np.where(X < 0, 1e5, 1) * (X / 64)),
    "ThresholdedRelu": (lambda b, x: b.ThresholdedRelu(x, alpha=0.3), [[0, 0, 0, X[0, 3]]]),
}


@only_on("discrete", "host")
@pytest.mark.parametrize("name", CASES)
def test_a_result_in_range_is_right(load, name):
    layer, expected = CASES[name]
    np.testing.assert_allclose(computed(load, layer, x=X).ravel(), np.ravel(expected), rtol=1e-3)
