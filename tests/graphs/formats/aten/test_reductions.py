"""Reductions, sorts, searches and histograms beside eager mode."""

import math

import pytest
import torch
from torch.nn import functional

import lahar
from tests.api.torch.compiling import compiled
from tests.graphs.formats.aten.computing import assert_all_as_eager, cases

TYPES = torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.uint8, torch.int32, torch.int64, torch.bool

ALONG_AN_AXIS = """sum nansum prod mean nanmean var std amax amin max min argmax argmin any all count_nonzero logsumexp
    cumsum cumprod cummax cummin logcumsumexp median"""
REDUCTIONS = {name: lambda x, name=name: getattr(torch, name)(x, -1) for name in ALONG_AN_AXIS.split()}
REDUCTIONS |= {f"all of {name}": getattr(torch, name) for name in ["sum", "mean", "max", "argmin", "any", "nanmedian"]}
REDUCTIONS |= {f"norm {p}": lambda x, p=p: torch.linalg.vector_norm(x, p, -1) for p in (0, 1, 2, 3, -1, math.inf)}
REDUCTIONS |= {
    "sum in float64": lambda x: x.sum(-1, dtype=torch.float64),
    "nanmedian": lambda x: (x.nanmedian(-1).values, x[:7].nanmedian(-1)) if x.ndim else x.nanmedian(-1),
    "sort": lambda x: x.sort(stable=True),
    "sort down": lambda x: x.sort(stable=True, dim=0, descending=True),
    "top": lambda x: (x.topk(1).values, x.topk(1, largest=False).values, x.kthvalue(1).values),
}


def rows(dtype):
    """Each has equal elements. Those of floats end with an infinity, both, one NaN, two, and nothing but NaN."""
    x = torch.randint(-3, 4, (8, 7), generator=torch.Generator().manual_seed(0)).to(dtype)
    if dtype.is_floating_point:
        x[3:5, 2], x[4, 0], x[5:7, 3], x[6, 1], x[7] = math.inf, -math.inf, math.nan, math.nan, math.nan
    elif dtype != torch.bool:
        x[6, 1], x[7, 2] = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    return x


@cases([(torch.float32, "host")], TYPES)
def test_reductions_of_awkward_rows(dtype, device):
    assert_all_as_eager(REDUCTIONS, rows(dtype), floor=1, device=device)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(), (1,), (3, 0), (0, 3)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=str)
def test_reductions_of_one_element_or_none(dtype, shape):
    functions = REDUCTIONS | COUNTING
    del functions["norm -1"], functions[f"norm {math.inf}"]  # Dynamo refuses these for an empty tensor.
    assert_all_as_eager(functions, torch.full(shape, 2, dtype=dtype))


COUNTING = {
    "unique": lambda x: x.unique(return_inverse=True, return_counts=True),
    "consecutive": lambda x: x.unique_consecutive(return_inverse=True, return_counts=True),
    "mode": lambda x: x.mode().values,
    "few": lambda x: torch.isin(x, x.flatten()[:3]),
    "many": lambda x: torch.isin(x + 1, x, invert=True),
    "bincount": lambda x: torch.bincount(x.flatten().clamp(0, 9), minlength=2),
    "histc": lambda x: torch.histc(x, 5, -2, 3),
    "histogram": lambda x: tuple(torch.histogram(x, 4, range=(-2.0, 2.0))),
    "left": lambda x: torch.searchsorted(x.sort().values, x.flip(-1)),
    "right": lambda x: torch.bucketize(x, x.flatten()[:9].sort().values, right=True),
}


@cases([(torch.float32, "host")], TYPES)
def test_counts_and_searches(dtype, device):
    assert_all_as_eager(COUNTING, rows(dtype)[:5], device=device)


@cases([(torch.float32, "host")], [])
def test_searches_among_nan(dtype, device):
    functions = {name: COUNTING[name] for name in ("consecutive", "few", "histc", "histogram", "left", "right")}
    functions["many"] = lambda x: torch.isin(x[:2], x[2:])
    functions["unique"] = lambda x: x[5:6].unique().sort().values
    assert_all_as_eager(functions, rows(dtype), device=device)


@pytest.mark.slow
def test_every_size_may_be_free():
    functions = REDUCTIONS | COUNTING
    del functions["histogram"]  # Dynamo cannot trace it with free sizes.
    assert_all_as_eager(functions, rows(torch.float32)[:3], floor=1, dynamic=True)


@pytest.mark.slow
def test_long_rows_compare_no_pairs():
    x = torch.randint(0, 1000, (300_000,), generator=torch.Generator().manual_seed(0))
    functions = COUNTING | {name: REDUCTIONS[name] for name in ("median", "cummax", "sort")}
    assert_all_as_eager(functions, x, memory_limit=1 << 28)
    assert_all_as_eager({name: REDUCTIONS[name] for name in ("mean", "var", "norm 2", "logsumexp")}, x + 1e4)


@cases([(torch.float32, "host")], [torch.float64])
def test_distances(dtype, device):
    functions = {f"cdist {p}": lambda x, p=p: torch.cdist(x, x[:3], p) for p in (0, 0.5, 1, 2, math.inf)}
    functions |= {f"pdist {p}": lambda x, p=p: functional.pdist(x, p) for p in (1, 2)}
    assert_all_as_eager(functions, rows(dtype)[:5], device=device)


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (torch.bincount, [1, -1]),
        (lambda x: torch.histc(x, 3), [1, math.inf]),
        (lambda x: functional.nll_loss(torch.ones(2, 3), x), [0, -1]),
        (lambda x: functional.nll_loss(torch.ones(2, 3), x), [0, 3]),
        (lambda x: functional.multi_margin_loss(torch.ones(2, 3), x), [0, -1]),
        (lambda x: functional.multilabel_margin_loss(torch.ones(2), x), [0, 5]),
        (lambda x: functional.binary_cross_entropy(x, torch.ones(2)), [0.5, 1.5]),
        (lambda x: functional.binary_cross_entropy(torch.ones(2) / 2, x), [0.5, 1.5]),
    ],
)
def test_what_eager_mode_refuses_gives_no_number(function, x):
    with pytest.raises((RuntimeError, IndexError)):
        function(torch.tensor(x))
    torch.compiler.reset()
    with pytest.raises(lahar.InputError):
        compiled(lambda x: function(x), device="host")(torch.tensor(x))
