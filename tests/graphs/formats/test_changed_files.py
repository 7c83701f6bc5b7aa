"""Weights are read from their file long after loading. Whatever has become of it, they are never other weights."""

import copy
import os
import pickle
import shutil
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lahar
from lahar.graphs.ir.storage import mapped_file, stamps
from lahar.graphs.ir.storage.mapped_file import copy_into, file_contents, file_of, in_memory, pieces
from tests.answers import as_onnx, assert_close, iota, normal, printed_by
from tests.graphs.samples import graph_of

pytestmark = pytest.mark.no_device

W, X = normal(200, 100), normal(2, 200)


def write(folder, kind, weights):
    """Returns the model's path, and that of the file with its weights."""
    folder.mkdir(exist_ok=True)
    graph = graph_of(lambda b, x: x @ weights, x=("batch", 200))
    if kind == "lahar":
        lahar.save(graph, folder / "model")
        return folder / "model", folder / "model"
    onnx.save(as_onnx(graph), folder / "model", save_as_external_data=True, location="weights")
    return folder / "model", folder / "weights"


@pytest.fixture(params=["onnx", "lahar"])
def loaded(request, tmp_path):
    """A graph, the file with its weights, and a file like that with other weights."""
    _, other = write(tmp_path / "other", request.param, -W)
    model, file = write(tmp_path / "own", request.param, W)
    graph = lahar.load(model)
    assert all(map(file_of, graph.constants.data.values()))
    return graph, file, other


def answer(graph, device="host"):
    with lahar.Runner(graph, device) as runner:
        return runner.run({"x": X})["y"]


def copy_with_the_old_date(other, file):
    status = file.stat()
    shutil.copyfile(other, file)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


def change_one_byte_and_keep_the_date(other, file):
    other.write_bytes(file.read_bytes()[:-1] + b"\x7f")
    copy_with_the_old_date(other, file)


CHANGES = {
    "copy": shutil.copyfile,
    "truncate": lambda other, file: file.write_bytes(b""),
    "same date": copy_with_the_old_date,
    "one byte": change_one_byte_and_keep_the_date,
    "same date, then deleted": lambda other, file: copy_with_the_old_date(other, file) or file.unlink(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_file_that_was_written_over_is_named(loaded, change, tmp_path):
    graph, file, other = loaded
    CHANGES[change](other, file)
    uses = [answer, lambda x: answer(x, "vulkan"), pickle.dumps, lambda x: lahar.save(x, tmp_path / "copy")]
    for use in (*uses, lambda x: dict(x.constants), lambda x: copy.deepcopy(x.dag)):
        with pytest.raises(lahar.FormatError, match=f"{file.name}' has changed"):
            use(graph)
    assert not (tmp_path / "copy").exists()


@pytest.fixture
def in_memory_folder():
    if not Path("/dev/shm").is_dir():
        pytest.skip("there is no tmpfs")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


def test_a_write_that_leaves_the_times_as_they_were_is_noticed(in_memory_folder, cache):
    """tmpfs does not see a write to a mapped page that has been read. This one lies between the file's samples."""
    model, file = write(in_memory_folder, "onnx", W)
    assert_close(answer(lahar.load(model), "vulkan"), X @ W)
    graph, version, edited = lahar.load(model), stamps.version_of(file), np.memmap(file, np.float32, "r+", 0, W.shape)
    edited[1, 0] += 100
    expected = X @ edited
    edited.flush()
    del edited
    assert_close(answer(lahar.load(model), "vulkan"), expected)
    assert stamps.version_of(file) != version
    with pytest.raises(lahar.FormatError, match="weights' has changed"):
        answer(graph)


def test_a_file_may_be_protected_linked_moved_replaced_and_deleted(loaded):
    graph, file, other = loaded
    moved, link = file.with_name("moved"), file.with_name("link")
    for change in (lambda: file.chmod(0o400), lambda: os.link(file, link), lambda: file.rename(moved), link.unlink):
        change()
        assert_close(answer(graph), X @ W)
    other.replace(moved)
    assert_close(answer(pickle.loads(pickle.dumps(graph))), X @ W)


def test_arrays_that_were_taken_from_the_graph_outlast_their_file(loaded):
    graph, file, other = loaded
    ((name, weights),), edited = graph.constants.items(), lahar.Graph.from_networkx(graph.dag.copy())
    taken = [weights, graph.dag.nodes[name]["attributes"]["value"]]
    whole = lahar.Graph.from_networkx(pickle.loads(pickle.dumps(graph.dag)))
    shutil.copyfile(other, file)
    assert all(np.array_equal(x, W) for x in taken)
    assert_close(answer(whole), X @ W)
    assert file_of(edited.constants.data[name]), "editing a graph reads no weights"


def test_weights_that_are_on_the_device_outlast_their_file(loaded):
    graph, file, other = loaded
    with lahar.Runner(graph, "vulkan") as runner:
        runner.run({"x": X})
        shutil.copyfile(other, file)
        assert_close(runner.run({"x": X})["y"], X @ W)


def test_a_file_that_is_cut_short_while_it_is_read_does_not_end_the_process(cache, tmp_path):
    script = """
        import os, sys, lahar, numpy
        from lahar.graphs.ir.storage.mapped_file import MappedFile
        graph, check = lahar.load(sys.argv[1]), MappedFile.check
        MappedFile.check = lambda file: check(file) or os.truncate(sys.argv[2], 0)
        try:
            lahar.Runner(graph, "host").run({"x": numpy.ones((1, 200))})
        except lahar.FormatError as error:
            print(error)
    """
    assert "has changed" in printed_by(script, *write(tmp_path, "onnx", W))


@pytest.fixture(scope="module", params=["by times", "by hashes"])
def mapped(request, tmp_path_factory):
    iota(20, 30, 40).tofile(path := tmp_path_factory.mktemp("mapped") / "weights")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stamps, "times_show_writes", lambda descriptor: request.param == "by times")
        return np.frombuffer(file_contents(path), np.float32).reshape(20, 30, 40)


@settings(max_examples=60)
@given(st.tuples(*map(st.slices, (20, 30, 40))), st.permutations(range(3)))
def test_any_view_of_a_mapped_array_is_read_rightly(mapped, slices, order):
    view, expected = (x[slices].transpose(order) for x in (mapped, iota(20, 30, 40)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mapped_file, "PIECE_BYTES", 1000)
        copy_into(filled := np.empty_like(expected), view)
        assert b"".join(pieces(view)) == expected.tobytes()
    assert np.array_equal(filled, expected)
    assert np.array_equal(in_memory(view), expected)
    assert not (view.size and file_of(in_memory(view)))
