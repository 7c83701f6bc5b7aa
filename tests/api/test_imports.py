"""A program imports only what it uses. These look at which modules are imported, and never at how long that takes."""

import pickle
import sys

import numpy as np
import onnx
import pytest

import lahar
from benchmarks.drafting import Draft
from lahar.graphs.cache.fingerprints import FEWEST_LAYERS
from lahar.ort._element_types import BY_NUMBER, NAMES
from tests.answers import printed_by

pytestmark = pytest.mark.no_device

COMPILER = ("onnx", "networkx", "lahar.graphs.operators", "lahar.graphs.tracing.tracer", "lahar.graphs.passes.program")
COMPILER += ("lahar.shaders.selection",)
ENGINE = ("trio", "psutil", "lahar.scheduler.engine", *COMPILER)

COMMAND = """
from lahar._cli.commands import app
assert not app({!r}.split(), standalone_mode=False)
"""


def imported_by(script):
    return set(printed_by(f"{script}\nimport sys; print(); print(*sys.modules)").splitlines()[-1].split())


def test_importing_lahar_imports_only_its_errors_and_the_standard_library():
    added = imported_by("import lahar") - imported_by("")
    outside = {name for name in added if name.partition(".")[0] not in sys.stdlib_module_names}
    assert outside == {"lahar", "lahar.graphs", "lahar.graphs.collector", "lahar.graphs.errors"}


def test_importing_every_export_starts_no_thread_and_opens_no_driver():
    script = """
        import sys, threading, lahar
        listed = set(dir(lahar))
        from lahar import *
        assert set(lahar.__all__) <= listed & globals().keys()
        print(threading.active_count(), *{"_cffi_backend", "onnx", "typer", "ray", "starlette"} & sys.modules.keys())
    """
    assert printed_by(script) == "1"


def test_the_exports_pickle_and_a_misspelt_one_is_an_attribute_error():
    for name in lahar.__all__:
        assert pickle.loads(pickle.dumps(getattr(lahar, name))) is getattr(lahar, name)
    with pytest.raises(AttributeError, match="module 'lahar' has no attribute 'Runer'"):
        _ = lahar.Runer


@pytest.mark.parametrize(
    ("script", "spared"),
    [
        (COMMAND.format("--help"), ("numpy", "_cffi_backend", *ENGINE)),
        (COMMAND.format("devices"), ENGINE),
        (COMMAND.format("cache"), ("_cffi_backend", *ENGINE)),
        ("import lahar; assert lahar.devices()", ("typer", *ENGINE)),
    ],
    ids=["--help", "devices", "cache", "lahar.devices"],
)
def test_what_runs_no_model_imports_no_engine(script, spared):
    assert imported_by(script) & {*spared} == set()


def test_no_door_imports_the_compiler_when_the_cache_has_the_model(cache, tmp_path):
    d = Draft()
    x = d.input("x", "float32", ("n", 3))
    for _ in range(2 * FEWEST_LAYERS):
        x = d.Neg(x)
    onnx.save(d.model(y=(x, "float32", ("n", 3))), model := tmp_path / "m.onnx")
    np.savez(feeds := tmp_path / "in.npz", x=np.float32([[1, 2, 3]]))
    run = COMMAND.format(f"run {model} -i {feeds} --device vulkan")
    session = f"""
import numpy, lahar.ort
session = lahar.ort.InferenceSession({str(model)!r})
assert (session.get_inputs()[0].type, session.get_outputs()[0].shape) == ("tensor(float)", ["n", 3])
assert session.run(None, dict(numpy.load({str(feeds)!r})))[0].tolist() == [[1, 2, 3]]
"""
    serve = f"""
from lahar._server import listening

async def listen(*_, **__): ...

listening.listen = listen
{COMMAND.format(f"serve m={model}")}"""
    assert imported_by(run) >= set(COMPILER) - {"networkx"}
    for door in run, session, serve:
        assert imported_by(door) & set(COMPILER) == set(), door


def test_the_element_types_that_spare_importing_onnx_are_onnxs_own():
    theirs = {number: name.lower() for name, number in onnx.TensorProto.DataType.items()}
    assert theirs.items() <= dict(enumerate(NAMES)).items()
    for number in theirs.keys() - {0}:
        assert BY_NUMBER[number] == np.dtype(onnx.helper.tensor_dtype_to_np_dtype(number))


@pytest.mark.parametrize("frozen", [False, True])
def test_importing_an_export_sets_off_no_collection_and_thaws_nothing(frozen):
    script = f"""
        import gc, lahar
        gc.collect()
        gc.freeze() if {frozen} else gc.unfreeze()
        usual, collections = gc.get_threshold(), []
        gc.callbacks.append(lambda *_: collections.append(1))
        lahar.Graph
        print(gc.get_threshold() == usual, gc.get_freeze_count() > 0, {frozen} or not collections)
    """
    assert printed_by(script) == f"True {frozen} True"


def test_the_first_runner_takes_the_device_that_was_opened_ahead_and_leaves_none_open_if_it_fails():
    script = """
        import sys, threading, lahar
        from lahar.workers.vulkan import vk

        calls, call = [], vk.call
        vk.call = lambda name, *given: calls.append(name) or call(name, *given)
        graph, Runner = (b := lahar.GraphBuilder()).build({"y": -b.input("x", "float32", (1,))}), lahar.Runner
        assert "trio" not in sys.modules
        try:
            with Runner(graph, "vulkan", memory_limit=int(sys.argv[1])) as runner:
                print(runner.run({"x": [2]})["y"])
        except lahar.InputError:
            for thread in threading.enumerate()[1:]:
                thread.daemon or thread.join()
        print(*(name for name in calls if name in ("CreateDevice", "DestroyDevice")))
    """
    assert printed_by(script, 1 << 30) == "[-2.]\nCreateDevice DestroyDevice"
    assert printed_by(script, 0) == "CreateDevice DestroyDevice"
