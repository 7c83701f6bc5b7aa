"""`lahar profile`, `lahar inspect` and `lahar run --check`."""

import html
import json
import re
import shlex

import numpy as np
import onnx
import pytest

import lahar
from benchmarks.drafting import Draft
from lahar.shaders.codegen import functions
from tests.answers import assert_close, normal
from tests.graphs.samples import graph_of, rotation

pytestmark = pytest.mark.no_device

ODD = '[b]"\\N&lt;\x1b\n<script>'
SHOWN = '[b]"\\N&lt;\\x1b\\n<script>'


@pytest.fixture
def command(tmp_path, monkeypatch, command_line):
    """It gives what was printed, or else the message that it exited with."""

    def layers(b, x, mask):
        return b.Sqrt(b.MatMul(x, rotation(8), name=ODD) * mask + 9, name="=1+1")

    monkeypatch.chdir(tmp_path)
    lahar.save(graph_of(layers, x=("batch", "length", 8), mask=("batch", "length", 1)), "m.lahar")
    np.savez("in.npz", x=normal(2, 3, 8), mask=np.ones((2, 3, 1), "f4"))

    def command(line):
        process = command_line(*shlex.split(line))
        return process.stderr if process.returncode else process.stdout

    return command


def labels(path):
    """As Graphviz would show them."""
    quoted = re.findall(r'(?m)^  \d+ \[label="((?:[^"\\]|\\.)*)", fillcolor=\w+\];$', path.read_text())
    return [html.unescape(re.sub(r"\\(.)", lambda m: {"n": "\n", "\\": "\\", '"': '"'}[m[1]], x)) for x in quoted]


def test_profile_shows_steps_totals_and_peaks_and_writes_its_files(command, tmp_path):
    printed = command("profile m.lahar -i in.npz --csv p.csv --trace p.json --html p.html")
    assert re.search(rf"(?s) 0  {re.escape(SHOWN)} .*MatMul +1 .*100\.0.*x \(2, 3, 8\).*on the device", printed)
    assert [(tmp_path / name).read_text()[:6] for name in ("p.csv", "p.json", "p.html")] == [
        '"step"',
        '{"disp',
        "<!doct",
    ]


@pytest.mark.parametrize(("options", "size"), [("", [1, 1]), ("--shape x=3x5x8", [3, 5])])
def test_a_shape_fixes_the_axes_of_that_name_in_every_input(command, options, size):
    report = json.loads(command(f"profile m.lahar --device host --json {options}"))
    assert report["shapes"] == {"x": [*size, 8], "mask": [*size, 1]}
    assert report["operators"][0]["operations"] == np.prod(size) * 8 * (2 * 8 + 3)


def test_inspect_describes_a_model_and_draws_it(command, tmp_path):
    found = json.loads(command("inspect m.lahar --shape x=4x16x8 --json --dot g.dot"))
    assert found["inputs"][0] == {"name": "x", "dtype": "float32", "shape": ["batch", "length", 8]}
    assert found["operators"].items() >= {"MatMul": 1, "Mul": 1, "Add": 1, "Sqrt": 1}.items()
    assert (found["constant_bytes"], found["unsupported"]) == (4 * 65, [])
    assert (found["plan"]["batchable"], found["plan"]["host_layers"]) == (True, [])
    assert found["plan"]["arena_bytes"] == 4 * 4 * 16 * (8 + 1 + 8)
    assert {"input\nx", f"MatMul\n{SHOWN}", "Sqrt\n=1+1", "output\ny"} <= set(drawn := labels(tmp_path / "g.dot"))
    edges = re.findall(r"(\d+) -> (\d+)", (tmp_path / "g.dot").read_text())
    assert ("input\nx", f"MatMul\n{SHOWN}") in [(drawn[int(a)], drawn[int(b)]) for a, b in edges]
    assert len(edges) == len(drawn) - 1


def test_inspect_says_what_runs_on_the_host_and_why_rows_cannot_be_joined(command, tmp_path):
    lahar.save(graph_of(lambda b, x: b.Det(-x, name=ODD), x=("n", 2, 2)), "det.lahar")
    assert f"On the host: {SHOWN}.\nBatching: no, because it runs in stages" in command("inspect det.lahar --dot g.dot")
    assert f"Det (on the host)\n{SHOWN}" in labels(tmp_path / "g.dot")
    lahar.save(graph_of(lambda b, x: b.Softmax(x, axis=0, name="soft"), x=("n", 2)), "soft.lahar")
    assert "no, because layer 'soft' reduces over the batch" in command("inspect soft.lahar")


def test_inspect_reports_what_it_can_of_a_model_that_cannot_be_planned(command):
    d = Draft()
    onnx.save(d.model(y=getattr(d, "Odd\x1b")(d.input("x", "float32", ("n\x1b",)))), "odd.onnx")
    printed = command("inspect odd.onnx --device host")
    assert re.search(r"(?s)\(n\\x1b\).*Unsupported.*Odd\\x1b_0 +Odd\\x1b +17.*Not planned", printed)
    assert "\x1b" not in printed + command("profile odd.onnx --device host")
    lahar.save(graph_of(lambda b, x: b.Reshape(x, [-1, 4]), x=("n",)), "fours.lahar")
    assert re.search(r"Not planned: .*--shape", command("inspect fours.lahar --device host"))
    assert "Arena: " in command("inspect fours.lahar --device host --shape x=8")


def test_a_checked_run_writes_its_outputs_unless_a_kernel_is_wrong(command, monkeypatch, tmp_path):
    assert json.loads(command("run m.lahar -i in.npz -o out.npz --check --json"))["steps_checked"] == 1
    assert_close(np.load("out.npz")["y"], np.sqrt(normal(2, 3, 8) @ rotation(8) + 9))
    monkeypatch.setenv("LAHAR_CACHE", str(tmp_path / "empty"))
    monkeypatch.setitem(functions._FUNCTIONS, "sqrt", lambda x: x)
    assert re.match(
        r"DeviceError: step 0 .*'=1\+1'.* 48 of its 48", command("run m.lahar -i in.npz -o bad.npz --check")
    )
    assert not (tmp_path / "bad.npz").exists()


@pytest.mark.parametrize(
    ("line", "words"),
    {
        "profile m.lahar --shape x=1;2": "InputError: --shape takes",
        "profile m.lahar --shape z=1": "InputError: there is no input 'z'",
        "profile m.lahar --shape x=1x2": "InputError: input 'x' must have shape",
        "profile m.lahar --shape x=9999999999x9999999999x8": "InputError: input 'x' of shape",
        "profile m.lahar --shape x=1x2x8 -i in.npz": "InputError: --shape is for",
        "profile m.lahar --html nowhere/p.html": "FormatError: cannot write",
        "inspect m.lahar --shape x=1x2x7": "InputError: input 'x' must have shape",
        "inspect m.lahar --dot nowhere/g.dot": "FormatError: cannot write",
        "run m.lahar -i in.npz --check": "InputError: this compares",
    }.items(),
)
def test_a_users_error_is_a_short_message(command, line, words):
    assert command(f"{line} --device host").startswith(words)
