"""A matmul of gathered matrices reads them from their stack, and groups many rows by their matrix."""

import ml_dtypes
import numpy as np
import pytest

from lahar._cli.sample_graphs import octets
from lahar.graphs.ir.primitives import IndexedWeights
from tests.answers import assert_close, normal
from tests.graphs.samples import graph_of, only_on

MATRICES, DEPTH, COLUMNS = 3, 64, 96
STACK = normal(MATRICES, DEPTH, COLUMNS)

FORMS = {
    "GroupedMatMul": lambda b, x, at: b.GroupedMatMul(x, STACK, b.Unsqueeze(at, [1])),
    "rows": lambda b, x, at: b.Unsqueeze(x, [1]) @ b.Gather(STACK, at),
    "transposed": lambda b, x, at: b.Unsqueeze(x, [1]) @ b.Transpose(b.Gather(STACK.mT.copy(), at), perm=[0, 2, 1]),
    "columns": lambda b, x, at: b.GatherND(STACK.mT.copy(), b.Unsqueeze(at, [1])) @ b.Unsqueeze(x, [2]),
}


def runner_of(load, layers, **options):
    return load(graph_of(layers, x=("n", DEPTH), at=(np.int64, "n")), **options)


def check(runner, indices, stack=STACK, tolerance=1e-5):
    x = normal(len(indices), DEPTH)
    y = runner.run({"x": x, "at": np.int64(indices)})["y"]
    assert_close(y.reshape(-1, COLUMNS), np.einsum("nk,nkc->nc", x, stack[indices]), tolerance)


def matmuls_and_weights(runner):
    """The newest program's matmuls, which must all read their stack in place, and the bytes of its weights."""
    program = list(runner._model._executable.executor.compiler._programs)[-1].planner.program
    for step in program.steps:
        assert any(isinstance(x.primitive, IndexedWeights) for x in step.members) == bool(step.matmuls)
        assert not (step.result.rank > 2 and set(step.result.shape[-2:]) == {DEPTH, COLUMNS})
    return [step.core for step in program.steps if step.matmuls], sum(
        x.count * x.dtype.itemsize for x in program.weights
    )


@only_on("vulkan", "discrete", "minimal")
@pytest.mark.parametrize(("form", "rows"), [("GroupedMatMul", 2), ("rows", 40), ("transposed", 2), ("columns", 40)])
def test_each_way_to_write_it_copies_no_matrix_and_groups_many_rows(load, form, rows):
    check(runner := runner_of(load, FORMS[form]), np.arange(rows) % MATRICES)
    (matmul,), _ = matmuls_and_weights(runner)
    assert (matmul.shape[-2] > 1) == (rows > 2 * MATRICES)


@pytest.mark.parametrize(
    "rows", [11, pytest.param(150, marks=pytest.mark.slow), pytest.param(2500, marks=pytest.mark.slow)]
)
def test_any_choice_of_matrices_fits_the_tiles(load, rows, traces):
    runner, random = runner_of(load, FORMS["rows"]), np.random.default_rng(rows)
    for count in range(rows, rows + 12):
        for shares in [[1, 0, 0], [0, 0, 1], random.dirichlet([1] * 3)]:
            check(runner, random.choice(MATRICES, count, p=shares))
        check(runner, np.minimum(np.arange(count), MATRICES - 1))  # Each of the first matrices wastes most of a tile.
    assert len(traces) == 1


def test_a_nan_stays_in_its_own_row(load):
    x, indices = normal(20, DEPTH), np.arange(20) % 2
    x[0] = np.nan  # That row also fills the gaps.
    y = runner_of(load, FORMS["rows"]).run({"x": x, "at": indices})["y"]
    assert np.isnan(y).any(axis=(1, 2)).tolist() == [True] + [False] * 19


@only_on("vulkan", "discrete")
@pytest.mark.parametrize("kind", ["int8", "bfloat16", "fp16 precision"])
def test_a_narrow_stack_stays_narrow(load, kind):
    codes, halves = octets(*STACK.shape).view(np.int8), STACK.astype(ml_dtypes.bfloat16)
    made, floats = {
        "int8": (lambda b: b.DequantizeLinear(b.constant(codes), np.float32(0.25)), codes * np.float32(0.25)),
        "bfloat16": (lambda b: b.Cast(b.constant(halves), to=1), np.float32(halves)),
        "fp16 precision": (lambda b: STACK, STACK),
    }[kind]
    options = {"precision": "fp16"} if kind == "fp16 precision" else {}
    runner = runner_of(load, lambda b, x, at: b.Unsqueeze(x, [1]) @ b.Gather(made(b), at), **options)
    check(runner, np.arange(30) % MATRICES, floats, 2e-3 if options else 1e-5)
    assert matmuls_and_weights(runner)[1] < 0.7 * STACK.nbytes
