"""One warm run at batch 1, upload and readback included, beside the peers."""

import lahar
from benchmarks import models, peers
from benchmarks.timing import check, in_turns, report

PEERS = {"ncnn Vulkan": peers.ncnn_vulkan, "onnxruntime WebGPU": peers.onnxruntime_webgpu}
TARGETS = {
    "resnet18": {"ncnn Vulkan": 4},
    "resnet50": {"ncnn Vulkan": 4},
    "minilm": {"onnxruntime WebGPU": 8},
    "detector": dict.fromkeys(PEERS, 3),
    "piper": dict.fromkeys(PEERS, 3),
}


def measure(device):
    for name, targets in TARGETS.items():
        if name == "piper" and not models.source_of(name):
            print("piper: the hub cannot be reached")
            continue
        print(f"{name}{'' if models.source_of(name) else ', with random weights'}")
        race(models.model(name), models.feeds(name), targets, device)


def race(model, feeds, targets, device):
    with lahar.Runner(lahar.load(model), device) as runner:
        contenders = {
            "onnxruntime CPU": peers.onnxruntime_cpu(model, feeds),
            "Lahar": lambda: next(iter(runner.run(feeds).values())),
        }
        for name, prepare in PEERS.items():
            try:
                contenders[name] = prepare(model, feeds)
            except peers.Unavailable as reason:
                print(f"  {name}: {reason}")
        expected = contenders["onnxruntime CPU"]()
        for name, run in contenders.items():
            check(name, run(), expected)
        times = in_turns(contenders, rounds=9)
    for name, time in times.items():
        report(name, time * 1e3, unit=" ms")
    for name in filter(times.get, PEERS):
        report(f"Lahar's speed over {name}", times[name] / times["Lahar"], at_least=targets.get(name))
