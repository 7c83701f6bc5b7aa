import os
import random
import signal
import struct
import zlib
from collections import Counter
from contextlib import suppress

import msgpack
import numpy as np
import onnx
import pytest

import lahar
from benchmarks.drafting import Draft
from lahar.graphs.formats import lahar_file
from tests.answers import ROOT, assert_close, iota, printed_by, python
from tests.fuzzing import as_msgpack, capped, inputs, mutated, with_a_byte_changed

pytestmark = pytest.mark.no_device

VERSION_1, VERSION_2 = (ROOT / f"tests/data/version-{number}.lahar" for number in (1, 2))


def sample():
    """What the committed file holds: weights, an old opset, a subgraph, attributes of each kind and metadata."""
    d, branch = Draft(opset=11), Draft(opset=11)
    x = d.input("x", "float32", ("batch", 2))
    y = d.Softmax(d.Reshape(d.LeakyRelu(d.MatMul(x, iota(2, 4) / 8 - 0.5), alpha=0.25), [0, 2, 2]), axis=1)
    body = branch.model(out=branch.Neg(x)).graph
    chosen = d.If(np.array(True), then_branch=body, else_branch=body)
    pooled = d.MaxPool(y, kernel_shape=[2], auto_pad="VALID")
    model = d.model(y=(y, "float32", ("batch", 2, None)), chosen=chosen, pooled=pooled, empty=d.Identity(iota(0, 3)))
    onnx.helper.set_model_props(model, {"author": "Lahar", "naïve": "✓"})
    return lahar.load(model)


def assert_whole(graph):
    assert graph.metadata == {"author": "Lahar", "naïve": "✓"}
    assert graph.outputs["y"] == (np.float32, ("batch", 2, None))
    assert graph.dag.nodes["If_4"]["attributes"]["then_branch"].dag.nodes["Neg_0"]["inputs"] == ["x"]
    scores = np.exp(np.float32([-0.125, -0.09375, -0.0625, -0.03125]))
    y = (scores / scores.sum()).reshape(1, 2, 2)
    with lahar.Runner(graph.select(["y", "pooled", "empty"]), "host") as runner:
        assert_close(runner.run({"x": [[1, 0]]}), {"y": y, "pooled": y[..., 1:], "empty": iota(0, 3)})


def test_the_committed_file_of_version_1_opens_whole():
    assert_whole(lahar.load(VERSION_1))


def test_saving_is_deterministic_even_over_the_file_that_is_mapped(tmp_path):
    lahar.save(sample(), path := tmp_path / "model.lahar")
    first, graph = path.read_bytes(), lahar.load(path)
    lahar.save(graph, path)
    assert path.read_bytes() == first
    lahar.save(graph.select(["empty"]), path)
    assert_whole(graph)
    assert os.listdir(tmp_path) == ["model.lahar"]


def test_any_msgpack_library_can_walk_it():
    data = VERSION_1.read_bytes()
    (unpacker := msgpack.Unpacker()).feed(data)
    magic, version, _, description, _, *chunks = unpacker
    assert (magic, version, description["arrays"][0]) == ("lahar", 1, {"dtype": "float32", "shape": [2, 4]})
    assert chunks[0][2] == (iota(2, 4) / 8 - 0.5).astype("<f4").tobytes()
    assert data.index(chunks[0][2]) % 64 == 0
    assert all(zlib.crc32(contents) == checksum for checksum, _, contents in chunks)


def test_a_weight_may_span_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(lahar_file, "CHUNK_BYTES", 12)
    lahar.save(sample(), tmp_path / "model.lahar")
    assert_whole(lahar.load(tmp_path / "model.lahar"))


def test_every_truncation_and_every_flipped_byte_is_refused():
    data = VERSION_1.read_bytes()
    for place in range(1, len(data)):
        with pytest.raises(lahar.FormatError, match="cut short"):
            lahar.load(data[:place])
    for place in range(len(data)):
        for bits in (0x01, 0xFF):
            with pytest.raises(lahar.FormatError, match=r"damaged|version|declares"):
                lahar.load(data[:place] + bytes([data[place] ^ bits]) + data[place + 1 :])
    with pytest.raises(lahar.FormatError, match="too many"):
        lahar.load(data + b"\0")


def framed(description, rest=b"", version=1):
    """A file whose checksum is right, whatever it says."""
    head = b"\xa5lahar" + struct.pack(">BIBI", 0xCE, version, 0xCE, len(description)) + description
    return head + struct.pack(">BI", 0xCE, zlib.crc32(head)) + rest


def nested(depth):
    return [nested(depth - 1)] if depth else 0


LAYER = {"name": "a", "op": "Relu", "domain": "", "opset": 9, "inputs": [], "outputs": ["a"]}


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (framed(b"\x80", version=3), "version 3.*Upgrade"),
        (framed(b"\x91" * 100_000 + b"\0"), "nests too deep"),
        (framed(b"\xdd\x7f\xff\xff\xff" * 500), "malformed"),
        (framed(msgpack.packb({"graph": {}, "arrays": [{"dtype": "float32", "shape": [1 << 40] * 9}]})), "declares"),
        (framed(msgpack.packb({"graph": {}, "arrays": [{"dtype": "object", "shape": []}]})), "known type"),
        (
            framed(
                msgpack.packb(
                    {"graph": {"layers": [LAYER | {"attributes": {"a": nested(40)}}], "outputs": [], "metadata": {}}}
                    | {"arrays": []}
                )
            ),
            "nest more than 32",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_absurd_declarations_are_named(data, words):
    with pytest.raises(lahar.FormatError, match=words):
        lahar.load(data)


@pytest.mark.parametrize("path", [VERSION_1, VERSION_2], ids=lambda path: path.stem)
def test_a_graph_with_a_right_checksum_and_wrong_contents_fails_cleanly(path, shared_runners):
    data, choose, outcomes = path.read_bytes(), random.Random(0), Counter()
    (length,) = struct.unpack_from(">I", data, 12)
    good, rest = data[16 : 16 + length], data[21 + length :]
    outcome_of(data, host := shared_runners("host"))  # Its imports count against no cap.
    for _ in inputs(300):
        is_bytewise = choose.random() < 0.2
        wrong = with_a_byte_changed(good, choose) if is_bytewise else as_msgpack(mutated(msgpack.unpackb(good), choose))
        with capped(file := framed(wrong, realigned(rest, 21 + len(wrong)), version=data[10])):
            outcomes[outcome_of(file, host)] += 1
    print(outcomes)
    assert min(outcomes["refused"], outcomes["opened"]) > outcomes.total() / 50


def realigned(chunks, position):
    """The first chunk's padding depends on where it begins."""
    padding = -(position + 13) % 64
    return chunks[:7] + bytes([padding]) + bytes(padding) + chunks[8 + chunks[7] :]


def outcome_of(file, runner):
    """A graph that opens can be inspected and saved, and an engine takes it or says why not."""
    try:
        graph = lahar.load(file)
    except lahar.FormatError as error:
        assert len(str(error)) < 1000
        return "refused"
    assert len(graph.dag) >= len(graph.inputs) + len(graph.constants)
    assert lahar.load(lahar_file.to_bytes(graph)).outputs == graph.outputs
    with suppress(lahar.GraphError):
        graph.select(graph.outputs)
    with suppress(lahar.GraphError, lahar.UnsupportedError):
        runner.load(graph).close()
    return "opened"


@pytest.mark.parametrize("killed", [False, True])
def test_a_full_disk_or_a_kill_leaves_the_old_file_whole(tmp_path, killed):
    (path := tmp_path / "model.lahar").write_bytes(VERSION_1.read_bytes())
    script = f"""
        import resource, signal, sys, numpy, lahar
        b = lahar.GraphBuilder()
        graph = b.build({{"y": numpy.ones(1 << 20)}})
        signal.signal(signal.SIGXFSZ, signal.{"SIG_DFL" if killed else "SIG_IGN"})
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        lahar.save(graph, sys.argv[1])
    """
    process = python(script, path)
    assert process.returncode == -signal.SIGXFSZ if killed else "FormatError: cannot write" in process.stderr
    assert_whole(lahar.load(path))


@pytest.mark.slow
def test_a_gibibyte_of_weights_is_mapped_and_uploaded_without_a_copy_or_onnx(tmp_path):
    b = lahar.GraphBuilder()
    x = b.input("x", "float32", (1, 8192))
    for _ in range(4):
        x = x @ np.broadcast_to(np.float32(1 / 8192), (8192, 8192))
    lahar.save(b.build({"y": x}), path := tmp_path / "large.lahar")
    script = """
        import re, sys, threading, time, numpy, lahar
        def private():
            status = open("/proc/self/status").read()
            return sum(int(re.search(kind + r":\\s*(\\d+)", status)[1]) for kind in ("RssAnon", "RssShmem")) << 10
        def watch():
            while not time.sleep(0.005):
                seen.append(private())
        seen = []
        threading.Thread(target=watch, daemon=True).start()
        with lahar.Runner(lahar.load(sys.argv[1]), "vulkan") as runner:
            assert numpy.allclose(runner.run({"x": numpy.ones((1, 8192))})["y"], 1)
            assert "onnx" not in sys.modules
            print(max(*seen, private()))
    """
    assert int(printed_by(script, path)) < 1.3 * 2**30
    path.unlink()


def test_the_committed_file_of_version_2_opens_whole_and_is_written_again_as_it_was(tmp_path):
    graph = lahar.load(VERSION_2)
    assert [type(x).__name__ for x in graph.inputs.values()] == ["SequenceType", "OptionalType"]
    with lahar.Runner(graph, "host") as runner:
        outputs = runner.run({"xs": [[1.0, 2.0], [3.0, 4.0]], "bias": [0.5, 0.5]})
    assert [(x.dtype.name, x.tolist()) for x in outputs["ys"]] == [
        ("bfloat16", x) for x in ([1, 2], [3, 4], [-7.5, 7.5])
    ]
    lahar.save(graph, tmp_path / "again.lahar")
    assert (tmp_path / "again.lahar").read_bytes() == VERSION_2.read_bytes()
    assert [path.read_bytes()[10] for path in (VERSION_1, VERSION_2)] == [1, 2]


def test_a_graph_that_fits_version_1_is_written_in_it(tmp_path):
    lahar.save(lahar.load(VERSION_1), tmp_path / "again.lahar")
    assert (tmp_path / "again.lahar").read_bytes() == VERSION_1.read_bytes()


@pytest.mark.parametrize("name", ["model.onnx", "weights", "link", "new.ONNX"])
def test_saving_does_not_destroy_an_onnx_model(tmp_path, name):
    d = Draft()
    model = d.model(y=d.Add(d.input("x", "float32", (1 << 15,)), iota(1 << 15)))
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    (tmp_path / "link").symlink_to("model.onnx")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    graph = lahar.load(tmp_path / "model.onnx")
    with pytest.raises(lahar.InputError, match=f"in the place of .*{name}"):
        lahar.save(graph, tmp_path / name)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    lahar.save(graph, own := tmp_path / "model.lahar")
    lahar.save(lahar.load(own), own)
