"""Which kernel a step gets. Nothing is built or run here."""

from dataclasses import dataclass, replace

import pytest

import lahar
from lahar._cli.sample_graphs import attention, four_bits, matmul, noise, sample
from lahar.graphs.passes.program import compile_program
from lahar.graphs.tracing.stages import Stage
from lahar.graphs.tracing.tracer import trace
from lahar.shaders import selection
from lahar.shaders.kernels.gpu.gemv import Gemv
from tests.workers.vulkan import made_up

pytestmark = pytest.mark.no_device

DEVICES = made_up.devices()


def offered(each, vendor="NVIDIA", **changes):
    """The names of the candidates for the first step that has a core."""
    target, shapes = replace(DEVICES[vendor].target, **changes), {name: x.shape for name, x in each.feeds.items()}
    program = compile_program(trace(Stage.of(each.graph), shapes, {}, {}, target), target)
    step = next(step for step in program.steps if step.core is not None)
    return list(map(str, selection.candidates(step, target, program.guarded.bind(shapes, {}))))


def running_sum(*shape):
    return sample(lambda b, x: b.CumSum(b.Cast(x, to="int32"), 1), noise(*shape))


@pytest.mark.parametrize(
    ("each", "vendor", "precision", "kernels"),
    [
        (matmul(8, 256), "NVIDIA", "fp16", ["gemv", "shared_tile"]),
        (matmul(9, 256), "NVIDIA", "fp16", ["cooperative_tile", "shared_tile"]),
        (matmul(9, 256), "NVIDIA", "fp32", ["shared_tile"]),
        (matmul(9, 256), "Apple", "fp16", ["shared_tile"]),
        (four_bits(100, 256), "NVIDIA", "fp16", ["cooperative_tile", "shared_tile"]),
        (four_bits(100, 256), "NVIDIA", "fp32", ["shared_tile"]),
        (attention(8, 100, 64), "NVIDIA", "fp16", ["flash_decoding", "flash_attention"]),
        (attention(1, 700, 64), "NVIDIA", "fp32", ["flash_decoding"]),  # No other kernel takes the keys in parts.
        (attention(9, 100, 64), "NVIDIA", "fp16", ["cooperative_attention", "flash_attention"]),
        (attention(9, 100, 256), "NVIDIA", "fp16", ["flash_attention"]),
        (running_sum(4, 32), "AMD", "fp32", ["serial_scan", "block_scan"]),
        (running_sum(4, 33), "AMD", "fp32", ["block_scan", "serial_scan"]),
        (running_sum(4, 33, 1024), "AMD", "fp32", ["serial_scan", "block_scan"]),
    ],
)
def test_the_kernels_that_apply_come_in_the_order_of_their_costs(each, vendor, precision, kernels):
    assert list(dict.fromkeys(name.split()[0] for name in offered(each, vendor, precision=precision))) == kernels


def test_a_new_kernel_wins_by_its_own_answers_and_the_others_keep_their_best_variant(monkeypatch):
    @dataclass(frozen=True)
    class Newcomer(Gemv):
        name = "newcomer"

        @classmethod
        def applies(cls, problem):
            return problem.shape[-2] == 1

        def cost(self, problem):
            return 1 / self.row_lanes / 1e6

    one_row, two_rows = offered(matmul(1, 256)), offered(matmul(2, 256))
    monkeypatch.setattr(selection, "KERNELS", [*selection.KERNELS, Newcomer])
    assert offered(matmul(1, 256)) == ["newcomer 1 32", "newcomer 1 8", one_row[0], one_row[-1]]
    assert offered(matmul(2, 256)) == two_rows


def test_a_step_that_no_kernel_applies_to_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(selection, "KERNELS", [Gemv])
    with pytest.raises(lahar.UnsupportedError, match=r"layer 'MatMul.*no kernel"):
        offered(matmul(9, 256))
