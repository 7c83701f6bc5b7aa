"""Users' own SPIR-V, from glslang."""

import math
import random
import re
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import lahar
from lahar.graphs.ir.reflection import reflect
from tests.answers import ROOT, assert_close, normal, printed_by
from tests.graphs.samples import graph_of, only_on

pytestmark = pytest.mark.skipif(not shutil.which("glslangValidator"), reason="there is no glslangValidator")
on_devices = only_on("vulkan", "discrete", "minimal")


@cache
def glsl(text, *options):
    with tempfile.TemporaryDirectory() as folder:
        command = ["glslangValidator", "--quiet", "-V", *options, "--stdin", "-S", "comp", "-o", f"{folder}/k.spv"]
        subprocess.run(command, input=f"#version 450\n{text}", text=True, check=True)
        return Path(folder, "k.spv").read_bytes()


ROWS = """
layout(local_size_x = 1) in;
layout(binding = 0) readonly buffer X { float x[]; };
layout(binding = 1) readonly buffer W { float w[]; };
layout(binding = 2) buffer Y { float y[]; };
layout(binding = 3) buffer N { int n[]; };
layout(push_constant) uniform C { int width; float scale; };
void main() {
    uint row = gl_WorkGroupID.y, i = row * width + gl_WorkGroupID.x;
    y[i] = scale * x[i] + w[gl_WorkGroupID.x % w.length()];
    if (gl_WorkGroupID.x == 0) n[row] = x.length();
}
"""


def rows(b, x, w, code=ROWS, options=(), **changes):
    arguments = {
        "inputs": [x, w],
        "outputs": [("float32", lambda x, w: x), ("int32", lambda x, w: x[:1])],
        "groups": lambda x, w: (x[1], x[0]),
        "constants": lambda x, w: (x[1], 0.5),
    }
    return b.kernel(glsl(code, *options), **arguments | changes)


@on_devices
@pytest.mark.parametrize("options", [(), ("--target-env", "vulkan1.2"), ("-e", "other", "--source-entrypoint", "main")])
def test_a_kernel_takes_views_weights_and_free_axes_between_other_layers(load, options):
    w, matrix = normal(7), normal(5, 7)

    def layers(b, x):
        y, n = rows(b, b.Transpose(b.Transpose(x @ matrix) + 1), w, options=options)
        return {"y": b.Relu(y) @ matrix.T, "n": n}

    runner = load(graph_of(layers, x=("n", 5)))
    for count in (3, 4, 0, 40, 3):
        x = normal(count, 5)
        expected = np.maximum(0.5 * (x @ matrix + 1) + w, 0) @ matrix.T
        assert_close(runner.run({"x": x}), {"y": expected, "n": np.full(count, 7 * count, np.int32)})


@on_devices
@pytest.mark.parametrize("wanted", [0, 1])
@pytest.mark.parametrize("second", [lambda x: x, lambda x: np.float32([2]), lambda x: normal(4, 1).T], ids="xls")
def test_an_output_may_go_unread_and_an_input_may_repeat_or_be_constant(load, wanted, second):
    x = normal(2, 4)
    runner = load(graph_of(lambda b, x: rows(b, x, second(x), constants=["m", 3])[wanted], x=("n", "m")))
    assert_close(runner.run({"x": x})["y"], [3 * x + second(x).ravel()[:4], np.int32([8, 8])][wanted])


@only_on("vulkan")
def test_a_kernel_is_never_batched_and_its_result_is_disposed_like_any_other(load):
    runner = load(graph_of(lambda b, x: -b.Cast(rows(b, x, x, name="own")[1], to="float32"), x=("n", 4)))
    assert [x["y"].tolist() for x in runner.stream({"x": normal(1, 4)} for _ in range(9))] == [[-4]] * 9
    assert any(name.startswith("own") for name in runner.plan({"x": (1, 4)}).steps[-1].disposed)
    assert "custom" in [step.kernel for step in runner.profile({"x": normal(1, 4)}).steps]


@pytest.mark.no_device
@pytest.mark.parametrize(
    ("old", "new", "changes", "message"),
    [
        ("binding = 3", "binding = 4", {}, r"bindings from 0 to 3, but its SPIR-V has \[0, 1, 2, 4\]"),
        ("binding = 1", "set = 1, binding = 1", {}, "binding 1 must be one storage buffer, at set 0"),
        ("readonly buffer W { float w[]; }", "uniform W { float w[4]; }", {}, "binding 1 must be one storage buffer"),
        ("", "", {"inputs": [[1.0]], "outputs": [("f4", [1])] * 3, "groups": [1], "constants": [1, 1]}, "read-only"),
        ("", "", {"constants": [1]}, "given 1 constants, but its SPIR-V has 2"),
        ("", "", {"constants": [1.5, 1]}, "constant 0 is the float 1.5"),
        ("float scale", "double unused; float scale", {}, "32-bit"),
        ("", "", {"groups": ["batch"]}, "none of its inputs' free axes"),
        ("", "", {"groups": lambda x, w: [max(x[0], 1)]}, "may use only"),
        ("", "", {"groups": lambda x, w: [x[0] / 64]}, "To round up"),
        ("", "", {"groups": lambda x, w: [math.ceil(x[0])]}, "To round up"),
        ("", "", {"groups": lambda shapes: [1]}, "a parameter for each input, and the kernel has 2"),
        ("", "", {"groups": lambda x, w: 1}, "must return a list"),
        ("", "", {"groups": lambda x, w: x[0] // 64}, "must return a list"),
        ("", "", {"groups": lambda x, w: [x // 64]}, "a tuple of sizes for each input, raised TypeError"),
        ("", "", {"groups": lambda x, w: [x[2]]}, "raised IndexError"),
        ("", "", {"inputs": [np.ones((1, 4))] * 2}, "binding 0 is given float64, but its SPIR-V has float32"),
        ("", "", {"outputs": [("int32", [4])] * 2}, "binding 2 is given int32, but its SPIR-V has float32"),
        ("", "", {"inputs": 1}, "inputs must be a list"),
        ("", "", {"groups": []}, "one to three"),
        ("", "", {"outputs": ["float32"]}, r"a \(dtype, shape\) for each output"),
    ],
)
def test_a_mismatch_is_a_graph_error(old, new, changes, message):
    with pytest.raises(lahar.GraphError, match=message):
        graph_of(lambda b, x: rows(b, x, x, ROWS.replace(old, new), **changes)[0], x=("n", 4))


@pytest.mark.no_device
def test_code_that_is_no_compute_shader_for_vulkan_1_2_is_a_graph_error():
    good = glsl(ROWS)
    vertex = good.replace(b"\x0f\0\6\0\5\0\0\0", b"\x0f\0\6\0\0\0\0\0")
    for code, message in [
        (ROWS.encode(), "not SPIR-V"),
        (good[:400], "cut short"),
        (vertex, "one compute entry point"),
        (good[:4] + b"\0\6\1\0" + good[8:], r"SPIR-V 1\.6"),
    ]:
        with pytest.raises(lahar.GraphError, match=message):
            lahar.GraphBuilder().kernel(code, inputs=[], outputs=[("f4", [1])], groups=[1])


@pytest.mark.no_device
def test_reflection_meets_any_damage_with_a_graph_error():
    good, choose, refused = np.frombuffer(glsl(ROWS), "<u4"), random.Random(0), 0
    for _ in range(3000):
        words = good.copy()
        for _ in range(choose.randint(1, 4)):
            words[choose.randrange(len(words))] = choose.choice([*range(40), choose.choice(good), 2**32 - 1, 1 << 16])
        try:
            reflect(words.tobytes())
        except lahar.GraphError:
            refused += 1
    assert 300 < refused < 2900


@only_on("minimal")
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("local_size_x = 1", "local_size_x = 256", "256 invocations"),
        ("void main() {", "shared float s[8192]; void main() { s[0] = 1;", "32,768 bytes of shared"),
        ("scale * x[i]", "float(double(scale) * x[i])", "capability 10"),
    ],
)
def test_what_the_device_lacks_is_refused_before_the_driver_sees_it(load, old, new, message):
    runner = load(graph_of(lambda b, x: rows(b, x, x, ROWS.replace(old, new))[0], x=("n", 4)))
    with pytest.raises(lahar.UnsupportedError, match=message):
        runner.run({"x": normal(1, 4)})


@pytest.mark.no_device
def test_a_file_with_a_kernel_loads_only_when_that_is_allowed(tmp_path, command_line):
    lahar.save(graph_of(lambda b, x: rows(b, x, x)[0], x=("n", 4)), path := tmp_path / "k.lahar")
    with pytest.raises(lahar.UnsupportedError, match="allow_kernels=True"):
        lahar.load(path)
    with pytest.raises(lahar.UnsupportedError, match="needs a Vulkan device"):
        lahar.Runner(lahar.load(path, allow_kernels=True), "host")
    np.savez(tmp_path / "in.npz", x=(x := normal(3, 4)))
    words = "run", path, "-i", tmp_path / "in.npz", "-o", tmp_path / "out.npz", "--check"
    assert "--allow-kernels" in command_line(*words).stderr
    assert command_line(*words, "--allow-kernels").returncode == 0
    assert_close(np.load(tmp_path / "out.npz")["y"], 0.5 * x + x[0])


@pytest.mark.no_device
def test_the_example_agrees_with_numpy():
    printed = printed_by("import runpy, sys; runpy.run_path(sys.argv[1])", ROOT / "examples/custom_kernel/swirl.py")
    assert [float(error) < 1e-2 for error in re.findall(r"within (\S+)", printed)] == [True, True]
