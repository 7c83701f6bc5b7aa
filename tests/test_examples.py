import re
import subprocess
import sys
import textwrap
from contextlib import ExitStack
from functools import partial
from itertools import islice

import pytest
from safetensors.numpy import load_file

import lahar
from benchmarks import gpt2
from benchmarks.serving import serving
from examples import generate_text
from tests.answers import ROOT, from_hub, printed_by
from tests.api.local_ray import on_local_ray


def example(*words):
    return subprocess.run([sys.executable, *words], cwd=ROOT / "examples", check=True, text=True, stdout=-1).stdout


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


def test_distilgpt2_gives_numpys_tokens(shared_runners, traces):
    weights, prompt = load_file(from_hub(generate_text.REPOSITORY, "model.safetensors")), [464, 17516, 550, 587]
    with shared_runners("vulkan").load(generate_text.decoder(weights)) as runner:
        assert list(islice(generate_text.generate(runner, prompt), 12)) == list(
            islice(gpt2.generate(weights, prompt), 12)
        )
    assert len(traces) <= 2


@pytest.mark.no_device
def test_500_tokens_are_not_traced_again_and_leave_the_caches_bounded(vulkan, traces):
    weights = gpt2.random_weights(layers=2, width=128, vocabulary=100)
    with lahar.Runner(generate_text.decoder(weights), "vulkan") as runner:
        tokens = generate_text.generate(runner, [1, 2, 3])
        text, traced = list(islice(tokens, 2)), len(traces)
        text += islice(tokens, 498)
        assert len(traces) == traced
        assert len(runner._model._means.compiler._plans) <= 128
        assert runner.memory().total < 3 * runner.memory().used
        alive, families = vulkan.alive(), len(runner._thread.engine._crew._device.adapter.queue_families)
        assert alive["CommandPool"] <= 64 * families
        assert alive.get("BufferView", 0) < 60 * alive["CommandPool"], "views live only as long as their recording"
        assert max(alive["Pipeline"], alive["Memory"]) < 40
    assert text == list(islice(gpt2.generate(weights, [1, 2, 3]), 500))


PAGES = [
    pytest.param(page, id=page.name, marks=[pytest.mark.no_device] * (page.stem in ("onnxruntime", "ray", "serving")))
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
]


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_python_runs_and_its_links_lead_somewhere(page, tmp_path):
    text = page.read_text(encoding="utf-8")
    assert all((page.parent / link).exists() for link in re.findall(r"\]\((?!http)([^)#]+)", text))
    if code := "\n".join(re.findall(r"(?s)```python\n(.*?)```", text)):
        (tmp_path / "examples").symlink_to(ROOT / "examples")
        run = partial(on_local_ray, home=tmp_path) if re.search(r"\bray\b", code) else printed_by
        with ExitStack() as stack:
            if "localhost:8000" in code:
                arguments = re.search(r"(?m)^lahar serve (.*)", text)[1].split()
                code = code.replace("localhost:8000", stack.enter_context(serving(*arguments, cwd=ROOT)).address)
            run(f"import os, sys; os.chdir(sys.argv[1])\n{code}", tmp_path)


def test_the_contributors_examples_work(cache):
    code = "\n".join(re.findall(r"(?s)```python\n(.*?)```", (ROOT / "CONTRIBUTING.md").read_text(encoding="utf-8")))
    trial = """
        import numpy as np, lahar
        from lahar.graphs import program
        from lahar.shaders import choice, launch
        from tests.answers import assert_close, kernels_of, normal
        from tests.graphs.samples import graph_of

        program.fold_scale, launch.candidates = cancel_negations, lambda *_: [choice.Design(naive)]
        x, w = normal(5, 7), normal(7, 20)
        with lahar.Runner(graph_of(lambda b, x: b.Squareplus(-(-x) @ w), x=("n", 7)), "vulkan") as runner:
            assert_close(runner.run({"x": x})["y"], (x @ w + np.sqrt((x @ w) ** 2 + 4)) / 2)
            print(*kernels_of(runner, {"x": x}))
    """
    assert printed_by(code + textwrap.dedent(trial)) == "naive"
