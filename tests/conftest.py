"""What every test gets: each plan is verified, each kernel is checked by spirv-val, and validation must be silent."""

import gc
import os
import re
import shutil
import signal
import subprocess
import sys
import warnings
import zlib
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import replace
from functools import cache

os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Its threads would spin on the cores that the other tests need.

import hypothesis
import pytest

import lahar
from lahar._cli.commands import main
from lahar.scheduler.planning.buckets import Buckets
from lahar.scheduler.planning.planner import Planner
from lahar.scheduler.planning.verify import verify
from lahar.scheduler.programs import building
from lahar.shaders.spirv.assembler import Module
from lahar.workers.vulkan import discovery, vk
from tests.answers import VulkanCalls
from tests.graphs.samples import KINDS, scaling

LONGEST = ("test_conformance", "test_examples", "test_models")

hypothesis.settings.register_profile(
    "lahar", derandomize=True, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("lahar")


def pytest_addoption(parser):
    parser.addoption("--validation", action="store_true", help="the validation layer is on, as in ./dev validate")
    parser.addoption("--sweep", action="store_true", help="the slow tests too, and each test on every kind of device")
    parser.addoption("--kinds", default="vulkan,discrete,host", help="the kinds of device to test")


def pytest_collection_modifyitems(config, items):
    """Tests marked `validation` need that layer. Those marked `no_device` would gain nothing from it."""
    validation, sweep = config.getoption("validation"), config.getoption("sweep")
    marks = ["no_device" if validation else "validation", *["slow"] * (not sweep)]
    kinds = {None, *config.getoption("kinds").split(",")}
    wanted = [item for item in items if kind_of(item) in kinds and not any(map(item.get_closest_marker, marks))]
    wanted = wanted if sweep else on_one_target_each(wanted, validation)
    if validation and "discrete" in kinds and not sweep:
        wanted = list(filter(is_sampled_for_validation, wanted))
    config.hook.pytest_deselected(items=list(set(items) - set(wanted)))
    # The longest go first, so that no process is left to finish them alone.
    items[:] = sorted(wanted, key=lambda item: item.path.stem not in LONGEST)


def pytest_collection_finish():
    """Building a kernel makes many objects, and each full collection would walk all that the tests have imported."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)


def parameters_of(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def kind_of(item):
    return parameters_of(item).get("load") or parameters_of(item).get("device")


def is_sampled_for_validation(item):
    """Outside the sweep, half of the tests run a second time under validation, with all that can run only there."""
    always = item.get_closest_marker("validation") or item.get_closest_marker("every_target")
    return bool(always) or zlib.adler32(item.nodeid.encode()) % 2 == 0


def on_one_target_each(items, validation):
    """Compiling kernels is most of the tests' time, so a test compiles them for one target in each run.

    Without validation that is the first that it allows, which is the driver's own. Under validation it is a stand-in
    for a GPU or, for one test in four, the driver's own again. A test marked `every_target` keeps them all.
    So does a test of `device` that never runs under validation.
    """
    cases, kept = defaultdict(list), set()
    for item in items:
        never_validated = "device" in parameters_of(item) and item.get_closest_marker("no_device")
        if kind_of(item) in (None, "host") or never_validated or item.get_closest_marker("every_target"):
            kept.add(item)
        else:
            cases[re.sub(rf"(?<=[\[-]){kind_of(item)}(?=[\]-])", "", item.nodeid, count=1)].append(item)
    for name, rivals in cases.items():
        favourite = ("vulkan", "discrete", "minimal", "discrete")[zlib.crc32(name.encode()) % 4] if validation else None
        kept.add(next((item for item in rivals if kind_of(item) == favourite), rivals[-validation]))
    return [item for item in items if item in kept]


@cache
def check_spirv(code):
    result = subprocess.run(["spirv-val", "--target-env", "vulkan1.2", "-"], input=code, capture_output=True)
    assert b"capability operand: 6022" not in result.stderr, "this spirv-val is older than cooperative matrices"
    assert result.returncode == 0, result.stderr.decode()


@pytest.fixture(scope="session", autouse=True)
def _a_cache_of_our_own(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LAHAR_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _check_every_plan_and_kernel():
    plan = Planner.plan

    def verified(*arguments):
        verify(result := plan(*arguments))
        return result

    def validated(*arguments):
        check_spirv(code := validated.unchecked(*arguments))
        return code

    validated.unchecked = Module.assemble
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Planner, "plan", verified)
        if shutil.which("spirv-val"):  # Without it, tests/shaders/test_spirv_val.py is skipped, and says so.
            patch.setattr(Module, "assemble", validated)
        yield


@pytest.fixture(autouse=True)
def _validation_is_silent(request):
    if not request.config.getoption("validation"):
        yield
        return
    capture = request.getfixturevalue("capfd")
    yield
    printed = "".join(capture.readouterr())
    assert "Validation Error" not in printed, printed[:4000]


@pytest.fixture(scope="session")
def shared_runners():
    """One engine for each kind of device, since opening one takes longer than most tests."""
    with ExitStack() as stack:

        @cache
        def runner(kind):
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("LAHAR_TARGET", "" if kind in ("host", "vulkan") else kind)
                return stack.enter_context(lahar.Runner(scaling(), "host" if kind == "host" else "vulkan"))

        yield runner


@pytest.fixture(params=KINDS)
def load(request, shared_runners, monkeypatch):
    """Loads a graph or an ONNX model, on each kind of device in turn. A test may name the kinds with `only_on`.

    The smallest device is tried under validation, which is what catches a feature that it does not have. There,
    too, every free size counts as having varied, so that even a first run goes through a bucket's plan.
    """
    if request.config.getoption("validation"):
        monkeypatch.setattr(Buckets, "_first", (-1,) * 10_000)
    with ExitStack() as stack:

        def load(graph, **options):
            graph = graph if isinstance(graph, lahar.Graph) else lahar.load(graph)
            return stack.enter_context(shared_runners(request.param).load(graph, **options))

        load.kind, load.target = request.param, shared_runners(request.param)._thread.engine._devices[0].backend.target
        yield load


@pytest.fixture(params=["vulkan", "discrete", "host"])
def device(request, monkeypatch):
    """The `device` argument for an engine of the test's own, of each kind in turn."""
    monkeypatch.setenv("LAHAR_TARGET", "discrete" if request.param == "discrete" else "")
    return "host" if request.param == "host" else "vulkan"


@pytest.fixture(name="cache")
def empty_cache(monkeypatch, tmp_path):
    """For a test that looks into the cache, or that changes how kernels are built."""
    monkeypatch.setenv("LAHAR_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def limit(monkeypatch):
    """Forces the limits of the devices that the test opens afterwards."""
    override = discovery._override_target
    return lambda **limits: monkeypatch.setattr(discovery, "_override_target", lambda t: replace(override(t), **limits))


@pytest.fixture
def traces(monkeypatch):
    """The input shapes of each trace made."""
    made, trace = [], building.trace
    monkeypatch.setattr(
        building, "trace", lambda stage, shapes, *rest: made.append(shapes) or trace(stage, shapes, *rest)
    )
    return made


@pytest.fixture
def vulkan(monkeypatch):
    monkeypatch.setattr(vk, "call", calls := VulkanCalls(vk.call))
    return calls


@pytest.fixture
def command_line(monkeypatch, capsys):
    """Runs `lahar` in this process, since starting another takes a second. It gives what `subprocess.run` would."""
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["lahar", *map(str, words)])
        with pytest.raises(SystemExit) as ending:
            main()
        (printed, complaint), code = capsys.readouterr(), ending.value.code
        status, message = (1, code) if isinstance(code, str) else (code, "")
        return subprocess.CompletedProcess(words, status, printed, complaint + message)

    interrupt = signal.getsignal(signal.SIGINT)
    yield run
    signal.signal(signal.SIGINT, interrupt)
