import json
from importlib.metadata import version

import numpy as np
import onnx
import pytest

from benchmarks.drafting import Draft
from tests.answers import assert_close, normal, python

pytestmark = pytest.mark.no_device

X = normal(2, 3)


@pytest.fixture
def command(tmp_path, monkeypatch, command_line):
    d = Draft()
    onnx.save(d.model(**{"file": d.Neg(d.input("x", "float32", ("n", 3))), "[b]\x1b": "x"}), tmp_path / "m.onnx")
    np.savez(tmp_path / "in.npz", x=X)
    np.save(tmp_path / "x.npy", X)
    np.savez(tmp_path / "wrong.npz", x=X.T)
    (tmp_path / "cut.npz").write_bytes((tmp_path / "in.npz").read_bytes()[:99])
    monkeypatch.chdir(tmp_path)
    return lambda line: command_line(*line.split())


def test_devices_are_listed(command):
    assert json.loads(command("devices --json").stdout)[0]["name"].split()[0] in command("devices").stdout


@pytest.mark.parametrize(
    "options",
    ["-i in.npz --device 0", "-i x=x.npy --device host --memory-limit 1MiB", "-i x.npy --memory-limit 1,048,576"],
)
def test_run_writes_the_outputs_and_shows_their_names_as_text(command, tmp_path, options):
    assert "[b]\\x1b" in command(f"run m.onnx {options} -o out.npz").stdout
    assert_close(np.load(tmp_path / "out.npz")["file"], -X)


def test_a_converted_model_runs(command):
    assert command("convert m.onnx").returncode == 0
    report = json.loads(command("run m.lahar -i x.npy --json").stdout)
    assert report["outputs"][0] == {"output": "file", "dtype": "float32", "shape": [2, 3]}


@pytest.mark.parametrize(
    ("line", "words"),
    {
        "run absent.onnx": "FormatError: cannot load 'absent.onnx'",
        "run m.onnx -i cut.npz": "FormatError: 'cut.npz' is damaged",
        "run m.onnx -i wrong.npz": "InputError: input 'x' must have shape (n, 3)",
        "run m.onnx -i in.npz -i x=x.npy": "given twice",
        "run m.onnx -i in.npz --memory-limit 1B": "OutOfMemoryError",
        "run m.onnx --memory-limit much": "not a size",
        "run m.onnx --memory-limit 1,5GiB": "not a size",
        "inspect owner/repo": "hf://owner/repo/FILE",
        "convert m.onnx m.onnx": "'m.onnx' is part of the model",
        "convert m.onnx -o other.ONNX": "will not put it",
        "run m.onnx -i in.npz -o out.npy": "Try -o out.npz",
        "run m.onnx": "with -i FILE.npz",
        "run https://localhost/m.onnx": "download it first",
        "convert m.onnx nowhere/m.lahar": "FormatError: cannot write",
        "convert m.onnx a.lahar -o b.lahar": "give one destination",
        "bench --precision fp16": "takes only --device",
        "bench m.onnx --report": "either a model or --report",
        "bench m.onnx --shape x=1x3 --shape x=2x3": "--shape gives 'x' two different values",
        "run m.onnx --operator a.B=math:sin --operator a.B=math:cos": "--operator gives 'a.B' two different values",
    }.items(),
)
def test_a_users_error_is_a_short_message(command, line, words):
    process = command(line)
    assert process.returncode
    assert words in process.stderr
    assert "Traceback" not in process.stderr


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ("", [1, 8, 32]),
        ("--shape x=4x3", [1, 4, 8, 32]),
        ("--shape x=4x3 --batch 6", [6]),
        ("-i in.npz --batch 2 --batch 5", [2, 5]),
    ],
)
def test_bench_reports_each_batch_size(command, options, sizes):
    rows = json.loads(command(f"bench m.onnx --seconds 0.05 --json {options}").stdout)["batches"]
    assert [row["batch"] for row in rows] == sizes
    assert all(0 < row["p50_ms"] <= row["p90_ms"] <= row["p99_ms"] and row["peak_bytes"] for row in rows)


def test_ctrl_c_ends_the_command_though_the_device_never_answers(command, tmp_path):
    script = """
        import os, signal, sys, time
        from lahar._cli import commands
        from lahar.workers import host
        host._run = lambda *_: os.kill(os.getpid(), signal.SIGINT) or time.sleep(1000)
        os.chdir(sys.argv.pop(1))
        commands.main()
    """
    assert python(script, tmp_path, "run", "m.onnx", "-i", "in.npz", "--device", "host").returncode == 130
    assert command("--version").stdout.strip() == version("lahar")
