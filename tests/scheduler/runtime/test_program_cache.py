"""Programs and packed weights on disk: a later engine needs no trace, and never gets a stale entry."""

import logging
import os
import random
import resource
import signal

import numpy as np
import onnx
import pytest

import lahar
from benchmarks.drafting import Draft
from lahar.graphs.cache import fingerprints
from lahar.scheduler import progress
from lahar.scheduler.memory import packing
from tests.answers import as_onnx, assert_agrees, assert_close, normal, onnxruntime_outputs, printed_by
from tests.graphs.samples import chain, graph_of
from tests.scheduler.planning.test_buckets import FUNCTIONS
from tests.scheduler.runtime.test_loops import COUNTED, OTHERS, feeds

X = {"x": normal(3, 160)}


@pytest.fixture(autouse=True)
def _everything_is_cached(cache, monkeypatch):
    monkeypatch.setattr(fingerprints, "FEWEST_LAYERS", 0)


def afresh(source, feeds, device="vulkan", **options):
    with lahar.Runner(lahar.load(source), device, **options) as runner:
        return runner.run(feeds)


def dense(weight, picks, factor=2.0):
    """The compiler looks into `picks`, to check its range."""
    d = Draft()
    y = d.Mul(d.MatMul(d.input("x", "float32", ("n", 160)), weight), factor)
    return d.model(y=d.Gather(y, picks, axis=1))


WEIGHT, PICKS = normal(160, 160), np.arange(4000) % 160


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_later_engine_traces_nothing_and_serves_other_shapes(name, traces, device):
    model = as_onnx(graph_of(FUNCTIONS[name], x=("n", 16)))
    first = afresh(model, {"x": normal(40, 16)}, device)
    traces.clear()
    with lahar.Runner(lahar.load(model), device) as later:
        assert_close(later.run({"x": normal(40, 16)}), first, 0)
        assert_agrees(later, model, {"x": normal(44, 16)}, 1e-4)
        assert not traces


@pytest.mark.parametrize("name", ["looks up what it computes", "stops early"])
def test_the_stages_of_a_loop_are_cached_too(name, traces):
    model = (COUNTED | OTHERS)[name]
    for _ in range(2):
        traces.clear()
        assert_close(afresh(model, feeds(20)), onnxruntime_outputs(model, feeds(20)))
    assert not traces


def test_a_packed_weight_is_read_back_and_not_packed_again(monkeypatch):
    first = afresh(dense(WEIGHT, PICKS), X)
    compute = packing._compute
    monkeypatch.setattr(packing, "_compute", lambda x, to: compute(x, to) if x.count < 9999 else pytest.fail("packed"))
    assert_close(afresh(dense(WEIGHT, PICKS), X), first, 0)


@pytest.mark.parametrize("external", [False, True])
def test_a_model_that_is_changed_in_place_is_never_served_stale(external, tmp_path):
    def check(weight, picks, factor=2.0):
        (tmp_path / "m.data").unlink(missing_ok=True)
        onnx.save(dense(weight, picks, factor), path, save_as_external_data=external, location="m.data")
        for file in tmp_path.glob("m.*"):
            os.utime(file, (0, 0))
        assert_close(afresh(path, X)["y"], (X["x"] @ weight * np.float32(factor))[:, picks])

    path, weight, picks = tmp_path / "m.onnx", WEIGHT.copy(), PICKS.copy()
    check(weight, picks)
    check(weight, picks, 3.0)
    weight[0, 1] += 50  # Neither this element nor the next is in a sample.
    check(weight, picks)
    picks[1] = 77
    check(weight, picks)
    picks[1] = 160
    with pytest.raises(lahar.LaharError, match="out of range"):
        check(weight, picks)


def test_a_loaded_graph_does_not_change_with_its_file(tmp_path):
    onnx.save(dense(WEIGHT, PICKS), tmp_path / "m.onnx")
    graph = lahar.load(tmp_path / "m.onnx")
    onnx.save(dense(-WEIGHT, PICKS[:9]), tmp_path / "m.onnx")
    np.testing.assert_array_equal(graph.constants["w0"], WEIGHT)


def test_the_key_has_the_precision_and_the_pinned_contents_in_it(traces):
    d = Draft()
    model = d.model(y=d.Reshape(d.MatMul(d.input("x", "float32", (3, 160)), WEIGHT), d.input("to", "int64", (2,))))
    for precision, to, traced in [
        ("fp32", (6, 80), 1),
        ("fp16", (6, 80), 2),
        ("fp32", (4, 120), 3),
        ("fp32", (6, 80), 3),
    ]:
        y = afresh(model, X | {"to": to}, precision=precision)["y"]
        assert_close(y, (X["x"] @ WEIGHT).reshape(to), 1e-5 if precision == "fp32" else 3e-3)
        assert len(traces) == traced


@pytest.mark.parametrize("damage", [lambda x: x[: len(x) // 2], lambda x: x[:-9] + bytes([x[-9] ^ 1]) + x[-8:]])
def test_a_damaged_entry_is_rebuilt(cache, damage):
    first = afresh(dense(WEIGHT, PICKS), X)
    entries = {path: path.read_bytes() for kind in ("programs", "weights") for path in cache.glob(f"{kind}/*")}
    assert len(entries) == 2
    for path, contents in entries.items():
        path.write_bytes(damage(contents))
    assert_close(afresh(dense(WEIGHT, PICKS), X), first, 0)
    assert {path: path.stat().st_size for path in entries} == {path: len(x) for path, x in entries.items()}


@pytest.mark.no_device
def test_a_full_disk_costs_only_time_and_leaves_nothing_half_written(cache, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", True)  # Python would keep the cut-off bytecode of a late import.
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
    try:
        y = afresh(dense(WEIGHT, PICKS), X, "host")["y"]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert_close(y, 2 * (X["x"] @ WEIGHT)[:, PICKS])
    assert {"programs", "weights"} <= {path.name for path in cache.iterdir()}
    assert [path for path in cache.rglob("*") if path.is_file()] == []


@pytest.mark.no_device
def test_a_second_process_neither_traces_nor_imports_networkx(tmp_path):
    onnx.save(as_onnx(chain(70, 16)[0]), tmp_path / "m.onnx")
    script = """
        import sys, numpy, lahar
        y = lahar.Runner(lahar.load(sys.argv[1]), "vulkan").run({"x": numpy.ones((int(sys.argv[2]), 16), "f4")})["y"]
        print("networkx" in sys.modules, round(float(numpy.linalg.norm(y[-1])), 2))
    """
    assert [printed_by(script, tmp_path / "m.onnx", rows) for rows in (5, 9)] == ["True 4.0", "False 4.0"]


def test_a_long_compile_is_logged_and_a_warm_run_is_not(monkeypatch, caplog):
    monkeypatch.setattr(progress, "PATIENCE", 0.01)
    with caplog.at_level(logging.INFO, "lahar"), lahar.Runner(chain(600, 16)[0], "vulkan") as runner:
        runner.run({"x": normal(2, 16)})
        assert any(line.startswith("model 1: compiling (602 layers)") for line in caplog.messages)
        caplog.clear()
        runner.run({"x": normal(2, 16)})
        assert not caplog.messages


@pytest.mark.no_device
def test_the_command_line_shows_a_long_compile(monkeypatch, command_line, tmp_path):
    monkeypatch.setattr(progress, "PATIENCE", 0.01)
    lahar.save(chain(600, 16)[0], tmp_path / "m.lahar")
    np.savez(tmp_path / "in.npz", x=normal(2, 16))
    assert "compiling (602 layers)" in command_line("run", tmp_path / "m.lahar", "-i", tmp_path / "in.npz").stderr


@pytest.mark.no_device
@pytest.mark.timeout(120)
def test_no_damage_to_any_entry_of_the_cache_changes_an_answer(cache):
    (graph, _), feeds, choose = chain(70, 8), {"x": normal(3, 8)}, random.Random(0)

    def answer():
        with lahar.Runner(graph, "vulkan") as runner:
            return runner.run(feeds)["y"].tobytes()

    expected = answer()
    assert {path.parent.name for path in cache.rglob("*.entry")} >= {"kernels", "pipelines", "programs"}
    for _ in range(25):
        entries = {path: path.read_bytes() for path in sorted(cache.rglob("*.entry"))}
        for path, data in entries.items():
            at, other = choose.randrange(len(data)), choose.choice(list(entries.values()))
            flipped = data[:at] + bytes([data[at] ^ 1 << choose.randrange(8)]) + data[at + 1 :]
            path.write_bytes(choose.choice([data, flipped, data[: at + 1], other, data[:at] + other[at:] + b"."]))
        assert answer() == expected


@pytest.mark.parametrize("edited", [0, 1])
def test_tied_weights_leave_no_entry_for_a_graph_that_unties_them(edited):
    def graph(first, second):
        b = lahar.GraphBuilder()
        x = b.input("x", "float32", WEIGHT.shape)
        return b.build({"first": x + b.constant(first), "second": x - b.constant(second)})

    tied, other = WEIGHT.copy(), WEIGHT.copy()
    other[0, 1], tied.flags.writeable = 1000, False  # No sample has that element, and a read-only array is shared.
    for weights in ([tied, tied], [other, tied] if edited == 0 else [tied, other]):
        with lahar.Runner(graph(*weights)) as runner:
            assert_close(runner.run({"x": 0 * tied}), {"first": weights[0], "second": -weights[1]})
