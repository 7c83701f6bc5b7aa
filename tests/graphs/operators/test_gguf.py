"""Weights in GGUF's formats keep their bits on a device, and the kernel that reads them unpacks them."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from benchmarks.drafting import Draft
from lahar._cli.sample_graphs import octets
from lahar.graphs.operators.gguf import FORMATS
from tests.answers import assert_close, normal
from tests.graphs.samples import graph_of, only_on

pytestmark = only_on("vulkan", "discrete")

ROWS, DEPTH = 40, 512


def decoded(name, data, shape):
    d = Draft(opset=29)
    model = d.model(y=d.DequantizePacked(d.input("x", "u1", data.shape), format=name, shape=shape))
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(model).run(None, {"x": data})[0]


def tame_blocks(name, shape):
    """Random blocks whose weights are all finite and not huge, and those weights."""
    weights, size, _ = FORMATS[name]
    blocks = octets(8 * np.prod(shape) // weights, size)
    floats = decoded(name, blocks.ravel(), [len(blocks), weights])
    chosen = np.argsort(abs(floats).max(1))[len(blocks) // 8 : len(blocks) // 4]
    chosen.sort()
    return blocks[chosen].ravel(), floats[chosen].reshape(shape)


def program_of(runner):
    (compiled,) = runner._model._executable.executor.compiler._programs
    return compiled.planner.program


def check_matmul(load, name, rows):
    (data, weights), x = tame_blocks(name, [ROWS, DEPTH]), normal(rows, DEPTH)

    def layers(b, x):
        return b.Gemm(x, b.DequantizePacked(b.constant(data), format=name, shape=[ROWS, DEPTH]), transB=1)

    runner = load(graph_of(layers, x=x.shape))
    assert_close(runner.run({"x": x})["y"], np.float32(np.float64(x) @ weights.T))
    assert len(program_of(runner).steps) == 1
    padding = 1 if load.kind == "discrete" else 1.7  # A software driver fills its last panel of columns.
    assert sum(x.count * x.dtype.itemsize for x in program_of(runner).weights) <= 1.04 * padding * data.size


@pytest.mark.parametrize(("name", "rows"), [("gguf:q4_k", 1), ("gguf:q6_k", 20)])
def test_a_matmul_unpacks_k_quants_in_its_registers(load, name, rows):
    check_matmul(load, name, rows)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize("name", FORMATS)
def test_a_matmul_unpacks_every_format_in_its_registers(load, name, rows):
    check_matmul(load, name, rows)


@pytest.mark.parametrize("name", FORMATS)
def test_a_gather_unpacks_only_its_rows_whatever_their_bytes(load, name):
    weights, size, _ = FORMATS[name]
    data, shape, rows = octets(600 * size), [300, 2 * weights], np.arange(300)[::-1]
    data[: 4 * size : size] = 0, 1, 2, 255  # The ends of MXFP4's exponents.

    def layers(b, rows):
        return b.Gather(b.DequantizePacked(b.constant(data), format=name, shape=shape), rows)

    runner = load(graph_of(layers, rows=(np.int64, "n")))
    expected = decoded(name, data, shape)[rows]
    np.testing.assert_allclose(runner.run({"rows": rows})["y"], expected, rtol=1e-6, atol=1e-37)
    assert not any(isinstance(n := step.result.count, int) and n >= 300 for step in program_of(runner).steps)


def test_a_stack_of_experts_is_read_in_place(load):
    (data, stack), x, chosen = tame_blocks("gguf:q4_k", [3, 16, 256]), normal(2, 256), np.array([[2], [0]])

    def layers(b, x, chosen):
        weights = b.DequantizePacked(b.constant(data), format="gguf:q4_k", shape=[3, 16, 256])
        return b.GroupedMatMul(x, weights, chosen, transB=1)

    runner = load(graph_of(layers, x=x.shape, chosen=(np.int64, 2, 1)))
    assert_close(runner.run({"x": x, "chosen": chosen})["y"], np.einsum("nk,neck->nec", x, stack[chosen]))
    assert max(step.result.count for step in program_of(runner).steps) <= 2 * 16
