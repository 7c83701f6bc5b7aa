"""Why the kernels sum in float32: the error that a matmul would have if it summed in fp16. It needs no device."""

import numpy as np

from benchmarks.timing import report

DEPTHS, OUTPUTS, TILE = (576, 4096, 14336), 2000, 32


def running_sum(terms, dtype):
    """Along the first axis, with one rounding for each exact product, as a fused multiply-add has."""
    total = np.zeros(terms.shape[1:], dtype)
    for term in terms:
        total = (total + term).astype(dtype)
    return total


def measure(device):
    print("The error of a matmul of normal fp16 numbers, over that of rounding its exact result to fp16")
    for depth in DEPTHS:
        a, b = np.random.default_rng(0).standard_normal((2, depth, OUTPUTS)).astype(np.float16)
        terms = a.astype(float) * b
        exact, tiles = terms.sum(0), running_sum(terms.reshape(TILE, -1, OUTPUTS), np.float16)
        sums = {
            "in float32": running_sum(terms, np.float32),
            f"in fp16 for {TILE} terms at a time": running_sum(tiles.astype(float), np.float32),
            "in fp16": running_sum(terms, np.float16),
        }
        for name, total in sums.items():
            errors = (np.linalg.norm(x.astype(np.float16) - exact) for x in (total, exact))
            report(f"{depth:,} terms, summed {name}", np.divide(*errors))
