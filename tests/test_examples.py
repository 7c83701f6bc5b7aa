import re
import subprocess
import sys
import textwrap
from contextlib import ExitStack
from functools import partial
from itertools import islice

import numpy as np
import onnx
import pytest
import soundfile
from safetensors.numpy import load_file

import lahar
from benchmarks import gpt2
from benchmarks.serving import serving
from examples import generate_text, transcribe
from tests.answers import ROOT, from_hub, printed_by
from tests.api.local_ray import on_local_ray


def example(*words):
    return subprocess.run([sys.executable, *words], cwd=ROOT / "examples", check=True, text=True, stdout=-1).stdout


@pytest.mark.no_device
def test_the_demo_reads_held_out_digits():
    shown = dict(re.findall(r"(?m)^(\w+ ?\w+)  +(.*)", example("digits/demo.py")))
    assert list(shown) == ["device", "accuracy", "speed", "memory", "stream", "two graphs"]
    assert float(shown["accuracy"].split("%")[0]) > 97
    assert shown["accuracy"].split()[0] in shown["stream"]


def test_no_camera_gets_a_wrong_answer():
    counts = re.findall(r"(\d+) found, (\d+) wrong, (\d+) dropped", example("cameras.py"))
    assert [(int(found) + int(dropped), wrong) for found, wrong, dropped in counts] == [(30, "0")] * 4
    assert any(int(found) for found, _, _ in counts)


@pytest.mark.no_device
def test_semantic_search_finds_the_meaning(tmp_path):
    from_hub("Xenova/all-MiniLM-L6-v2", "tokenizer.json")
    (tmp_path / "notes.txt").write_text("Cats sleep a lot.\n\nWe take credit cards and cash.\nThe train is late.\n")
    assert "credit cards" in example("semantic_search.py", tmp_path / "notes.txt", "how do I pay?").splitlines()[0]


@pytest.mark.no_device
def test_distilgpt2_gives_numpys_tokens(shared_runners, traces):
    weights, prompt = load_file(from_hub(generate_text.REPOSITORY, "model.safetensors")), [464, 17516, 550, 587]
    with shared_runners("vulkan").load(generate_text.decoder(weights)) as runner:
        assert list(islice(generate_text.generate(runner, prompt), 12)) == list(
            islice(gpt2.generate(weights, prompt), 12)
        )
    assert len(traces) <= 2


@pytest.mark.no_device
@pytest.mark.slow
def test_500_tokens_are_not_traced_again_and_leave_the_caches_bounded(vulkan, traces):
    weights = gpt2.random_weights(layers=2, width=128, vocabulary=100)
    with lahar.Runner(generate_text.decoder(weights), "vulkan") as runner:
        tokens = generate_text.generate(runner, [1, 2, 3])
        text, traced = list(islice(tokens, 2)), len(traces)
        text += islice(tokens, 498)
        assert len(traces) == traced
        assert len(runner._model._executable.executor.compiler._plans) <= 128
        assert runner.memory().total < 3 * runner.memory().used
        alive, families = vulkan.alive(), len(runner._thread.engine._devices[0].backend._device.adapter.queue_families)
        assert alive["CommandPool"] <= 64 * families
        assert alive.get("BufferView", 0) < 60 * alive["CommandPool"], "views live only as long as their recording"
        assert max(alive["Pipeline"], alive["Memory"]) < 40
    assert text == list(islice(gpt2.generate(weights, [1, 2, 3]), 500))


@pytest.mark.no_device
def test_transcribe_hears_a_tone_in_its_band_at_any_rate(tmp_path):
    tone = np.sin(2 * np.pi * 1000 * np.arange(44_100) / 44_100) / 2
    soundfile.write(tmp_path / "tone.wav", np.stack([tone, tone], 1), 44_100, "PCM_24")
    features = transcribe.log_mel(transcribe.read(tmp_path / "tone.wav"), 80)
    assert features.shape == (80, 3000)
    assert features[:, 50].argmax() == 26, "1 kHz is 15 mels, and bands are 45.2 / 81 mels apart"
    assert np.ptp(features[:, 200:]) == 0 and np.ptp(features) == pytest.approx(2)


@pytest.mark.no_device
def test_transcribe_keeps_what_the_first_run_heard(shared_runners):
    """A stand-in for optimum's merged decoder, which counts its cache and what it heard, up to the token that ends."""
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 18]>
        g (int64[batch, new] input_ids, float[batch, frames, 1] encoder_hidden_states, bool[1] use_cache_branch,
           float[batch, 1, past, 1] "past_key_values.0.decoder.key",
           float[batch, 1, frames_out, 1] "past_key_values.0.encoder.key")
        => (float[] logits, float[] "present.0.decoder.key", float[] "present.0.encoder.key")
        <int64[2] sides = {1, 3}, int64[1] heads = {1}, float zero = {0}, float one = {1}, float far = {30}> {
            floats = Cast<to = 1>(input_ids)
            keys = Unsqueeze(floats, sides)
            "present.0.decoder.key" = Concat<axis = 2>("past_key_values.0.decoder.key", keys)
            heard, "present.0.encoder.key" = If(use_cache_branch) <
                then_branch = later () => (float[] sum, float[] nothing) {
                    sum = ReduceSum("past_key_values.0.encoder.key")
                    nothing = Constant<value = float[0, 1, 1, 1] {}>()
                },
                else_branch = first () => (float[] none, float[] made) {
                    none = Identity(zero)
                    made = Unsqueeze(encoder_hidden_states, heads)
                }>
            size = Size("present.0.decoder.key")
            cached = Cast<to = 1>(size)
            count = Add(cached, heard)
            tokens = Range(zero, far, one)
            distance = Sub(tokens, count)
            square = Mul(distance, distance)
            scores = Neg(square)
            shape = Constant<value_ints = [1, 1, 30]>()
            logits = Reshape(scores, shape)
        }""")
    with shared_runners("vulkan").load(lahar.load(model)) as decoder:
        heard = np.full((1, 5, 1), 2, np.float32)
        assert list(transcribe.decode(decoder, heard, [7, 7], end=16)) == [2, 13, 14, 15]


PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
SLOW_PAGES = {"text.md", "ray.md"}
"""One converts two models from the hub, and the other starts a cluster."""


def blocks_of(page, language):
    """Joins a page's fenced blocks of one language. Its `python` is one script, which prints its `output`."""
    return "\n".join(re.findall(rf"(?s)```{language}\n(.*?)```", page.read_text(encoding="utf-8")))


@pytest.mark.no_device
@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    text = page.read_text(encoding="utf-8")
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists()
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8")) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings], (file, anchor)


@pytest.mark.no_device
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.name in SLOW_PAGES))
        for page in PAGES
        if blocks_of(page, "python")
    ],
)
def test_a_pages_python_prints_what_the_page_shows(page, tmp_path, cache):
    code = blocks_of(page, "python")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    run = partial(on_local_ray, home=tmp_path) if re.search(r"\bray\b", code) else printed_by
    with ExitStack() as stack:
        if "localhost:8000" in code:
            arguments = re.search(r"(?m)^lahar serve (.*\.lahar)$", blocks_of(page, "sh"))[1].split()
            code = code.replace("localhost:8000", stack.enter_context(serving(*arguments, cwd=ROOT)).address)
        printed = run(f"import os, sys; os.chdir(sys.argv[1])\n{code}", tmp_path)
    assert printed.split() == blocks_of(page, "output").split()


def test_the_contributors_examples_work(cache):
    code = blocks_of(ROOT / "CONTRIBUTING.md", "python")
    trial = """
        import lahar
        from tests.answers import assert_close, kernels_of, normal
        from tests.graphs.samples import graph_of

        graph, x = graph_of(lambda b, x: b.Squareplus(b.Differences(-(-x))), x=("n", 7)), normal(5, 7)
        for device in ("host", "vulkan"):
            with lahar.Runner(graph, device) as runner:
                assert_close(runner.run({"x": x})["y"], (np.diff(x) + np.sqrt(np.diff(x) ** 2 + 4)) / 2)
                print(*kernels_of(runner, {"x": x}))
    """
    assert printed_by(code + textwrap.dedent(trial)) == "neighbours elementwise"
