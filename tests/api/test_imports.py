"""A program imports only what it uses. These look at which modules are imported, and never at how long that takes."""

import pickle
import sys

import numpy as np
import onnx
import pytest

import lahar
from lahar.ort._element_types import BY_NUMBER, NAMES
from tests.answers import printed_by

pytestmark = pytest.mark.no_device

COMPILER = ("lahar.graphs.operators", "lahar.graphs.tracing", "lahar.graphs.passes", "lahar.shaders.kernels")
ENGINE = ("trio", "psutil", "lahar.scheduler.engine", "onnx", "networkx", *COMPILER)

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


@pytest.mark.parametrize(
    "script",
    [
        "import lahar.ort",
        "import lahar._cli.commands, lahar._cli.destinations",
        "import lahar._server.listening, lahar._server.routes, lahar.scheduler.state.pairs",
    ],
    ids=["ort", "run", "serve"],
)
def test_a_door_imports_no_more_of_the_compiler_than_a_runner_does(script):
    added = imported_by(script) - imported_by("from lahar import Runner, load")
    assert {name for name in added if name.startswith(("onnx", "networkx", *COMPILER))} == set()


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
