"""What the tests of arithmetic share: awkward numbers, and a comparison of many operators in one compiled function."""

import contextlib
import math
import warnings

import pytest
import torch
from torch.utils._pytree import tree_leaves

from tests.api.torch.compiling import compiled

TOLERANCES = {torch.float16: 2e-3, torch.bfloat16: 1.6e-2, torch.float32: 2e-5, torch.float64: 1e-12}


def cases(quick, others):
    """Runs a test for each type on each device. Only the `quick` pairs run by default."""
    pairs = [(dtype, device) for dtype in {*dict(quick), *others} for device in ("host", "vulkan")]
    listed = [pytest.param(*x, marks=() if x in quick else pytest.mark.slow) for x in sorted(pairs, key=str)]
    return pytest.mark.parametrize(("dtype", "device"), listed, ids=str)


def corners(dtype):
    if dtype == torch.bool:
        return torch.tensor([False, True])
    if not dtype.is_floating_point:
        low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        return torch.tensor([0, 1, 2, 3, 7, 8, 31, 64, 100, -1, -2, -7, low, low + 1, high - 1, high]).to(dtype)
    sizes = [0, 1e-3, 0.1, 0.5, 1, 1.5, 2, 2.5, 3, 7, 10, 30, 1000, torch.finfo(dtype).max ** 0.6, math.inf]
    return torch.tensor([*sizes, *(-float(x) for x in sizes), math.nan], dtype=torch.float64).to(dtype)


def assert_all_as_eager(functions, *inputs, signed=False, floor=0, reference=None, **options):
    """Compares each function that eager mode has for these types. `functions` is a dict by name.

    Floats may differ by a share of their size plus `floor`. With `signed`, zeros must have the same signs.
    `reference` is a wider type in which eager mode is asked instead.
    """
    expected = {}
    for name, function in functions.items():
        with contextlib.suppress(RuntimeError, TypeError, IndexError), warnings.catch_warnings(action="ignore"):
            expected[name] = function(*inputs)
            if reference:
                expected[name] = function(*(x.to(reference) for x in inputs)).to(expected[name].dtype)
    assert expected
    wanted = [functions[name] for name in expected]
    torch.compiler.reset()
    with warnings.catch_warnings(action="ignore"):
        actual = compiled(lambda *xs: [function(*xs) for function in wanted], **{"dynamic": False} | options)(*inputs)
    faults = [
        f"{name}: {fault}"
        for name, results in zip(expected, actual, strict=True)
        for ours, theirs in zip(tree_leaves(results), tree_leaves(expected[name]), strict=True)
        if (fault := _difference(ours, theirs, inputs, signed, floor))
    ]
    assert not faults, "\n".join(faults)


def _difference(ours, theirs, inputs, signed, floor):
    if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
        return f"{ours.dtype} {ours.shape} is not {theirs.dtype} {theirs.shape}"
    wrong = ours != theirs
    if share := TOLERANCES.get(ours.dtype):
        slack = share * floor + torch.finfo(ours.dtype).tiny * 2  # A device may flush denormals.
        wrong = ~torch.isclose(ours.double(), theirs.double(), share, slack, equal_nan=True)
        wrong |= signed & (ours == 0) & (theirs == 0) & (ours.signbit() != theirs.signbit())
    shown = (
        [x.expand(ours.shape) for x in inputs]
        if ours.shape == torch.broadcast_shapes(*(x.shape for x in inputs))
        else []
    )
    rows = list(zip(*(x[wrong].tolist()[:4] for x in (*shown, ours, theirs)), strict=True))
    return rows and f"{int(wrong.sum())} differ, such as (inputs, ours, eager's) {rows}"
