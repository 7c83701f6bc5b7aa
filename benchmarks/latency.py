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
}


def measure(device):
    times = {}
    for name, targets in TARGETS.items():
        if name in ("detector", "piper") and not models.source_of(name):
            print(f"{name} is left out: its file cannot be had")
            continue
        print(f"{name}{'' if models.source_of(name) else ', with random weights'}")
        times[name] = race(models.model(name), models.feeds(name), targets, device)
    return times


def race(model, feeds, targets, device):
    with lahar.Runner(lahar.load(model), device) as runner:
        contenders = {"Lahar": lambda: next(iter(runner.run(feeds).values()))}
        for name, prepare in {"onnxruntime CPU": peers.onnxruntime_cpu, **PEERS}.items():
            try:
                contenders[name] = prepare(model, feeds)
            except (ModuleNotFoundError, Unavailable) as reason:
                print(f"  {name}: {reason}")
        with peak.counting_products() as operations:
            contenders["Lahar"]()
        expected = contenders.get("onnxruntime CPU", partial(on_host, model, feeds))()
        for name, run in contenders.items():
            check(name, run(), expected)
        flat_out, most = peak.multiply_adds(runner)
        times = in_turns(contenders | {"peak": flat_out}, rounds=7)
    fastest = most / times.pop("peak")
    for name, time in times.items():
        report(name, time * 1e3, unit=" ms")
    for name in filter(times.get, PEERS):
        report(f"Lahar's speed over {name}", times[name] / times["Lahar"], at_least=targets.get(name))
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
