"""An ONNX file that has been read before is not parsed again, and gives the same graph."""

import gc
import os
import sys
import weakref
from copy import deepcopy

import numpy as np
import onnx
import pytest

import lahar
from benchmarks.drafting import Draft
from lahar.graphs.formats import onnx_reader
from lahar.graphs.formats.loading import read_model
from lahar.graphs.ir.layers import constant_named
from lahar.graphs.ir.storage import stamps
from tests.answers import as_onnx, normal
from tests.graphs.decoders import grouped
from tests.scheduler.runtime.test_loops import OTHERS

pytestmark = pytest.mark.no_device


@pytest.fixture
def parsed(cache, monkeypatch):
    seen, read = [], onnx_reader.read_onnx
    monkeypatch.setattr(onnx_reader, "read_onnx", lambda *given: seen.append(1) or read(*given))
    return seen


def large():
    d = Draft()
    x = d.MatMul(d.input("x", "float32", ("n", 200)), normal(200, 200))
    model = d.model(y=d.Add(x, np.zeros((0, 200), "f4")))
    model.producer_name, model.model_version = "somebody", 7
    model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    model.graph.input.append(onnx.helper.make_tensor_value_info("w0", onnx.TensorProto.FLOAT, (200, 200)))
    onnx.helper.set_model_props(model, {"licence": "none"})
    return model


def decoder():
    return as_onnx(grouped())


def loop():
    return deepcopy(OTHERS["stops early"])  # Saving it with external data changes it.


def contents(path):
    model = read_model(path)
    lahar.save(model.graph, path.with_name("saved"))
    return path.with_name("saved").read_bytes(), {**vars(model), "graph": None}


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("make", [large, decoder, loop])
def test_the_second_load_parses_nothing_and_gives_all_that_the_first_did(make, external, parsed, tmp_path):
    onnx.save(make(), path := tmp_path / "m.onnx", save_as_external_data=external, size_threshold=0)
    assert contents(path) == contents(path)
    assert len(parsed) == 1


@pytest.mark.parametrize("external", [False, True])
def test_a_file_whose_times_cannot_be_trusted_is_known_by_its_hash(external, parsed, tmp_path, monkeypatch):
    monkeypatch.setattr(stamps, "stamp_of", lambda status: None)
    onnx.save(large(), path := tmp_path / "m.onnx", save_as_external_data=external)
    assert contents(path) == contents(path)
    assert len(parsed) == 1


def test_a_graph_that_an_entry_cannot_describe_is_parsed_each_time(parsed, tmp_path):
    (model := large()).graph.initializer.append(onnx.numpy_helper.from_array(np.array(["a", "b"], object), "labels"))
    onnx.save(model, path := tmp_path / "m.onnx")
    assert [lahar.load(path).constants["labels"].tolist() for _ in range(2)] == [["a", "b"]] * 2
    assert len(parsed) == 2


def test_writing_an_entry_leaves_no_cycle_that_would_keep_the_weights(cache, tmp_path):
    onnx.save(large(), path := tmp_path / "m.onnx")
    gc.disable()
    try:
        weight = weakref.ref(constant_named(lahar.load(path), "w0"))
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has leases")
@pytest.mark.parametrize("has_writer", [False, True])
@pytest.mark.parametrize("file_system", ["ext4", "tmpfs", "nfs4", "cifs"])
def test_times_are_trusted_unless_a_map_could_hide_a_write(file_system, has_writer, tmp_path, monkeypatch):
    """A writer makes Linux refuse the lease with the very error that a network always gives."""
    (path := tmp_path / "weights").write_bytes(b"weights")
    device = f"{os.major(path.stat().st_dev)}:{os.minor(path.stat().st_dev)}"
    mounts = f"21 1 999:9 / /a rw - nfs4 b:/a rw\n22 1 {device} / /my\\040models rw shared:1 - {file_system} b:/c rw\n"
    (tmp_path / "mountinfo").write_text(mounts)
    monkeypatch.setattr(stamps, "MOUNTS", tmp_path / "mountinfo")
    with path.open("r+b" if has_writer else "rb"), path.open("rb") as file:
        trusted = {"ext4": not has_writer, "tmpfs": False}.get(file_system, True)
        assert stamps.times_show_writes(file.fileno()) == trusted
