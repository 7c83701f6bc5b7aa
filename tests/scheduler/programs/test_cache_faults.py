"""Whatever befalls the cache costs only time. A second process that finds it whole imports no compiler."""

import compileall
import json
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path
from unittest.mock import Mock

import msgpack
import numpy as np
import onnx
import pytest

import lahar
import lahar.text
from benchmarks.drafting import Draft
from lahar.graphs.cache import disk, versioned
from lahar.scheduler.programs import plan_writer
from lahar.shaders import tuning
from tests.answers import as_onnx, assert_close, normal, printed_by, python
from tests.api.text.fake_hub import FakeHub
from tests.api.text.tiny import tiny_decoder
from tests.fuzzing import as_json, as_msgpack, capped, inputs, mutated, with_a_byte_changed
from tests.graphs.decoders import Reference, grouped

pytestmark = pytest.mark.no_device

WEIGHT, X = normal(160, 160), normal(3, 160)
KINDS = {"digests", "graphs", "kernels", "pipelines", "plans", "programs", "weights"}

RUN = """
import sys, numpy, lahar
with lahar.Runner(lahar.load(sys.argv[1]), "vulkan") as runner:
    print(runner.run({"x": numpy.ones((3, 160), "f4")})["y"].sum(dtype=float))
"""


@pytest.fixture
def model(cache, tmp_path):
    d = Draft()
    onnx.save(d.model(y=d.Abs(d.MatMul(d.input("x", "float32", ("n", 160)), WEIGHT))), tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


def check(model):
    with lahar.Runner(lahar.load(model), "vulkan") as runner:
        assert_close(y := runner.run({"x": X})["y"], abs(X @ WEIGHT))
    return y.tobytes()


def check_printed(text):
    assert float(text) == pytest.approx(3 * abs(WEIGHT.sum(0)).sum(), 1e-5)


def entries(cache):
    return {path: path.read_bytes() for path in sorted(cache.rglob("*.entry"))}


@pytest.mark.parametrize("damage", [lambda x: x[: len(x) // 2], lambda x: x[:-1] + bytes([x[-1] ^ 1])])
def test_every_kind_of_entry_is_made_again_if_it_is_cut_short_or_has_a_bit_changed(model, cache, damage):
    expected = check(model)
    damaged = {path: damage(contents) for path, contents in entries(cache).items()}
    assert {path.parent.name for path in damaged} == KINDS
    for path, contents in damaged.items():
        path.write_bytes(contents)
    assert check(model) == expected
    assert {path.parent.name for path, contents in entries(cache).items() if contents != damaged.get(path)} == KINDS


@pytest.fixture
def use_every_kind(model, cache, tmp_path, monkeypatch):
    """A function that uses entries of every kind, and returns answers that depend on them."""
    hub = FakeHub(tmp_path, monkeypatch)
    monkeypatch.setenv("LAHAR_CACHE", str(cache))
    tiny_decoder(hub.served / "m")

    def use():
        with lahar.text.load("owner/m", device="host") as chat:
            reply = "".join(chat.chat([{"role": "user", "content": "Hi"}], temperature=0, max_tokens=3))
        with lahar.Runner(lahar.load(model), "vulkan") as runner:
            tuning.add_winners(runner._thread.engine._devices[0].backend.target, {"a case": "a config"})
            return reply, runner.run({"x": X})["y"].tobytes()

    return use


def test_no_damage_to_any_entries_changes_an_answer(use_every_kind, cache, caplog, monkeypatch):
    monkeypatch.setattr(disk, "_logged", set())
    expected, choose, damaged = use_every_kind(), random.Random(0), Counter()
    for number in inputs(5):
        kinds = sorted(disk.BOUNDS) if number < 2 else choose.sample(sorted(disk.BOUNDS), 4)
        found = entries(cache)
        for kind in kinds:
            data = found[path := choose.choice([path for path in found if path.parent.name == kind])]
            at, other = choose.randrange(len(data)), choose.choice(list(found.values()))
            flipped = data[:at] + bytes([data[at] ^ 1 << choose.randrange(8)]) + data[at + 1 :]
            path.write_bytes(choose.choice([flipped, data[: at + 1], data + b".", other, data[:at] + other[at:]]))
            damaged[kind] += 1
        assert use_every_kind() == expected
    print(damaged)
    assert ["could not be read" in line for line in caplog.messages] == [True]


def test_an_entry_that_is_far_too_large_is_not_read(cache):
    disk.write("plans", "key", b"plan")
    os.truncate(disk.path_of("plans", "key"), 1 << 36)
    with capped(b""):
        assert disk.read("plans", "key") is None


@pytest.fixture
def parsed(use_every_kind, cache, monkeypatch):
    """The answers, and each entry that is parsed for them: its contents and its parser, by its kind and key."""
    answers, found, load = use_every_kind(), {}, disk.load

    def noting(kind, key, parse):
        if data := disk.read(kind, key):
            found[kind, key] = bytes(data), parse
        return load(kind, key, parse)

    with monkeypatch.context() as patch:
        patch.setattr(disk, "load", noting)
        use_every_kind()
        shutil.rmtree(cache / "plans")  # So the kernels are looked for.
        use_every_kind()
    assert {kind for kind, _ in found} == disk.BOUNDS.keys() - {"models", "pipelines", "weights"}
    return answers, found


def wrong_contents(data, choose):
    """Keeps the syntax, if it can. An entry's parts may be tables of their own."""
    if choose.random() < 0.9:
        with suppress(ValueError):
            return as_json(mutated(json.loads(data), choose)).encode()
        with suppress(ValueError):
            parts = msgpack.unpackb(data)
            tables = [n for n, x in enumerate(parts) if isinstance(x, bytes) and x.startswith(b"\x92")]
            if tables and choose.random() < 0.6:
                place = choose.choice(tables)
                parts[place] = wrong_contents(parts[place], choose)
                return as_msgpack(parts)
            return as_msgpack(mutated(parts, choose))
    return with_a_byte_changed(data, choose)


def test_an_entry_with_a_right_checksum_and_wrong_contents_fails_cleanly(parsed, use_every_kind, caplog, monkeypatch):
    """Contents that do parse may say anything, so only the others are run with."""
    (expected, found), choose, outcomes = parsed, random.Random(0), Counter()
    monkeypatch.setattr(disk, "_logged", set())
    for _ in inputs(150):
        (kind, key), (data, parse) = choose.choice(list(found.items()))
        disk.write(kind, key, wrong := wrong_contents(data, choose))
        with capped(wrong):
            disk.load(kind, key, parse)
        outcomes[kind, "parsed" if disk.has(kind, key) else "missed"] += 1
    print(sorted(outcomes.items()))
    for spoil in (lambda data: data[: len(data) // 2], lambda _: b"\x91" * 5000, lambda _: b"7"):
        for (kind, key), (data, _) in found.items():
            disk.write(kind, key, spoil(data))
        assert use_every_kind() == expected
    assert ["could not be read" in line for line in caplog.messages] == [True]


def test_an_entry_that_cannot_be_made_is_logged_once(model, caplog, monkeypatch):
    monkeypatch.setattr(disk, "_logged", set())
    monkeypatch.setattr(plan_writer, "Writer", Mock(side_effect=TypeError("a new kind of part")))
    assert check(model) == check(model)
    assert ["could not be written" in line and "a new kind" in line for line in caplog.messages] == [True]


def test_a_cache_that_is_cleared_under_a_model_leaves_it_all_that_it_needs(model, cache):
    check(model)
    with lahar.Runner(lahar.load(model), "vulkan") as runner:
        runner.run({"x": X})
        shutil.rmtree(cache)
        assert_close(runner.run({"x": (x := normal(50, 160))})["y"], abs(x @ WEIGHT))


def test_a_full_disk_leaves_nothing_half_written(model, cache, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", True)  # Python would keep the cut-off bytecode of a late import.
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2, limits[1]))
    try:
        with lahar.Runner(lahar.load(model), "host") as runner:
            y = runner.run({"x": X})["y"]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert_close(y, abs(X @ WEIGHT))
    assert {"graphs", "programs", "weights"} <= {path.name for path in cache.iterdir()}
    assert [path for path in cache.rglob("*") if path.is_file()] == []


def test_the_last_of_a_disk_is_left_to_others(cache, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: (100 << 30, 0, disk.LEFT_FREE + (3 << 20)))
    for key, size in {"fits": 2 << 20, "does not": 4 << 20}.items():
        disk.keep("weights", key, bytes(size))
    assert (disk.has("weights", "fits"), disk.has("weights", "does not")) == (True, False)


READ_ONLY = """
import errno, os, sys

def refuse(event, arguments):
    writes = event in ("os.mkdir", "os.utime", "os.remove", "os.rename") or event == "open" and arguments[2] & 3
    if writes and str(arguments[0]).startswith(os.environ["LAHAR_CACHE"]):
        raise OSError(errno.EROFS, "Read-only file system")

sys.addaudithook(refuse)
"""


def test_a_read_only_cache_is_used_as_far_as_it_goes(model, cache):
    script = READ_ONLY + RUN + 'assert ("onnx" in sys.modules) == (sys.argv[2] == "empty")'
    check_printed(printed_by(script, model, "empty"))
    assert not cache.exists()
    check(model)
    next(cache.glob("plans/*")).write_bytes(b"damaged")
    before = entries(cache)
    check_printed(printed_by(script, model, "filled"))
    assert entries(cache) == before


def test_processes_fill_one_cache_at_once(model, cache):
    processes = [subprocess.Popen([sys.executable, "-c", RUN, model], stdout=subprocess.PIPE) for _ in range(3)]
    for process in processes:
        check_printed(process.communicate()[0])
    assert not list(cache.rglob("*.partial"))
    check_printed(printed_by(RUN + 'assert "lahar.shaders.launch" not in sys.modules', model))


KILLED = """
import os, signal, sys

def die(event, arguments):
    if event == "os.rename" and f"{os.sep}{sys.argv[2]}{os.sep}" in str(arguments[0]):
        os.truncate(arguments[0], os.path.getsize(arguments[0]) // 2)
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(die)
"""


@pytest.mark.parametrize(
    "kind", ["weights", *(pytest.param(x, marks=pytest.mark.slow) for x in sorted(KINDS - {"weights"}))]
)
def test_a_process_that_is_killed_while_it_writes_leaves_nothing_that_is_taken_for_whole(model, cache, kind):
    assert python(KILLED + RUN, model, kind).returncode == -signal.SIGKILL
    assert [path.suffix for path in disk.entries(kind)] == [".partial"]
    assert check(model) == check(model)


def test_a_process_whose_source_was_upgraded_under_it_writes_nothing(cache, tmp_path, monkeypatch):
    (source := tmp_path / "source").mkdir()
    (source / "late.py").write_text("old")
    monkeypatch.setattr(versioned, "FOLDERS", [source])
    monkeypatch.setattr(versioned, "VERSION", versioned._version())
    try:
        for contents in ("old", "new"):
            (source / "late.py").write_text(contents)
            monkeypatch.setitem(sys.modules, f"imported when {contents}", sys)
            versioned.keep("programs", contents, b"")
    finally:
        versioned._is_unchanged.cache_clear()
    assert (versioned.has("programs", "old"), versioned.has("programs", "new")) == (True, False)


@pytest.mark.parametrize("packaging", ["a zip archive", "bytecode alone"])
def test_a_lahar_that_cannot_read_its_source_runs_and_keeps_nothing_that_depends_on_it(packaging, model, cache):
    package = Path(lahar.__file__).parent
    shutil.copytree(package, (place := model.parent / "packed") / "lahar", ignore=shutil.ignore_patterns("__pycache__"))
    if packaging == "a zip archive":
        place = shutil.make_archive(place, "zip", place)
    else:
        compileall.compile_dir(place, quiet=1, legacy=True)
        for source in list(place.rglob("*.py")):
            source.unlink()
    check_printed(printed_by(f"import sys; sys.path.insert(0, {str(place)!r})" + RUN, model))
    assert {path.parent.name for path in entries(cache)} <= {"digests", "pipelines"}


SECOND = """
import sys
sys.addaudithook(lambda event, _: event == "pickle.find_class" and sys.exit("unpickled"))
import numpy, lahar
feeds = numpy.load(sys.argv[2])
with lahar.Runner(lahar.load(sys.argv[1]), "vulkan") as runner:
    state = runner.state() if "input_ids" in feeds else None
    print(*(x.tobytes().hex() for x in runner.run(dict(feeds), state=state).values()))
heavy = "onnx networkx lahar.graphs.operators lahar.graphs.passes lahar.graphs.tracing.tracer lahar.shaders.spirv"
print("imported:", *(name for name in heavy.split() if name in sys.modules))
"""


def in_stages():
    d = Draft()
    x = d.MatMul(d.input("x", "float32", ("n", 160)), WEIGHT)
    return d.model(y=d.Neg(d.NonZero(d.Relu(x)))), {"x": X}


def with_a_state():
    return as_onnx(graph := grouped()), Reference(graph).feeds(5, 0)


@pytest.mark.parametrize("case", [in_stages, with_a_state])
def test_a_second_process_imports_no_compiler_and_unpickles_nothing(case, cache, tmp_path):
    model, feeds = case()
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=case is with_a_state)
    np.savez(tmp_path / "in.npz", **feeds)
    first, second = (printed_by(SECOND, tmp_path / "m.onnx", tmp_path / "in.npz").splitlines() for _ in range(2))
    assert "onnx" in first[1] and "tracer" in first[1]
    assert second == [first[0], "imported:"]


ON_THE_HOST = """
import sys, threading, numpy, lahar, trio

def note(event, details):
    if event == "import" and details[0] == "lahar.graphs.tracing.tracer":
        print("the loop waits" if threading.current_thread() is threading.main_thread() else "a thread imports")

async def main():
    async with lahar.open_engine("host") as engine:
        model = await engine.load(graph)
        print((await model.run({"x": numpy.eye(2, dtype="f4") * 3}))["y"])

graph = lahar.load(sys.argv[1])
sys.addaudithook(note)
trio.run(main)
"""


def test_a_second_process_imports_the_operator_of_a_host_layer_without_holding_up_the_loop(cache, tmp_path):
    d = Draft()
    onnx.save(d.model(y=d.Det(d.input("x", "float32", (2, 2)))), path := tmp_path / "m.onnx")
    with lahar.Runner(lahar.load(path), "host") as runner:
        runner.run({"x": np.eye(2, dtype="f4")})
    assert printed_by(ON_THE_HOST, path).splitlines() == ["a thread imports", "9.0"]
