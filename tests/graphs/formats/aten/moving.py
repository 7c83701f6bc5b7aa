"""What the tests of operators that move elements share."""

import pytest
import torch
from torch.utils._pytree import tree_map

from tests.api.torch.compiling import assert_as_eager


def types(quick, *others):
    """Runs a test for one type by default, and for the others in the sweep."""
    listed = [quick, *(pytest.param(dtype, marks=pytest.mark.slow) for dtype in others)]
    return pytest.mark.parametrize("dtype", listed, ids=str)


devices = pytest.mark.parametrize("device", ["host", pytest.param("vulkan", marks=pytest.mark.slow)])

EVERY_TYPE = torch.float32, torch.float16, torch.bfloat16, torch.uint8, torch.int32, torch.int64, torch.bool


def sample(dtype, *shape):
    """Small whole numbers, so that sums are exact in any order. Floats also have NaN and both infinities."""
    x = torch.randint(0, 2 if dtype == torch.bool else 5, shape).to(dtype)
    if dtype.is_floating_point and x.numel() > 8:
        x.view(-1)[torch.randperm(x.numel())[:3]] = torch.tensor([torch.nan, torch.inf, -torch.inf], dtype=dtype)
    return x


def assert_lowered_as_eager(function, *calls, dynamic=False, **options):
    """A view that is returned would be left to PyTorch, so each result is copied."""

    def copied(*arguments):
        return tree_map(lambda x: x.clone(memory_format=torch.contiguous_format), function(*arguments))

    torch.compiler.reset()
    assert_as_eager(copied, *calls, dynamic=dynamic, **options)
