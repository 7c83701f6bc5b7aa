"""What `./dev windows` runs in Windows's Python, under Wine: the installed wheel, as a user would try it first."""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
import urllib.request
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx

import lahar

DIGITS = Path(__file__).parents[2] / "examples/digits/digits.lahar"
IMAGES = np.random.default_rng(0).random((40, 8, 8), np.float32)


def command(*words):
    process = subprocess.run(
        [sys.executable, "-m", "lahar", *map(str, words)], capture_output=True, stdin=subprocess.DEVNULL
    )
    assert process.returncode == 0, process.stderr.decode(errors="replace")
    return process.stdout


def probabilities(graph, device):
    with lahar.Runner(graph, device) as runner:
        return runner.run({"images": IMAGES})["probabilities"]


def the_command_line_lists_a_device_and_checks_the_digits_model_on_it(folder):
    print("   ", json.loads(command("devices", "--json"))[0]["name"])
    np.savez(folder / "in é.npz", images=IMAGES)
    command("run", DIGITS, "-i", folder / "in é.npz", "-o", folder / "out.npz", "--device", "vulkan", "--check")
    with np.load(folder / "out.npz") as outputs:
        np.testing.assert_allclose(outputs["probabilities"], probabilities(lahar.load(DIGITS), "host"), atol=1e-5)
    command("profile", DIGITS, "--html", folder / "p.html", "--csv", folder / "p.csv")
    command("inspect", DIGITS)


def the_cache_is_written_and_read_again(folder):
    expected = probabilities(lahar.load(DIGITS), "vulkan")
    entries = {path: path.stat().st_ino for path in Path(os.environ["LAHAR_CACHE"], "kernels").iterdir()}
    assert entries
    assert (probabilities(lahar.load(DIGITS), "vulkan") == expected).all()
    assert entries == {path: path.stat().st_ino for path in Path(os.environ["LAHAR_CACHE"], "kernels").iterdir()}


def a_graph_is_saved_and_loaded_and_one_that_is_mapped_is_not_lost(folder):
    lahar.save(lahar.load(DIGITS), path := folder / "copy.lahar")
    lahar.save(lahar.load(DIGITS), path)
    graph = lahar.load(path)
    with suppress(lahar.FormatError):
        lahar.save(graph, path)
    assert (path.read_bytes(), list(folder.glob(".*"))) == (DIGITS.read_bytes(), [])
    assert (probabilities(graph, "host") == probabilities(lahar.load(DIGITS), "host")).all()


def onnx_with_external_data_streams_its_weights(folder):
    matrices = np.random.default_rng(0).standard_normal((16, 256, 256), np.float32) / 16
    layers = " ".join(f"h{n + 1} = MatMul(h{n}, w{n})" for n in range(16))
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 18]> g (float[2, 256] h0) => (float[] h16) {{ {layers} }}'
    )
    model.graph.initializer.extend(onnx.numpy_helper.from_array(w, f"w{n}") for n, w in enumerate(matrices))
    onnx.save(model, folder / "m.onnx", save_as_external_data=True, location="weights")
    with lahar.Runner(lahar.load(folder / "m.onnx"), "vulkan", memory_limit=2 << 20, stream_weights=True) as runner:
        got = runner.run({"h0": matrices[0, :2]})["h16"]
    np.testing.assert_allclose(got, np.linalg.multi_dot([matrices[0, :2], *matrices]), atol=1e-4)


def a_stream_runs_under_asyncio(folder):
    async def main():
        return [x["probabilities"] async for x in runner.stream_async({"images": image[None]} for image in IMAGES)]

    with lahar.Runner(lahar.load(DIGITS), "vulkan") as runner:
        np.testing.assert_allclose(np.vstack(asyncio.run(main())), probabilities(runner.graph, "host"), atol=1e-5)


def the_server_answers(folder):
    words = [sys.executable, "-m", "lahar", "serve", f"digits={DIGITS}", "--port", "0"]
    with subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = server.stdout.readline().split()[-1]
            entry = {"name": "images", "datatype": "FP32", "shape": IMAGES.shape, "data": IMAGES.tolist()}
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            answer = json.load(
                direct.open(f"{address}/v2/models/digits/infer", json.dumps({"inputs": [entry]}).encode())
            )
        finally:
            server.kill()
    np.testing.assert_allclose(
        answer["outputs"][0]["data"], probabilities(lahar.load(DIGITS), "host").ravel(), atol=1e-5
    )


if __name__ == "__main__":
    # Wine starts its desktop for the first user of Vulkan, and that would keep a child process's pipes open for ever.
    assert sys.platform == "win32" and lahar.devices()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        os.environ["LAHAR_CACHE"] = str(Path(scratch, "cache"))
        for trial in [
            the_command_line_lists_a_device_and_checks_the_digits_model_on_it,
            the_cache_is_written_and_read_again,
            a_graph_is_saved_and_loaded_and_one_that_is_mapped_is_not_lost,
            onnx_with_external_data_streams_its_weights,
            a_stream_runs_under_asyncio,
            the_server_answers,
        ]:
            print(trial.__name__.replace("_", " "), flush=True)
            trial(Path(scratch))
