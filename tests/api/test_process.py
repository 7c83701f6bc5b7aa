"""Lahar is a guest in its process and on its disk: it leaves the globals alone, and keeps its files to itself."""

import gc
import os

import pytest

import lahar
from lahar.graphs.cache import disk, fingerprints
from lahar.graphs.collector import collecting_seldom
from tests.answers import assert_close, normal, printed_by
from tests.graphs.samples import chain

pytestmark = pytest.mark.no_device

GLOBALS = """
import gc, logging, os, random, signal, subprocess, sys, warnings, numpy as np, onnx, networkx, trio

def globals_now():
    return {
        "environment": (dict(os.environ), subprocess.check_output("env")),
        "random": (random.getstate(), repr(np.random.get_state())),
        "collector": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()),
        "interpreter": (sys.getrecursionlimit(), sys.getswitchinterval(), sys.path[:], os.getcwd(), os.umask(0o22)),
        "handlers": (signal.getsignal(signal.SIGINT), warnings.filters[:], logging.root.handlers[:], np.geterr()),
    }

os.umask(0o22)
before = globals_now()
import lahar
from lahar.graphs.cache import fingerprints
from lahar.scheduler.programs import program_cache
fingerprints.FEWEST_LAYERS, program_cache.ENTRIES = 0, 1

b = lahar.GraphBuilder()
graph = b.build({"y": b.Reshape(b.input("x", "float32", (6,)), b.input("to", "int64", (2,)))})
with lahar.Runner(graph, "vulkan") as runner:
    for to in ([2, 3], [3, 2], [6, 1], [5, 5]):
        runner.submit({"x": np.ones(6), "to": to}).exception()
    during = globals_now()
try:
    lahar.Runner(graph, "no such device")
except lahar.DeviceError:
    print([name for name in before if not before[name] == globals_now()[name] == during[name]])
"""


def test_the_globals_of_the_process_are_left_alone(cache):
    assert printed_by(GLOBALS) == "[]"


@pytest.mark.parametrize("change", [gc.disable, lambda: gc.set_threshold(123, 4, 5), lambda: None])
def test_what_the_application_does_to_the_collector_during_a_compile_stays(change):
    def settings_after(work):
        try:
            work()
            return gc.isenabled(), gc.get_threshold()
        finally:
            gc.enable()
            gc.set_threshold(*usual)

    usual = gc.get_threshold()
    assert settings_after(collecting_seldom()(change)) == settings_after(change)


@pytest.fixture
def run(monkeypatch):
    """Runs a model that leaves an entry of each kind."""
    monkeypatch.setattr(fingerprints, "FEWEST_LAYERS", 0)
    graph, matrix = chain(2, 160)

    def run(**options):
        with lahar.Runner(graph, "vulkan", **options) as runner:
            assert_close(runner.run({"x": normal(3, 160)})["y"], normal(3, 160) @ matrix, 1e-4)

    return run


def test_the_cache_is_private_even_if_an_earlier_release_made_it(run, tmp_path, monkeypatch):
    monkeypatch.delenv("LAHAR_CACHE")
    monkeypatch.setattr(disk.platformdirs, "user_cache_path", lambda *_, **__: tmp_path / "lahar")
    (tmp_path / "lahar/weights").mkdir(0o755, parents=True)
    run()
    assert {path.parent.name for path in tmp_path.rglob("*.entry")} >= {"weights", "programs", "kernels"}
    assert [path for path in tmp_path.rglob("*") if path.stat().st_mode & 0o077] == []


def test_a_cache_of_another_users_is_neither_read_nor_written(cache, monkeypatch):
    disk.write("kernels", "key", b"theirs")
    monkeypatch.setattr(os, "geteuid", lambda: cache.stat().st_uid + 1)
    assert disk.read("kernels", "key") is None
    with pytest.raises(lahar.FormatError, match="belongs to another user"):
        disk.write("kernels", "key", b"ours")


def test_with_the_cache_turned_off_no_file_is_left(run, tmp_path, monkeypatch):
    monkeypatch.setenv("LAHAR_CACHE", "off")
    monkeypatch.setattr(disk.platformdirs, "user_cache_path", lambda *_, **__: tmp_path / "lahar")
    monkeypatch.chdir(tmp_path)
    run()
    assert list(tmp_path.iterdir()) == []
