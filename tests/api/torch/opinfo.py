"""Runs PyTorch's own table of operators through the back end, with fallback off, beside eager mode.

    python -m tests.api.torch.opinfo [--device host] [--samples N] [--dtypes float32] [--dynamic] [-v] [PATTERN…]

An entry is one operator in one type. It is wrong if any of its samples is, and otherwise refused if any is.
"""

import argparse
import contextlib
import fnmatch
import warnings
from collections import Counter
from functools import cache
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import lahar
from lahar._torch.backend import backend
from lahar.graphs.formats.aten.decompositions import is_random

DTYPES = ("float32", "int64", "bool")
SAMPLES = 6
"""How many of an entry's samples are run. They are spread evenly over all that it has."""

UNSET = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}
"""Their results have no set contents, so only types and shapes are compared."""

TIED = {"sort": 0, "argsort": 0, "topk": 1, "kthvalue": 1, "mode": 0}
"""Unless stable, they may give the place of any of several equal elements. Each has `dim` as this argument."""


class Verdict(NamedTuple):
    kind: str
    """One of `SEVERITY`."""
    detail: str = ""


SEVERITY = {
    "no answer": "eager mode fails, or the table has no sample",
    "right with no device": "PyTorch gives the answer, since it is only a view or a number",
    "right": "Lahar agrees with eager mode",
    "drawn": "Lahar agrees, but PyTorch has drawn the random numbers",
    "untraced": "Dynamo fails, whatever the back end",
    "refused": "Lahar raises UnsupportedError",
    "wrong": "Lahar gives another answer, or another error",
}


class _Draws(TorchDispatchMode):
    seen = False

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        self.seen |= is_random(function)
        return function(*arguments, **keywords or {})


@cache
def entries():
    """By a name such as `add-float32`, each operator and type that PyTorch has on the CPU."""
    from torch.testing._internal.common_methods_invocations import op_db

    dtypes = {name: getattr(torch, name) for name in DTYPES}
    supported = ((op, name) for op in op_db for name in dtypes if dtypes[name] in op.supported_dtypes("cpu"))
    return {f"{op.full_name}-{name}": (op, dtypes[name]) for op, name in supported}


def judge(name, options, samples=SAMPLES, dynamic=False):
    op, dtype = entries()[name]
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        every = list(op.sample_inputs("cpu", dtype))
        chosen = sorted({round(n * (len(every) - 1) / max(samples - 1, 1)) for n in range(samples)}) if every else []
        verdicts = [Verdict("no answer")]
        for number in chosen:
            kind, detail = _judge_sample(op, every[number], options, dynamic)
            verdicts.append(Verdict(kind, f"sample {number}: {detail}\n    {every[number].summary()}"))
    return max(verdicts, key=lambda verdict: list(SEVERITY).index(verdict.kind))


def _unseeded(op):
    """The table wraps random operators in a function that sets the seed, which Dynamo cannot trace."""
    names = getattr(getattr(op.op, "__code__", None), "co_names", ())
    if "wrapper_set_seed" not in names:
        return op.op
    scope = op.op.__globals__ | {"wrapper_set_seed": lambda function, *a, **k: function(*a, **k)}
    return type(op.op)(op.op.__code__, scope, argdefs=op.op.__defaults__, closure=op.op.__closure__)


def _copy(x):
    """A tensor of its own with the same strides and offset."""
    if x.layout != torch.strided:
        return x.clone()
    return torch.empty(0, dtype=x.dtype).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())


def _judge_sample(op, sample, options, dynamic):
    leaves, structure = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))
    places, operator = [n for n, x in enumerate(leaves) if torch.is_tensor(x)], _unseeded(op)

    def function(*tensors):
        given = dict(zip(places, tensors, strict=True))
        arguments, keywords = pytree.tree_unflatten([given.get(n, x) for n, x in enumerate(leaves)], structure)
        return operator(*arguments, **keywords)

    def outcome(function):
        tensors = [_copy(leaves[n]) for n in places]
        torch.manual_seed(1)
        with torch.no_grad():
            return function(*tensors), tensors

    def fails_without_lahar(failure):
        """Dynamo's own graph may hold an assertion that is false."""
        torch.compiler.reset()
        try:
            outcome(torch.compile(function, backend="eager", fullgraph=True, dynamic=dynamic))
        except Exception as error:
            return failure.partition("(")[0] == type(error).__name__
        return False

    try:
        expected = outcome(function)
        with _Draws() as draws:
            outcome(function)
    except Exception as error:
        return Verdict("no answer", repr(error))
    torch.compiler.reset()
    options = options | {"fallback": False}
    try:
        with patch.object(lahar.Runner, "run", autospec=True, side_effect=lahar.Runner.run) as run:
            actual = outcome(torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic, options=options))
    except lahar.UnsupportedError as error:
        return Verdict("refused", str(error)[:300])
    except torch._dynamo.exc.BackendCompilerFailed as error:
        return Verdict("wrong", str(error)[:600])
    except (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.Unsupported) as error:
        return Verdict("untraced", str(error)[:100])
    except Exception as error:
        return Verdict("untraced" if fails_without_lahar(repr(error)) else "wrong", repr(error)[:600])
    try:
        if op.name in TIED and sample.input.ndim and not sample.kwargs.get("stable"):
            actual, expected = (_untied(op, sample, *x) for x in (actual, expected))
        _compare(op, actual, expected)
    except AssertionError as error:
        return Verdict("wrong", str(error))
    return Verdict("drawn" if draws.seen else "right" if run.called else "right with no device")


def _untied(op, sample, results, inputs):
    """Replaces the places among the results by the elements there, after checking that no place is given twice."""
    *values, places = pytree.tree_leaves(results)
    dim = sample.kwargs.get("dim", (*sample.args[TIED[op.name] :], -1)[0])
    kept = places if places.ndim == sample.input.ndim else places.unsqueeze(dim)
    assert kept.sort(dim).values.diff(dim=dim).all(), "a place is given twice"
    return values, torch.zeros_like(places), sample.input.gather(dim, kept), inputs


def _compare(op, actual, expected):
    """Floats may differ by 1e-5 and a ten-thousandth of their size. All else must be equal."""
    if op.name in UNSET:
        actual, expected = (pytree.tree_map_only(torch.Tensor, torch.zeros_like, x) for x in (actual, expected))
    actual, expected = pytree.tree_leaves(actual), pytree.tree_leaves(expected)
    assert len(actual) == len(expected)
    for a, b in zip(actual, expected, strict=True):
        dtype = getattr(b, "dtype", torch.float64 if isinstance(b, float) else torch.int64)
        if not dtype.is_floating_point and not dtype.is_complex:
            torch.testing.assert_close(a, b, rtol=0, atol=0)
        else:
            tolerances = {"rtol": 1e-4, "atol": 1e-5} if dtype.itemsize > 2 else {}
            torch.testing.assert_close(a, b, equal_nan=True, **tolerances)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("patterns", nargs="*", default=["*"], help="operators' names, with * as a wildcard")
    parser.add_argument("--device", default="vulkan")
    parser.add_argument("--samples", type=int, default=SAMPLES)
    parser.add_argument("--dtypes", default=",".join(DTYPES))
    parser.add_argument("--dynamic", action="store_true", help="trace with every size free")
    parser.add_argument("--shard", default="0/1", help="take only every nth entry, as in 1/2")
    parser.add_argument("-v", "--verbose", action="store_true", help="list the right entries too")
    given, counts = parser.parse_args(), Counter()
    wanted = [f"{pattern}-{dtype}" for pattern in given.patterns for dtype in given.dtypes.split(",")]
    names = [name for name in entries() if any(fnmatch.fnmatchcase(name, x) for x in wanted)]
    first, step = map(int, given.shard.split("/"))
    with contextlib.suppress(KeyboardInterrupt):
        for name in names[first::step]:
            kind, detail = judge(name, {"device": given.device}, given.samples, given.dynamic)
            counts[kind] += 1
            if kind != "right" or given.verbose:
                print(
                    f"{kind}: {name}",
                    *[detail if kind == "wrong" else detail.split("\n")[0]] * (kind != "right"),
                    flush=True,
                )
    total = counts.total()
    print(f"of {total} entries:", ", ".join(f"{n} {kind} ({n / total:.1%})" for kind, n in counts.most_common()))


if __name__ == "__main__":
    main()
