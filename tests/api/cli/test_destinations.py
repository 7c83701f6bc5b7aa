"""What the commands write to, and the spellings that their options take."""

import io
import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import lahar
from benchmarks.drafting import Draft
from lahar._cli.commands import app
from lahar._cli.sample_feeds import sample_shapes
from tests.answers import assert_close, normal

pytestmark = pytest.mark.no_device

X, W = normal(2, 3), normal(3, 400)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    d = Draft()
    model = d.model(y=d.MatMul(d.input("x", "float32", ("n", 3)), W))
    onnx.save(model, "m.onnx", save_as_external_data=True, location="weights")
    np.savez("in.npz", x=X)
    np.save("x.npy", X)
    os.symlink("m.onnx", "link")
    return tmp_path


def command(line):
    device = [] if line.startswith("convert") else ["--device", "HOST"]
    result = CliRunner().invoke(app, [*line.split(), *device], catch_exceptions=False)
    assert result.exit_code == 0, result.output


@pytest.mark.parametrize(
    "line",
    [
        "run m.onnx -i in.npz -o m.onnx",
        "run m.onnx -i in.npz -o link",
        "run m.onnx -i in.npz -o weights",
        "run m.onnx -i in.npz -o ./in.npz",
        "convert m.onnx weights",
        "inspect m.onnx --dot m.onnx",
        "profile m.onnx -i x=x.npy --csv x.npy",
        "profile m.onnx --trace new --html new",
    ],
)
def test_a_command_does_not_replace_what_it_reads(folder, line):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(lahar.InputError, match="would be lost"):
        command(line)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize(
    ("line", "is_whole"),
    [
        ("run m.onnx -i in.npz -o", lambda data: np.allclose(np.load(io.BytesIO(data))["y"], X @ W, atol=1e-5)),
        ("convert m.onnx", lambda data: lahar.load(data).constant_bytes == W.nbytes),
        ("inspect m.onnx --dot", lambda data: data.rstrip().endswith(b"}")),
        ("profile m.onnx --csv", lambda data: b"MatMul" in data),
    ],
)
def test_a_pipe_is_written_to_and_stays_a_pipe(folder, line, is_whole):
    os.mkfifo(pipe := folder / "pipe")
    with ThreadPoolExecutor(1) as pool:
        received = pool.submit(pipe.read_bytes)
        with pipe.open("wb"):  # So that the reader ends even if the command never opens it.
            command(f"{line} pipe")
    assert is_whole(received.result())
    assert stat.S_ISFIFO(pipe.stat().st_mode)


def test_outputs_on_the_standard_output_are_not_mixed_with_the_report(folder):
    line = "run m.onnx -i in.npz --device host --precision FP32 -o /dev/fd/1"
    with (folder / "out").open("w+b") as out:
        process = subprocess.run([sys.executable, "-m", "lahar", *line.split()], stdout=out, stderr=subprocess.PIPE)
        assert b"Compiled and ran" in process.stderr
        assert_close(np.load(out)["y"], X @ W)


@pytest.mark.parametrize("shape", ["2x3", "2,3", "[2, 3]", "(2,3,)", "2X3"])
def test_a_shape_may_be_written_in_the_usual_ways(shape):
    assert sample_shapes(lahar.load("m.onnx"), [f"x={shape}"]) == {"x": (2, 3)}
