"""MoltenVK has SPIRV-Cross translate each kernel for Metal, which compiles it with fast math."""

import os
import shutil
import subprocess
from contextlib import ExitStack
from dataclasses import replace

import pytest

import lahar
from lahar._cli import sample_graphs
from lahar.graphs.ir.bucket import Bucket
from lahar.graphs.passes.program import compile_program
from lahar.graphs.tracing.stages import Stage
from lahar.graphs.tracing.tracer import trace
from lahar.shaders.launch import Kernels
from lahar.workers.vulkan import discovery, vk
from tests.graphs import test_exact_arithmetic as exact
from tests.workers.vulkan import made_up

APPLE = made_up.devices()["Apple"].target
needs_spirv_cross = pytest.mark.skipif(not shutil.which("spirv-cross"), reason="spirv-cross is not on the PATH")


def in_metal(samples, target):
    """The name and the source of each kernel."""
    for graph, feeds in samples:
        shapes = {name: x.shape for name, x in feeds.items()}
        program = compile_program(trace(Stage.of(graph), shapes, {}, {}, target), target)
        kernels, bucket = Kernels(program.layouts, target), Bucket.of(program.guarded.bind(shapes, {}))
        for step in program.steps:
            kernel = kernels.launches(step, bucket, kernels.choose(step, bucket), 1)[0].kernel
            command = "spirv-cross", "--msl", "--msl-version", "30000", "-"
            yield kernel.name.split()[0], subprocess.check_output(command, input=kernel.spirv).decode()


@needs_spirv_cross
@pytest.mark.no_device
@pytest.mark.parametrize("precision", ["fp32", pytest.param("fp16", marks=pytest.mark.slow)])
def test_no_kernel_calls_a_function_that_metal_may_not_optimise(precision):
    softmax = sample_graphs.sample(lambda b, x: b.Softmax(b.Gelu(x)), sample_graphs.noise(10, 5000))
    samples = [softmax, sample_graphs.four_bits(64, 512), *dict(sample_graphs.samples()).values()]
    sources = list(in_metal(samples, replace(APPLE, precision=precision)))
    assert dict(sources).keys() >= {"gemv", "shared_tile", "reduction", "flash_attention", "flash_decoding"}
    assert [name for name, source in sources if "optnone" in source] == []


@needs_spirv_cross
def test_marked_arithmetic_would_be_such_calls():
    sources = in_metal([sample_graphs.four_bits(1, 512)], replace(APPLE, marks_exact=True))
    assert any("optnone" in source for _, source in sources)


@pytest.fixture
def unmarked(limit, monkeypatch):
    """Loads a graph as `load` does, but leaves the driver free to use fast math.

    Its tests run under validation, for Mesa 26. Mesa 22 takes an Fma apart and regroups the pieces, unlike Metal.
    """
    monkeypatch.setenv("LAHAR_TARGET", "discrete")
    limit(marks_exact=False, preserves_nan=False)
    with ExitStack() as stack:
        yield lambda graph: stack.enter_context(
            lahar.Runner(graph if isinstance(graph, lahar.Graph) else lahar.load(graph), "vulkan")
        )


@pytest.mark.validation
@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.slow] * (n >= 2)) for n in range(exact.GRAPHS)])
def test_unmarked_arithmetic_gives_onnxruntimes_very_values(unmarked, seed):
    exact.test_a_random_graph_of_extreme_constants_gives_onnxruntimes_very_values(unmarked, seed)


@pytest.mark.validation
def test_unmarked_arithmetic_keeps_an_epsilon_and_takes_no_shortcut(unmarked):
    exact.test_an_epsilon_survives_beside_one(unmarked)
    exact.test_zero_and_a_value_itself_are_no_shortcut(unmarked)


@pytest.mark.parametrize("own", [None, "0"])
def test_on_macos_fast_math_is_asked_to_be_on_demand_unless_the_user_has_chosen(monkeypatch, own):
    offered = [vk.struct("ExtensionProperties", extensionName=b"VK_EXT_layer_settings")]
    monkeypatch.setattr("sys.platform", "darwin")
    monkeypatch.setattr(os, "environ", before := {"MVK_CONFIG_FAST_MATH_ENABLED": own} if own else {})
    monkeypatch.setattr(vk, "listing", lambda *_: offered)
    monkeypatch.setattr(vk, "output", lambda function, kind, info, allocator: info)
    monkeypatch.setattr(vk, "call", lambda *_: None)
    with discovery.instance() as info:
        assert len(before) == bool(own)
        assert info.enabledExtensionCount == bool(info.pNext) == (not own)
        if not own:
            setting = vk.ffi.cast("VkLayerSettingsCreateInfoEXT*", info.pNext).pSettings
            assert vk.text(setting.pSettingName) == "MVK_CONFIG_FAST_MATH_ENABLED"
            assert vk.ffi.cast("uint32_t*", setting.pValues)[0] == 2
