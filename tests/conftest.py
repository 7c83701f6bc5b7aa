"""What every test gets: each plan is verified, each kernel is checked by spirv-val, and validation must be silent."""

import os
import subprocess
from contextlib import ExitStack
from dataclasses import replace
from functools import cache

os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Its threads would spin on the cores that the other tests need.

import hypothesis
import pytest

import lahar
from lahar.scheduler import compiler
from lahar.scheduler.planner import Planner
from lahar.scheduler.verify import verify
from lahar.shaders.spirv import Module
from lahar.workers import discovery, vk
from tests.answers import VulkanCalls
from tests.graphs.samples import KINDS, scaling

LONGEST = ("test_conformance", "test_models", "test_ort", "test_ray")

hypothesis.settings.register_profile(
    "lahar", derandomize=True, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("lahar")


def pytest_addoption(parser):
    parser.addoption("--validation", action="store_true", help="the validation layer is on, as in ./dev validate")
    parser.addoption("--kinds", default=",".join(KINDS), help="the kinds of device to test")


def pytest_collection_modifyitems(config, items):
    """Tests marked `validation` need that layer. Those marked `no_device` would gain nothing from it."""
    mark = "no_device" if config.getoption("validation") else "validation"
    left_out = set(KINDS) - set(config.getoption("kinds").split(","))

    def is_wanted(item):
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        return not item.get_closest_marker(mark) and left_out.isdisjoint(map(parameters.get, ("load", "device")))

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    # The longest go first, so that no process is left to finish them alone.
    items[:] = sorted(filter(is_wanted, items), key=lambda item: item.path.stem not in LONGEST)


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
    plan, assemble = Planner.plan, Module.assemble

    def verified(*arguments):
        verify(result := plan(*arguments))
        return result

    def validated(*arguments):
        check_spirv(code := assemble(*arguments))
        return code

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Planner, "plan", verified)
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


@pytest.fixture(params=[pytest.param(x, marks=[pytest.mark.validation] * (x == "minimal")) for x in KINDS])
def load(request, shared_runners):
    """Loads a graph or an ONNX model, on each kind of device in turn. A test may name the kinds with `only_on`.

    The smallest device is tried under validation, which is what catches a feature that it does not have.
    """
    with ExitStack() as stack:

        def load(graph, **options):
            graph = graph if isinstance(graph, lahar.Graph) else lahar.load(graph)
            return stack.enter_context(shared_runners(request.param).load(graph, **options))

        load.kind, load.target = request.param, shared_runners(request.param)._thread.engine._crew.target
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
    stand_in = discovery._stand_in
    return lambda **limits: monkeypatch.setattr(discovery, "_stand_in", lambda t: replace(stand_in(t), **limits))


@pytest.fixture
def traces(monkeypatch):
    """The input shapes of each trace made."""
    made, trace = [], compiler.trace
    monkeypatch.setattr(
        compiler, "trace", lambda stage, shapes, *rest: made.append(shapes) or trace(stage, shapes, *rest)
    )
    return made


@pytest.fixture
def vulkan(monkeypatch):
    monkeypatch.setattr(vk, "call", calls := VulkanCalls(vk.call))
    return calls
