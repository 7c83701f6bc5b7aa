"""`torch.compile(backend="lahar")`, beside Lahar on the model's ONNX file, eager PyTorch, Inductor and torchvulkan.

What needs a process of its own runs as `python -m benchmarks.torch_compile FUNCTION ARGUMENT…`, and prints a number.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import cache, partial
from itertools import pairwise
from unittest.mock import patch

import torch
import transformers

import lahar
from benchmarks import models, vendor_drivers
from benchmarks.host import GPU, back_to_back
from benchmarks.timing import TOOLS, Unavailable, check, in_turns, report, seconds
from lahar._torch.options import Options
from lahar.scheduler.memory import tensor_io
from lahar.scheduler.runtime import compiler, executor, port_io

MODELS = {
    "minilm": ("AutoModel", "sentence-transformers/all-MiniLM-L6-v2"),
    "vit": ("AutoModelForImageClassification", "google/vit-base-patch16-224"),
    "resnet50": ("AutoModelForImageClassification", "microsoft/resnet-50"),
    "smollm2": ("AutoModelForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct"),
}
RACED = ("minilm", "vit", "resnet50")
OPTIONS = {"device": "vulkan", "fallback": False}

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def pretrained(name):
    kind, repository = MODELS[name]
    if not models.from_hub(repository, "config.json"):
        raise Unavailable("the hub cannot be reached")
    return getattr(transformers, kind).from_pretrained(repository, dtype=torch.float32).eval()


def inputs(name, **sizes):
    feeds = models.feeds(name, **sizes) if name == "minilm" else {"pixel_values": models.feeds(name)["pixels"]}
    return {key: torch.from_numpy(x) for key, x in feeds.items()}


def compiled(model):
    return torch.compile(model, backend="lahar", fullgraph=True, options=OPTIONS)


@torch.no_grad()
def measure(device):
    for name in RACED:
        print(f"{name}, a warm call")
        warm_call(name)
    print(f"host time of a warm MiniLM, on the driver for {GPU} with no GPU behind it")
    ours, guards = apart(host_times, wrap=partial(vendor_drivers.under, GPU))
    report("Lahar", ours * 1e3, unit=" ms")
    report("Dynamo's guards, before a back end that does nothing", guards * 1e3, unit=" ms")
    report("Lahar's more", (ours - guards) * 1e3, at_most=1, unit=" ms")
    print("the graphs of one MiniLM")
    several_graphs()
    print("a token of SmolLM2-135M in float32, from generate() with the static cache")
    static_cache()
    for name in RACED:
        print(f"{name}, the first call, with all caches empty")
        (ours,), (theirs,) = (apart(first_call, name, backend, cold=True) for backend in ("lahar", "inductor"))
        report("Lahar", ours, unit=" s")
        report("Inductor on the CPU", theirs, unit=" s")
        report("Lahar's time over Inductor's", ours / theirs, at_most=0.5)


def onnx_file(name):
    if not (path := TOOLS / "torch" / f"{name}.onnx").exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.onnx.export(pretrained(name), kwargs=inputs(name), verbose=False).save(path.with_suffix(".part.onnx"))
        path.with_suffix(".part.onnx").rename(path)
    return path


def warm_call(name):
    torch.compiler.reset()
    model, given = pretrained(name), inputs(name)
    fast, feeds = compiled(model), {key: x.numpy() for key, x in given.items()}
    with lahar.Runner(lahar.load(onnx_file(name)), "vulkan") as runner:
        contenders = {
            "compiled with Lahar": lambda: fast(**given)[0].numpy(),
            "Lahar on the ONNX file": lambda: next(iter(runner.run(feeds).values())),
            "eager PyTorch": lambda: model(**given)[0].numpy(),
        }
        for title, work in contenders.items():
            check(title, work(), model(**given)[0].numpy())
        # A turn's first call is not counted, since the last contender's threads may still be spinning.
        turns = {(title, count): back_to_back(work, count) for title, work in contenders.items() for count in (1, 3)}
        times = in_turns(turns, 11)
        ours, on_onnx, eager = (times[title, 3] / 3 for title in contenders)
    for title, taken in zip(contenders, (ours, on_onnx, eager), strict=True):
        report(title, taken * 1e3, unit=" ms")
    report("compiled, over the ONNX file", ours / on_onnx, at_most=1.15)
    report("compiled, over eager", ours / eager, at_most=1.3)
    try:
        (peer,) = apart(on_torchvulkan, name)
    except Unavailable as reason:
        print(f"  torchvulkan is left out: {reason}")
    else:
        report("torchvulkan", peer * 1e3, unit=" ms")
        report("Lahar's speed over torchvulkan's", peer / ours, at_least=5)


def several_graphs():
    torch.compiler.reset()
    fast, thread = compiled(model := pretrained("minilm")), Options(OPTIONS).engine
    before = thread.call(thread.engine.memory).used
    for batch, length in (1, 128), (1, 40), (4, 50):
        fast(**inputs("minilm", batch=batch, length=length))
    weights = sum(x.nbytes for x in model.parameters())
    copies = (thread.call(thread.engine.memory).used - before) / weights
    report("the device's memory after three graphs, over the weights'", copies, at_most=1.05)
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    with patch.object(compiler.Compiler, "_compile", autospec=True, side_effect=compiler.Compiler._compile) as traces:
        for length in 7, 33, 51, 100, 190:
            fast(**inputs("minilm", batch=4, length=length))
    new = traces.call_count + torch._dynamo.utils.counters["stats"]["unique_graphs"] - graphs
    report("Dynamo's and Lahar's traces for five new lengths", new, at_most=0, unit="")


def static_cache(length=512, tokens=32):
    model, prompt, moved = pretrained("smollm2"), torch.arange(1000, 1016)[None], []

    def generate(forward):
        """Returns the tokens, the median seconds for one, and the cache."""
        times, cache = [], transformers.StaticCache(model.config, max_cache_len=length)

        def timed(**given):
            moved.clear()
            times.append(time.perf_counter())
            return forward(**given)

        with patch.object(model, "forward", timed):
            text = model.generate(prompt, cache=cache, min_new_tokens=tokens, max_new_tokens=tokens)
        return text.tolist(), statistics.median(b - a for a, b in pairwise(times)), cache

    def counting(function, size):
        return lambda *given: moved.append(size(*given)) or function(*given)

    expected, eager, cache = generate(model.forward)
    with (
        patch.object(
            executor, "read_outputs", counting(port_io.read_outputs, lambda x, *_: x.feed_bytes + x.output_bytes)
        ),
        patch.object(tensor_io, "upload", counting(tensor_io.upload, lambda *given: given[-1].nbytes)),
    ):
        got, ours, _ = generate(compiled(model.forward))
    if got != expected:
        raise SystemExit("Lahar's tokens are not eager's")
    report("Lahar", ours * 1e3, unit=" ms")
    report("eager PyTorch", eager * 1e3, unit=" ms")
    report("the cache", sum(x.keys.nbytes + x.values.nbytes for x in cache.layers) / 1024, unit=" KiB")
    logits = 4 * model.config.vocab_size
    report("moved for a token, but for its logits", (sum(moved) - logits) / 1024, unit=" KiB")
    report("that over one layer's keys", (sum(moved) - logits) / cache.layers[0].keys.nbytes, at_most=0.5)


# In processes of their own


def apart(function, *arguments, cold=False, wrap=lambda *command: (command, os.environ)):
    command, environment = wrap(sys.executable, "-m", __spec__.name, function.__name__, *arguments)
    with tempfile.TemporaryDirectory() as empty:
        caches = (
            "MESA_SHADER_CACHE_DIR",
            "__GL_SHADER_DISK_CACHE_PATH",
            "LAHAR_CACHE",
            "TORCHINDUCTOR_CACHE_DIR",
            "TMPDIR",
        )
        environment = {**environment, **dict.fromkeys(caches if cold else (), empty)}
        process = subprocess.run(command, env=environment, capture_output=True, text=True)
    if process.returncode:
        raise Unavailable((process.stderr.strip().splitlines() or [f"exit status {process.returncode}"])[-1][:200])
    return map(float, process.stdout.splitlines()[-1].split())


def on_torchvulkan(name):
    import torchvulkan  # noqa: F401, since importing it registers its device.

    model, given = pretrained(name), inputs(name)
    expected = model(**given)[0].numpy()
    model.to("vulkan")

    def work():
        return model(**{key: x.to("vulkan") for key, x in given.items()})[0].cpu().numpy()

    check("torchvulkan", work(), expected)
    return [min(seconds(work) for _ in range(2))]


def host_times():
    def idle(graph, examples):
        results = cache(lambda: graph(*examples))
        return lambda *arguments: results()

    # Nothing is computed there.
    port_io.any_check_failed = lambda *given, read=port_io.any_check_failed: read(*given) and False
    model, given, times = pretrained("minilm"), inputs("minilm"), []
    for make in compiled, partial(torch.compile, backend=idle, fullgraph=True):
        torch.compiler.reset()  # Otherwise a call would also try the other back end's guards.
        work = partial(make(model), **given)
        times.append(in_turns({"": back_to_back(work)}, 31)[""] / 20)
    return times


def first_call(name, backend):
    model, given = pretrained(name), inputs(name)
    options = OPTIONS if backend == "lahar" else None
    return [seconds(lambda: torch.compile(model, backend=backend, fullgraph=True, options=options)(**given))]


if __name__ == "__main__":
    with torch.no_grad():
        print(*globals()[sys.argv[1]](*sys.argv[2:]))
