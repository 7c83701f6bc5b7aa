"""One warm run at batch 1, upload and readback included, beside the peers."""

from functools import partial

import lahar
from benchmarks import models, peak, peers
from benchmarks.timing import Unavailable, check, in_turns, report

PEERS = {"ncnn Vulkan": peers.ncnn_vulkan, "onnxruntime WebGPU": peers.onnxruntime_webgpu}
TARGETS = {
    "resnet18": {"ncnn Vulkan": 4},
    "resnet50": {"ncnn Vulkan": 4},
    "minilm": {"onnxruntime WebGPU": 8},
    "detector": dict.fromkeys(PEERS, 3),
    "piper": dict.fromkeys(PEERS, 3),
    "vit": {},
    "mobilenet": {},
}
OVER_NATIVE = {"resnet18": 1.0, "resnet50": 1.2, "minilm": 1.15}
"""The most time that a software driver may take, over onnxruntime's CPU path. Any other model may take 1.25×."""


def measure(device):
    times = {}
    for name, targets in TARGETS.items():
        if name in ("detector", "piper") and not models.source_of(name):
            print(f"{name} is left out: its file cannot be had")
            continue
        print(f"{name}{'' if models.source_of(name) else ', with random weights'}")
        times[name] = race(models.model(name), models.feeds(name), targets, device)
        if native := times[name].get("onnxruntime CPU"):
            report(
                "Lahar's time over onnxruntime CPU", times[name]["Lahar"] / native, at_most=OVER_NATIVE.get(name, 1.25)
            )
    for name, most in {"resnet18": 14, "minilm": None}.items():
        if models.source_of(name):
            race_quantized(name, most, device)
    return times


def race_quantized(name, most_mebibytes, device):
    """Rounding to levels amplifies the last bit, so the two runtimes agree only as closely as int8 does with fp32."""
    print(f"{name} in int8")
    feeds, quantized = models.feeds(name), models.model(f"{name}-int8")
    with (
        lahar.Runner(lahar.load(quantized), device) as small,
        lahar.Runner(lahar.load(models.model(name)), device) as full,
    ):
        contenders = {"int8": partial(small.run, feeds), "fp32": partial(full.run, feeds)}
        answer, _ = (next(iter(run().values())) for run in contenders.values())
        check("int8", answer, peers.onnxruntime_cpu(quantized, feeds)(), 0.1)
        times = in_turns(contenders, rounds=15)
        report("its weights", small.memory().used / 2**20, at_most=most_mebibytes, unit=" MiB")
    report("its time over fp32's", times["int8"] / times["fp32"], at_most=1)


def race(model, feeds, targets, device):
    with lahar.Runner(lahar.load(model), device) as runner:
        contenders = {"Lahar": lambda: next(iter(runner.run(feeds).values()))}
        for name, prepare in {"onnxruntime CPU": peers.onnxruntime_cpu, **PEERS}.items():
            try:
                contenders[name] = prepare(model, feeds)
            except (ModuleNotFoundError, Unavailable) as reason:
                print(f"  {name}: {reason}")
        with peak.counting_matmuls() as operations:
            contenders["Lahar"]()
        expected = contenders.get("onnxruntime CPU", partial(on_host, model, feeds))()
        for name, run in contenders.items():
            check(name, run(), expected)
        flat_out, most = peak.multiply_adds(runner)
        slow = {name: contenders.pop(name) for name in PEERS if name in contenders}
        times = in_turns(contenders | slow | {"peak": flat_out}, rounds=3)
        ratios = {name: times[name] / times["Lahar"] for name in slow}
        times |= in_turns(contenders | {"peak": flat_out}, rounds=21)  # A closer race needs more rounds.
    fastest = most / times.pop("peak")
    for name, time in times.items():
        report(name, time * 1e3, unit=" ms")
    for name in filter(times.get, PEERS):
        report(f"Lahar's speed over {name}", ratios[name], at_least=targets.get(name))
    share = sum(operations) / times["Lahar"] / fastest
    report(f"Lahar's share of a multiply-add peak of {fastest / 1e9:.0f} GFLOP/s", 100 * share, unit="%")
    return times


def on_host(model, feeds):
    with lahar.Runner(lahar.load(model), "host") as runner:
        return next(iter(runner.run(feeds).values()))


def plot(times, title, path):
    from matplotlib.figure import Figure

    figure = Figure((8, 5), layout="constrained")
    axes, names = figure.subplots(), ["Lahar", *PEERS, "onnxruntime CPU"]
    for place, (name, colour) in enumerate(zip(names, ["#d1495b", "#00798c", "#30638e", "#bbbbbb"], strict=True)):
        bars = {row + place / 5: each[name] * 1e3 for row, each in enumerate(times.values()) if name in each}
        axes.bar_label(
            axes.barh(list(bars), list(bars.values()), 0.19, label=name, color=colour), fmt=" {:,.0f}", size=8
        )
    axes.set_yticks([row + 0.3 for row in range(len(times))], list(times))
    axes.set(xlabel="milliseconds (less is better)", title=title)
    axes.invert_yaxis()
    axes.margins(x=0.08)
    axes.legend()
    figure.savefig(path, dpi=90)
