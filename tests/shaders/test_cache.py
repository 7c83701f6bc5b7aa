"""The cache of kernels and pipelines, and the winners of tuning."""

import json
import os
import subprocess
import sys

import pytest

import lahar
from lahar._runner import run_observed
from lahar.graphs.cache import disk
from lahar.scheduler.diagnostics.autotune import Autotuner
from lahar.shaders import launch
from lahar.shaders.kernels.software import wide_tile
from lahar.workers.vulkan import vk
from lahar.workers.vulkan.backend import VulkanBackend
from tests.answers import as_onnx, assert_agrees, kernels_of, normal
from tests.graphs.samples import graph_of

W = normal(8, 3, 3, 3)
GRAPH = graph_of(lambda b, x: b.Softmax(b.Conv(x, W, strides=[2, 2]), axis=1), x=("n", 3, "h", "w"))


@pytest.fixture
def builds(monkeypatch):
    built, build = [], launch._build
    monkeypatch.setattr(launch, "_build", lambda spec, config: built.append(config) or build(spec, config))
    return built


def run_afresh(*shape):
    with lahar.Runner(GRAPH, "vulkan") as runner:
        assert_agrees(runner, as_onnx(GRAPH), {"x": normal(*shape)})


def test_a_later_engine_builds_nothing_and_its_kernels_serve_other_shapes(cache, builds, monkeypatch):
    run_afresh(2, 3, 9, 12)
    built, sizes, struct = len(builds), [], vk.struct
    monkeypatch.setattr(vk, "struct", lambda name, **f: sizes.append(f.get("initialDataSize", 0)) or struct(name, **f))
    run_afresh(3, 3, 14, 7)
    assert len(builds) == built > 0
    assert max(sizes) >= 32, "the driver gets its own cache back"


@pytest.mark.parametrize("damage", [lambda x: x[: len(x) // 2], lambda x: b"", lambda x: x[:-1] + bytes([x[-1] ^ 1])])
def test_a_damaged_entry_is_rebuilt(cache, damage):
    run_afresh(2, 3, 9, 12)
    entries = {path: path.read_bytes() for path in cache.rglob("*.entry")}
    assert {path.parent.name for path in entries} == {"kernels", "pipelines"}
    for path, contents in entries.items():
        path.write_bytes(damage(contents))
    run_afresh(2, 3, 9, 12)
    assert {path: path.stat().st_size for path in entries} == {path: len(x) for path, x in entries.items()}


def test_the_key_has_the_constants_and_the_target_in_it(cache, monkeypatch):
    for target, factor in [("", 2), ("", 3), ("minimal", 3)]:
        monkeypatch.setenv("LAHAR_TARGET", target)
        with lahar.Runner(graph_of(lambda b, x, n=factor: x * n, x=(4,)), "vulkan") as runner:
            assert runner.run({"x": [1, 2, 3, 4]})["y"].tolist() == [factor * n for n in range(1, 5)]
    assert len(list(cache.glob("kernels/*"))) == 3


def test_a_cache_that_cannot_be_written_costs_only_time(cache):
    cache.write_text("a file is in the folder's place")
    run_afresh(2, 3, 9, 12)


@pytest.mark.no_device
def test_the_entries_longest_unused_make_room_and_the_bound_always_holds(cache, monkeypatch):
    monkeypatch.setitem(disk.BOUNDS, "bounded", 10_000)
    for number in range(300):
        disk.write("bounded", str(number), bytes(100))
        os.utime(disk.path_of("bounded", str(number)), (number, number))
        assert disk.read("bounded", "0") == bytes(100)
        assert sum(path.stat().st_size for path in cache.glob("bounded/*")) <= 10_000
    disk.write("bounded", "huge", bytes(6000))
    assert [disk.read("bounded", key) for key in ("1", "299", "huge")] == [None, bytes(100), None]


PRODUCT, FEEDS = graph_of(lambda b, x: x @ normal(24, 40), x=("n", 24)), {"x": normal(50, 24)}


def tuned(monkeypatch):
    """With a clock by which each candidate is twice as fast as the one before it."""
    measure, seen = VulkanBackend.measure, {}

    async def favouring_the_last(backend, segments, blocks):
        seconds = 0.5 ** seen.setdefault(segments[0].commands[0].kernel.name, len(seen))
        return [span._replace(start=0, end=seconds) for span in await measure(backend, segments, blocks)]

    monkeypatch.setattr(VulkanBackend, "measure", favouring_the_last)
    with lahar.Runner(PRODUCT, "vulkan") as runner:
        _, tuner = run_observed(runner, FEEDS, Autotuner)
    tuner.save()
    return next(iter(tuner.results.values()))


def chosen(rows):
    with lahar.Runner(PRODUCT, "vulkan") as runner:
        assert_agrees(runner, as_onnx(PRODUCT), feeds := {"x": normal(rows, 24)})
        return kernels_of(runner, feeds, whole=True)


def test_later_runs_of_like_sizes_on_that_driver_use_the_winner(cache, monkeypatch, limit):
    untuned, contest = chosen(50), tuned(monkeypatch)
    assert [contest.winner] == list(contest.seconds)[-1:] != untuned
    assert chosen(50) == chosen(60) == [contest.winner] != chosen(500)
    limit(identity="a newer driver")
    assert chosen(50) == untuned


def test_a_candidate_that_is_wrong_cannot_win(cache, monkeypatch, limit):
    limit(family="software", uniform_pointers=False)
    start = wide_tile.start_tile
    monkeypatch.setattr(
        wide_tile, "start_tile", lambda spec, height, *rest: start(spec, 16, *rest)
    )  # Too few tiles of 8.
    contest = tuned(monkeypatch)
    assert (contest.wrong, [contest.winner]) == (["wide_tile 8"], chosen(50))


@pytest.mark.no_device
def test_the_command_tunes_a_model(cache, tmp_path):
    lahar.save(PRODUCT, tmp_path / "m.lahar")
    command = [sys.executable, "-m", "lahar", "tune", "m.lahar", "--shape", "x=50x24", "--json"]
    (contest,) = json.loads(subprocess.check_output(command, cwd=tmp_path))["contests"]
    assert len(contest["seconds"]) > 1 and min(contest["seconds"].values()) > 0
    assert chosen(50) == [contest["winner"]]
