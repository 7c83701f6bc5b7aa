"""Real models, unchanged, beside onnxruntime."""

import subprocess
import sys
from functools import cache

import numpy as np
import pytest

import lahar
from benchmarks import models
from tests.answers import assert_agrees, assert_close, from_hub, onnxruntime_outputs


@cache
def real(name):
    from_hub(*models.SOURCES[name])
    return models.model(name)


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_a_resnet_agrees_at_any_batch(load, name):
    runner = load(real(name))
    for batch in (1, 3) if name == "resnet18" else (1,):
        assert_agrees(runner, real(name), models.feeds(name, batch), 1e-3)
    assert bool(runner.plan(models.feeds(name)).host_layers) == (load.kind == "host")


def test_minilm_agrees_at_any_shape_from_one_trace(load, traces):
    runner = load(real("minilm"))
    for batch, length in [(1, 1), (3, 13), (1, 128)] + [(1, 512)] * (load.kind != "discrete"):
        assert_agrees(runner, real("minilm"), models.feeds("minilm", batch, length), 1e-3)
    assert len(traces) == 1
    assert bool(runner.plan(models.feeds("minilm")).host_layers) == (load.kind == "host")
    with pytest.raises(lahar.InputError, match="513"):
        runner.run(models.feeds("minilm", 1, 513))


def test_the_command_line_runs_minilm_from_the_hub_with_tensors_past_the_binding_limit(tmp_path):
    model, feeds = real("minilm"), models.feeds("minilm", 11, 512)
    np.savez(tmp_path / "in.npz", **feeds)
    command = [sys.executable, "-m", "lahar", "run", models.MINILM, "-i", "in.npz", "-o", "out.npz"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert_close(dict(np.load(tmp_path / "out.npz")), onnxruntime_outputs(model, feeds), 1e-3)


@pytest.mark.parametrize("name", ["resnet18", "resnet50", "minilm"])
def test_the_arena_is_close_to_what_is_alive_at_once(shared_runners, name):
    with shared_runners("vulkan").load(lahar.load(real(name))) as runner:
        lengths = [1, 2, 7, 31, 32, 33, 64, 65, 100, 129, 200, 300, 385, 512] if name == "minilm" else []
        for batch in (1, 2, 3, 8, 13):
            for length in [128, *lengths]:
                plan = runner.plan({key: array.shape for key, array in models.feeds(name, batch, length).items()})
                allowed = 1.05 if batch in (1, 8) and length == 128 else 1.2
                assert plan.peak_live_bytes <= plan.arena_bytes <= allowed * plan.peak_live_bytes, (batch, length)


def test_unseen_lengths_compile_nothing_and_stream_in_batches(vulkan, traces, caplog):
    with lahar.Runner(lahar.load(real("minilm")), "vulkan") as runner:
        runner.run(models.feeds("minilm", 1, 16))
        compiled = vulkan.made.count("CreateComputePipelines")
        items = [models.feeds("minilm", 1, length) for length in range(3, 24)]
        for item, outputs in zip(items, runner.stream(items, pad={"sequence_length": 8}), strict=True):
            assert_close(outputs, runner.run(item), 1e-4)
    assert (vulkan.made.count("CreateComputePipelines"), len(traces)) == (compiled, 1)
    assert "one at a time" not in caplog.text


def test_the_stand_ins_with_random_weights_agree_too(shared_runners):
    for name, model in {"minilm": models.random_minilm(layers=1), "resnet18": models.resnet("resnet18")}.items():
        with shared_runners("vulkan").load(lahar.load(model)) as runner:
            assert_agrees(runner, model, models.feeds(name, 1, 20), 1e-3)
