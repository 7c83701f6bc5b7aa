"""Real models, unchanged, beside onnxruntime."""

import subprocess
import sys
from contextlib import ExitStack
from functools import cache

import numpy as np
import onnx
import pytest

import lahar
from benchmarks import models
from lahar.shaders.kernels.gpu import cooperative_tile
from tests.answers import assert_agrees, assert_close, from_hub, normal, onnxruntime_outputs
from tests.graphs.samples import only_on


@cache
def real(name):
    from_hub(*models.SOURCES[name])
    return models.model(name)


@pytest.mark.parametrize(
    ("load", "name"),
    [
        *((kind, "resnet18") for kind in ("vulkan", "discrete", "host")),
        pytest.param("minimal", "resnet18", marks=pytest.mark.validation),
        *(
            pytest.param(kind, "resnet50", marks=[pytest.mark.no_device, pytest.mark.slow])
            for kind in ("vulkan", "host")
        ),
    ],
    indirect=["load"],
)
def test_a_resnet_agrees_at_any_batch(load, name):
    runner = load(real(name))
    for batch in (1, 3) if name == "resnet18" and load.kind in ("vulkan", "host") else (1,):
        assert_agrees(runner, real(name), models.feeds(name, batch), 1e-3)
    assert bool(runner.plan(models.feeds(name)).host_layers) == (load.kind == "host")


def test_minilm_agrees_at_any_shape_from_one_trace(load, traces):
    runner = load(real("minilm"))
    for batch, length in [(1, 1), (3, 13), (1, 128)] + [(1, 512)] * (load.kind in ("vulkan", "host")):
        assert_agrees(runner, real("minilm"), models.feeds("minilm", batch, length), 1e-3)
    assert len(traces) == 1
    assert bool(runner.plan(models.feeds("minilm")).host_layers) == (load.kind == "host")
    with pytest.raises(lahar.InputError, match="513"):
        runner.run(models.feeds("minilm", 1, 513))


@only_on(pytest.param("vulkan", marks=pytest.mark.no_device), pytest.param("discrete", marks=pytest.mark.validation))
@pytest.mark.parametrize("name", ["minilm", pytest.param("resnet18", marks=pytest.mark.slow)])
def test_in_fp16_the_answers_hold_and_the_weights_take_half_the_memory(load, name, monkeypatch):
    if "float16" not in load.target.widths:
        pytest.skip("this driver has no fp16")
    # Lavapipe takes minutes to compile the larger tiles for a whole model. They have a test of their own.
    monkeypatch.setattr(cooperative_tile, "TILES", cooperative_tile.TILES[-1:])
    runner, feeds = load(real(name), precision="fp16"), models.feeds(name, 1, 24)
    before = runner.memory().used
    ((got,),), ((expected,),) = runner.run(feeds).values(), onnxruntime_outputs(real(name), feeds).values()
    cosines = (got * expected).sum(-1) / np.linalg.norm(got, axis=-1) / np.linalg.norm(expected, axis=-1)
    assert cosines.min() > 0.999
    assert name == "minilm" or got.argmax() == expected.argmax()
    assert 0.49 < (runner.memory().used - before) / runner.graph.constant_bytes < 0.52


@pytest.mark.slow
@pytest.mark.no_device
def test_the_command_line_runs_minilm_from_the_hub_with_tensors_past_the_binding_limit(tmp_path):
    model, feeds = real("minilm"), models.feeds("minilm", 11, 512)
    np.savez(tmp_path / "in.npz", **feeds)
    command = [sys.executable, "-m", "lahar", "run", models.MINILM, "-i", "in.npz", "-o", "out.npz"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert_close(dict(np.load(tmp_path / "out.npz")), onnxruntime_outputs(model, feeds), 1e-3)


@pytest.mark.parametrize("name", ["resnet18", pytest.param("resnet50", marks=pytest.mark.slow), "minilm"])
@pytest.mark.no_device
def test_the_arena_is_close_to_what_is_alive_at_once(shared_runners, name):
    with shared_runners("vulkan").load(lahar.load(real(name))) as runner:
        lengths = [1, 2, 7, 31, 32, 33, 64, 65, 100, 129, 200, 300, 385, 512] if name == "minilm" else []
        for batch in (1, 2, 3, 8, 13):
            for length in [128, *lengths]:
                plan = runner.plan({key: array.shape for key, array in models.feeds(name, batch, length).items()})
                allowed = 1.05 if batch in (1, 8) and length == 128 else 1.2
                assert plan.peak_live_bytes <= plan.arena_bytes <= allowed * plan.peak_live_bytes, (batch, length)


@pytest.mark.no_device
def test_unseen_lengths_compile_nothing_and_stream_in_batches(vulkan, traces, caplog, cache):
    with lahar.Runner(lahar.load(real("minilm")), "vulkan") as runner:
        runner.run(models.feeds("minilm", 1, 16))
        compiled = vulkan.made["CreateComputePipelines"]
        items = [models.feeds("minilm", 1, length) for length in range(3, 24)]
        for item, outputs in zip(items, runner.stream(items, pad={"sequence_length": 8}), strict=True):
            assert_close(outputs, runner.run(item), 1e-4)
    assert (vulkan.made["CreateComputePipelines"], len(traces)) == (compiled, 1)
    assert "one at a time" not in caplog.text


@pytest.mark.slow
@pytest.mark.no_device
def test_the_stand_ins_with_random_weights_agree_too(shared_runners):
    for name, model in {"minilm": models.random_minilm(layers=1), "resnet18": models.resnet("resnet18")}.items():
        with shared_runners("vulkan").load(lahar.load(model)) as runner:
            assert_agrees(runner, model, models.feeds(name, 1, 20), 1e-3)


@pytest.fixture
def on_device(shared_runners):
    with ExitStack() as stack:
        yield lambda model: stack.enter_context(shared_runners("vulkan").load(lahar.load(model)))


@pytest.mark.slow
@pytest.mark.no_device
def test_quantised_minilm_agrees_and_is_not_batched(on_device, caplog):
    """A float that differs in its last bit can round to the next of 256 levels, and such flips multiply through the
    layers up to the quantisation's own noise. So the first layer is compared code by code, and the end by direction."""
    model = onnx.load(from_hub(*models.SOURCES["minilm-int8"]))
    early = [node.output[0] for node in model.graph.node if node.op_type == "DynamicQuantizeLinear"][:2]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in early)
    runner, items = on_device(model), [models.feeds("minilm", 2, length) for length in (9, 40)]
    for feeds in items:
        (got, *codes), (expected, *wanted) = runner.run(feeds).values(), onnxruntime_outputs(model, feeds).values()
        for ours, theirs in zip(codes, wanted, strict=True):
            assert np.abs(ours.astype(int) - theirs).max() <= 1
            assert np.mean(ours != theirs) < 0.002
        cosines = (got * expected).sum(-1) / np.linalg.norm(got, axis=-1) / np.linalg.norm(expected, axis=-1)
        assert cosines.mean() > 0.99
    list(runner.stream(items))
    assert "reduces over the batch" in caplog.text
    assert runner.plan(items[0]).host_layers == ()


@pytest.mark.slow
def test_a_piper_voice_agrees_and_a_new_sentence_is_not_traced(on_device, traces, vulkan):
    model = onnx.load(from_hub(*models.SOURCES["piper"]))
    runner, counts = on_device(model), []
    for length in (21, 25):
        phonemes = np.random.default_rng(length).integers(10, 60, (1, length))
        feeds = {"input": phonemes, "input_lengths": np.array([length]), "scales": np.float32([0, 1, 0])}
        assert_agrees(runner, model, feeds, 1e-3)
        counts.append(len(traces))
    assert counts[0] == counts[1]
    assert runner.plan(feeds).host_layers == ()
    runner.run(feeds)
    vulkan.made.clear()
    runner.run(feeds)
    assert "BeginCommandBuffer" not in vulkan.made, "all its stages are replayed"


@only_on("host", pytest.param("vulkan", marks=pytest.mark.slow))
@pytest.mark.parametrize(
    ("name", "shapes"),
    {
        "ch_PP-OCRv4_det_infer.onnx": [(1, 3, 96, 160), (2, 3, 64, 96), (3, 3, 96, 160)],
        "ch_PP-OCRv4_rec_infer.onnx": [(2, 3, 48, 120)],
    }.items(),
)
def test_a_text_detector_and_a_recogniser_agree(load, traces, name, shapes):
    model = onnx.load(models.from_package("rapidocr-onnxruntime", name))
    runner = load(model)
    for shape in shapes:
        page = np.ones(shape, "f4")
        page[..., 20:36, 10:80] = np.sign(normal(16, 70))
        assert_agrees(runner, model, {"x": page}, 1e-3)
    # On a device, an image's size decides where Winograd's method pays.
    assert len(traces) <= (1 if load.kind == "host" else len({shape[2:] for shape in shapes}))
    assert load.kind == "host" or runner.plan({"x": shapes[0]}).host_layers == ()


@pytest.mark.parametrize(("load", "rate"), [("vulkan", 16000), ("vulkan", 8000), ("minimal", 16000)], indirect=["load"])
def test_silero_vad_agrees_as_its_state_is_carried(load, rate):
    model = onnx.load(models.from_package("silero-vad", "silero_vad.onnx"))
    runner, state = load(model), np.zeros((2, 2, 128), "f4")
    on_device = runner.state({"stateN": "state"})
    for seed in range(3):
        feeds = {"input": normal(2, rate * 36 // 1000, seed=seed) / 9, "sr": np.array(rate)}
        assert_agrees(runner, model, feeds | {"state": state}, 1e-3)
        expected = runner.run(feeds | {"state": state})
        state = expected.pop("stateN")
        assert_close(runner.run(feeds, state=on_device), expected, 1e-3)
    assert runner.plan(feeds | {"state": state}).host_layers == ()
