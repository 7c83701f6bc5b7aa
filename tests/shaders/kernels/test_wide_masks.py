"""Masks of 64 bits that leave one word alone, which Mesa splits into words (`Target.joins_words`)."""

import numpy as np
import pytest

from tests.graphs.samples import graph_of

X = np.random.default_rng(0).integers(0, 2**64, 5000, np.uint64)


@pytest.mark.parametrize("mask", np.uint64([1, 2**32 - 1, 2**40, 2**63, 2**63 - 1, 2**64 - 8]))
def test_a_constant_mask_is_applied_to_both_words(load, mask):
    constant, places = np.array(mask), np.array(32, np.uint64)

    def layers(b, x):
        return {
            "and": b.BitwiseAnd(x, constant),
            "or": b.BitwiseOr(constant, x),
            "xor": b.BitwiseXor(x, constant),
            "mod": b.Mod(x, constant),
            "shifts": b.BitShift(b.BitShift(x, places, direction="RIGHT"), places, direction="LEFT"),
        }

    expected = {"and": X & mask, "or": X | mask, "xor": X ^ mask, "mod": X % mask, "shifts": X >> places << places}
    np.testing.assert_equal(dict(load(graph_of(layers, x=(np.uint64, "n"))).run({"x": X})), expected)
