"""Programs, plans and packed weights on disk: a later engine makes none of them, and never gets a stale one."""

import logging
import os
import sys
import threading
import time
from contextlib import suppress
from functools import partial

import numpy as np
import onnx
import pytest
import trio

import lahar
from benchmarks.drafting import Draft
from lahar.graphs.cache import disk, fingerprints, versioned
from lahar.graphs.cache.objects import Writer
from lahar.scheduler import progress
from lahar.scheduler.memory import packing
from lahar.scheduler.planning.planner import Planner
from lahar.scheduler.programs.program_cache import ProgramCache
from tests.answers import as_onnx, assert_agrees, assert_close, normal, onnxruntime_outputs, until
from tests.graphs.decoders import Reference, grouped
from tests.graphs.samples import chain, graph_of
from tests.scheduler.planning.test_buckets import FUNCTIONS
from tests.scheduler.runtime.test_loops import COUNTED, OTHERS, feeds

X = {"x": normal(3, 160)}


@pytest.fixture(autouse=True)
def _everything_is_cached(cache, monkeypatch):
    monkeypatch.setattr(fingerprints, "FEWEST_LAYERS", 0)


@pytest.fixture
def made(monkeypatch, traces):
    """Says what has been made since it was last asked: traces, plans or packed weights."""
    plans, packs, plan, pack = [], [], Planner.plan, packing.pack
    monkeypatch.setattr(Planner, "plan", lambda *given: plans.append(1) or plan(*given))
    monkeypatch.setattr(packing, "pack", lambda *given: packs.append(1) or pack(*given))

    def made():
        found = {name for name, seen in {"traces": traces, "plans": plans, "weights": packs}.items() if seen}
        traces[:] = plans[:] = packs[:] = []
        return found

    return made


ALL = {"traces", "plans", "weights"}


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


@pytest.mark.parametrize("target", ["", "discrete", "minimal"])
def test_a_later_engine_makes_nothing_and_gives_the_same_bits(target, made, monkeypatch):
    monkeypatch.setenv("LAHAR_TARGET", target)
    first = afresh(dense(WEIGHT, PICKS), X)
    assert made() == ALL
    assert_close(afresh(dense(WEIGHT, PICKS), X), first, 0)
    assert made() == set()


def test_a_later_engine_goes_through_the_same_buckets_without_planning(made):
    answers = []
    for expected in (ALL, set()):
        with lahar.Runner(lahar.load(dense(WEIGHT, PICKS)), "vulkan") as runner:
            answers.append([runner.run({"x": normal(n, 160)})["y"].tobytes() for n in (3, 5, 7, 300, 290)])
        assert made() == expected
    assert answers[0] == answers[1]


def test_a_later_engine_takes_a_state_through_a_prompt_and_tokens_without_making_anything(made):
    for expected in (ALL, set()):
        with lahar.Runner(graph := grouped(), "vulkan") as runner:
            state, reference = runner.state(), Reference(graph)
            for new in (5, 1, 1, 60, 1):
                assert_close(runner.run(given := reference.feeds(new, 0), state=state), reference.run(given), 1e-4)
        assert made() == expected


def test_a_plan_from_disk_serves_beside_other_models_and_one_that_shares_its_weights(made):
    own, wider = dense(WEIGHT, PICKS), dense(WEIGHT, PICKS[::-1].copy())
    expected = afresh(own, X)
    for other, planned in [(dense(-WEIGHT[::-1], PICKS // 2), set()), (wider, {"plans"})]:
        with lahar.Runner(lahar.load(other), "vulkan") as first, first.load(lahar.load(own)) as second:
            assert_agrees(first, other, X)
            made()
            assert_close(second.run(X), expected, 0)
            assert made() - {"weights"} == planned


def test_what_was_read_from_disk_can_still_be_planned_profiled_batched_and_streamed(made):
    expected = afresh(model := dense(WEIGHT, PICKS), X)
    with lahar.Runner(lahar.load(model), "vulkan") as runner:
        runner.run(X)
        made()
        assert len(runner.profile(X).steps) >= runner.plan(X).dispatches > 0
        for outputs in runner.stream([X] * 3):
            assert_close(outputs, expected)
        assert made() == {"plans"}
    assert_close(afresh(model, X, stream_weights=True, memory_limit=1 << 20), expected)


@pytest.mark.parametrize("change", ["driver", "limit", "version", "queues"])
def test_what_was_made_for_other_settings_is_not_used(change, made, limit, monkeypatch):
    expected, options = afresh(dense(WEIGHT, PICKS), X), {}
    made()
    match change:
        case "driver":
            limit(identity="a newer driver")
        case "limit":
            limit(binding_bytes=1 << 15)
        case "version":
            monkeypatch.setattr(versioned, "VERSION", "another")
        case "queues":
            options = {"queues": 2, "workers": 2}
    assert_close(afresh(dense(WEIGHT, PICKS), X, **options), expected)
    assert made() >= (ALL if change == "version" else {"traces", "plans"})


def test_a_smaller_memory_limit_holds_for_what_was_made_under_a_larger_one():
    afresh(dense(WEIGHT, PICKS), large := {"x": normal(300, 160)})
    with pytest.raises(lahar.OutOfMemoryError):
        afresh(dense(WEIGHT, PICKS), large, memory_limit=1 << 20)


def test_an_operator_that_is_given_anew_is_the_one_that_runs(tmp_path):
    onnx.save(dense(WEIGHT, PICKS), path := tmp_path / "m.onnx")
    for operators, factor in [
        (None, 2),
        ({"Mul": lambda b, x, y: x / y}, 0.5),
        ({"Mul": lambda b, x, y: x * 3}, 3),
    ] * 2:
        with lahar.Runner(lahar.load(path, operators=operators), "vulkan") as runner:
            assert_close(runner.run(X)["y"], factor * (X["x"] @ WEIGHT)[:, PICKS])


def test_a_graph_that_fails_its_check_fails_it_again(tmp_path):
    onnx.save(dense(WEIGHT[:99], PICKS), path := tmp_path / "m.onnx")
    for _ in range(2):
        with pytest.raises(lahar.GraphError):
            lahar.Runner(lahar.load(path), "host")


def test_an_array_that_is_edited_after_loading_leaves_no_entry_for_its_old_contents():
    def graph(factors):
        factors.flags.writeable = False  # The graph shares a read-only array.
        return graph_of(lambda b, x: x * b.constant(factors) + b.Gather(b.constant(factors), 0), x=(2000,))

    with lahar.Runner(graph(shared := np.ones(2000, "f4")), "vulkan") as runner:
        shared.flags.writeable = True
        shared[:] = 5
        runner.run({"x": shared})
    with lahar.Runner(graph(np.ones(2000, "f4")), "vulkan") as runner:
        assert runner.run({"x": shared})["y"].tolist() == [6] * 2000


def test_weights_that_the_cache_could_not_hold_are_not_written(cache, monkeypatch):
    monkeypatch.setitem(disk.BOUNDS, "weights", 2 * WEIGHT.nbytes)
    monkeypatch.setattr("lahar.scheduler.memory.copying.STAGING_BYTES", 1024)  # Each weight would be an entry.
    afresh(dense(WEIGHT, PICKS), X)
    assert not list(cache.glob("weights/*"))


@pytest.mark.parametrize("external", [False, True])
def test_a_model_that_is_changed_in_place_is_never_served_stale(external, tmp_path):
    def check(weight, picks, factor=2.0):
        (tmp_path / "m.data").write_bytes(b"")
        onnx.save(dense(weight, picks, factor), path, save_as_external_data=external, location="m.data")
        for file in tmp_path.glob("m.*"):
            os.utime(file, (0, 0))
        assert_close(afresh(path, X)["y"], (X["x"] @ weight * np.float32(factor))[:, picks])

    path, weight, picks = tmp_path / "m.onnx", WEIGHT.copy(), PICKS.copy()
    check(weight, picks)
    check(weight, picks, 3.0)
    weight[0, 1] += 50
    check(weight, picks)
    picks[1] = 77
    check(weight, picks)
    picks[1] = 160
    with pytest.raises(lahar.LaharError, match="out of range"):
        check(weight, picks)


@pytest.mark.parametrize("edited", ["a weight", "a small constant"])
def test_external_data_that_alone_is_replaced_is_never_served_stale(edited, tmp_path):
    path, data = tmp_path / "m.onnx", tmp_path / "m.data"
    onnx.save(dense(WEIGHT, PICKS), path, save_as_external_data=True, location=data.name, size_threshold=0)
    weight, factor = WEIGHT.copy(), np.float32(2)
    afresh(path, X)
    old, status = data.read_bytes(), data.stat()
    if edited == "a weight":
        weight[1, 1] += 50
    else:
        factor = np.float32(3)
    data.write_bytes(old.replace(WEIGHT.tobytes() + np.float32(2).tobytes(), weight.tobytes() + factor.tobytes()))
    os.utime(data, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert_close(afresh(path, X)["y"], factor * (X["x"] @ weight)[:, PICKS])
    data.unlink()
    with pytest.raises(lahar.FormatError, match=r"m\.data"):
        lahar.load(path)


def test_a_lahar_file_that_is_written_over_is_never_served_stale(tmp_path):
    (edited := WEIGHT.copy())[1, 1] += 50
    for weight in (WEIGHT, edited):
        lahar.save(lahar.load(dense(weight, PICKS)), tmp_path / "new")
        (path := tmp_path / "m.lahar").write_bytes((tmp_path / "new").read_bytes())
        os.utime(path, (0, 0))
        assert_close(afresh(path, X)["y"], 2 * (X["x"] @ weight)[:, PICKS])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells whether a file has a writer")
def test_a_file_that_is_being_edited_through_a_mapping_is_never_served_stale(tmp_path):
    onnx.save(dense(WEIGHT, PICKS), path := tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    weight = np.memmap(tmp_path / "m.data", np.float32, "r+", shape=WEIGHT.shape)
    for weight[1, 1] in (10, 20):  # The second write finds its page dirty, and so changes none of the file's times.
        assert_close(afresh(path, X)["y"], 2 * (X["x"] @ weight)[:, PICKS])


def test_a_loaded_graph_does_not_change_with_its_file(tmp_path):
    onnx.save(dense(WEIGHT, PICKS), tmp_path / "m.onnx")
    parsed, from_the_cache = (lahar.load(tmp_path / "m.onnx") for _ in range(2))
    onnx.save(dense(-WEIGHT, PICKS[:9]), tmp_path / "m.onnx")
    np.testing.assert_array_equal([parsed.constants["w0"], from_the_cache.constants["w0"]], [WEIGHT] * 2)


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


def test_a_long_compile_is_logged_and_a_warm_run_is_not(monkeypatch, caplog):
    monkeypatch.setattr(progress, "LOG_INTERVAL", 0.01)
    with caplog.at_level(logging.INFO, "lahar"), lahar.Runner(chain(600, 16)[0], "vulkan") as runner:
        runner.run({"x": normal(2, 16)})
        assert any(line.startswith("model 1: compiling (602 layers)") for line in caplog.messages)
        caplog.clear()
        runner.run({"x": normal(2, 16)})
        assert not caplog.messages


@pytest.mark.no_device
def test_the_command_line_shows_a_long_compile(monkeypatch, command_line, tmp_path):
    monkeypatch.setattr(progress, "LOG_INTERVAL", 0.01)
    lahar.save(chain(600, 16)[0], tmp_path / "m.lahar")
    np.savez(tmp_path / "in.npz", x=normal(2, 16))
    assert "compiling (602 layers)" in command_line("run", tmp_path / "m.lahar", "-i", tmp_path / "in.npz").stderr


@pytest.mark.parametrize("edited", [0, 1])
def test_tied_weights_leave_no_entry_for_a_graph_that_unties_them(edited):
    def graph(first, second):
        b = lahar.GraphBuilder()
        x = b.input("x", "float32", WEIGHT.shape)
        return b.build({"first": x + b.constant(first), "second": x - b.constant(second)})

    tied, other = WEIGHT.copy(), WEIGHT.copy()
    other[0, 1], tied.flags.writeable = 1000, False  # A read-only array is shared.
    for weights in ([tied, tied], [other, tied] if edited == 0 else [tied, other]):
        with lahar.Runner(graph(*weights)) as runner:
            assert_close(runner.run({"x": 0 * tied}), {"first": weights[0], "second": -weights[1]})


def scaled(factors):
    return graph_of(lambda b, x: x * b.constant(factors), x=(len(factors),))


def read_only(array):
    """A graph shares such an array, and does not copy it."""
    array.flags.writeable = False
    return array


@pytest.mark.parametrize("size", [4, 2000])
@pytest.mark.parametrize("first", [np.copy, read_only])
def test_an_array_that_is_edited_under_a_program_from_disk_leaves_no_packed_weight(size, first):
    ones, x = partial(np.ones, size, "f4"), {"x": normal(size)}
    with lahar.Runner(scaled(first(ones())), "vulkan") as runner:
        runner.plan(x)
    with lahar.Runner(scaled(shared := read_only(ones())), "vulkan") as runner:
        shared.flags.writeable = True
        shared[:] = 5
        runner.run(x)
    with lahar.Runner(scaled(ones()), "vulkan") as runner:
        assert_close(runner.run(x)["y"], x["x"], 0)


def test_an_array_that_is_edited_under_a_program_from_disk_is_not_shared_on_the_device():
    ones, x = partial(np.ones, 2000, "f4"), {"x": normal(2000)}
    with lahar.Runner(scaled(ones()), "vulkan") as runner:
        runner.run(x)
    for entry in disk.entries("weights"):
        entry.unlink()
    with lahar.Runner(scaled(shared := read_only(ones())), "vulkan") as runner:
        shared.flags.writeable = True
        shared[:] = 5
        runner.run(x)
        assert_close(runner.load(scaled(ones())).run(x)["y"], x["x"], 0)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells whether a file has a writer")
def test_a_file_that_is_edited_through_a_mapping_after_loading_misleads_no_later_model(tmp_path):
    onnx.save(dense(WEIGHT, PICKS), path := tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    weight = np.memmap(tmp_path / "m.data", np.float32, "r+", shape=WEIGHT.shape)
    weight[1, 1] = WEIGHT[1, 1]  # Later writes find the page dirty, and so change none of the file's times.
    with lahar.Runner(lahar.load(path), "vulkan") as runner:
        weight[1, 1] = 50
        with suppress(lahar.FormatError):  # The page may have been written back meanwhile.
            runner.run(X)
        assert_agrees(runner.load(lahar.load(model := dense(WEIGHT, PICKS))), model, X, 1e-4)
    assert_close(afresh(model, X), onnxruntime_outputs(model, X), 1e-4)


def test_a_file_that_is_written_over_in_disguise_after_loading_misleads_no_later_model(tmp_path):
    onnx.save(dense(WEIGHT, PICKS), path := tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    (edited := WEIGHT.copy())[1, 1], data = 50, tmp_path / "m.data"
    with lahar.Runner(lahar.load(path), "vulkan") as runner:
        status = data.stat()
        data.write_bytes(data.read_bytes().replace(WEIGHT.tobytes(), edited.tobytes()))
        os.utime(data, ns=(status.st_atime_ns, status.st_mtime_ns))
        data.rename(tmp_path / "moved")
        with suppress(lahar.FormatError):  # Where the tests' folder is a tmpfs, the file's hashes show the write.
            runner.run(X)
    assert_close(afresh(model := dense(WEIGHT, PICKS), X), onnxruntime_outputs(model, X), 1e-4)


def test_an_engine_that_closes_at_once_still_leaves_the_program_of_a_graph_that_shares_an_array(made, monkeypatch):
    write = ProgramCache._write
    monkeypatch.setattr(ProgramCache, "_write", lambda *given: time.sleep(0.1) or write(*given))
    for expected in (ALL, {"weights"}):
        with lahar.Runner(scaled(read_only(np.ones(2000, "f4"))), "vulkan") as runner:
            runner.run({"x": normal(2000)})
        assert made() == expected


def test_programs_that_are_written_at_the_same_time_are_all_kept(traces, monkeypatch):
    d, keep = Draft(), versioned.keep
    monkeypatch.setattr(versioned, "keep", lambda *given: time.sleep(0.05) or keep(*given))
    model = d.model(y=d.Reshape(d.input("x", "float32", (3, 160)), d.input("to", "int64", (2,))))
    for _ in range(2):
        with lahar.Runner(lahar.load(model), "host") as runner:
            for to in [(6, 80), (4, 120), (2, 240)]:
                runner.run(X | {"to": to})
        assert len(traces) == 3


def test_nothing_is_made_ready_for_a_cache_that_is_off(monkeypatch):
    monkeypatch.setenv("LAHAR_CACHE", "off")
    monkeypatch.setattr(Writer, "write", None)
    assert_close(afresh(model := dense(WEIGHT, PICKS), X), onnxruntime_outputs(model, X), 1e-4)


def test_large_weights_are_packed_while_their_first_plan_is_made(monkeypatch):
    packed, plan, pack, weight = threading.Event(), Planner.plan, packing.pack, normal(160, 16_000)
    monkeypatch.setattr(packing, "pack", lambda *given: pack(*given) or packed.set())
    monkeypatch.setattr(Planner, "plan", lambda *given: plan(*given) if packed.wait(30) else pytest.fail("it waited"))
    assert_close(afresh(dense(weight, PICKS), X)["y"], 2 * (X["x"] @ weight)[:, PICKS], 1e-4)


@pytest.mark.parametrize("idle", [0.01, 1000])
def test_a_plan_is_written_when_its_model_is_idle_or_else_when_the_engine_closes(idle, cache, monkeypatch):
    monkeypatch.setattr("lahar.scheduler.programs.plan_writer.IDLE", idle)
    with lahar.Runner(lahar.load(dense(WEIGHT, PICKS)), "vulkan") as runner:
        runner.run(X)
        trio.run(until, lambda: len(list(cache.glob("programs/*.entry"))) == 2)
        trio.run(until, lambda: bool(list(cache.glob("plans/*.entry"))) == (idle < 1))
    assert len(list(cache.glob("plans/*.entry"))) == 1
