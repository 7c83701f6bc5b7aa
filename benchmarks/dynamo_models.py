"""Dynamo's exports of small encoders and diffusion models, beside onnxruntime's CPU path."""

from functools import partial

import numpy as np

import lahar
from benchmarks import exports, peers
from benchmarks.timing import Unavailable, check, in_turns, report
from lahar._runner import with_model
from lahar.scheduler.model import plans_of

OVER_NATIVE = {"modernbert": 1.5, "convnextv2": 1.5, "unet": 1.5, "vae": None}


def examples(folder):
    """The feeds at each size that was saved, with eager PyTorch's output for them."""
    saved = (dict(np.load(path)) for path in sorted(folder.glob("eager*.npz")))
    return [(feeds, feeds.pop("output")) for feeds in saved]


def kernels(runner, feeds):
    """The SPIR-V of all the kernels that a run takes."""
    plans, _ = with_model(runner, lambda model: plans_of(model, feeds))
    commands = (command for plan in plans for segment in plan.segments for command in segment.commands)
    return {command.kernel.spirv for command in commands if hasattr(command, "kernel")}


def measure(device):
    for name, most in OVER_NATIVE.items():
        try:
            folder = exports.folder(f"dynamo/{name}")
        except Unavailable as reason:
            print(f"{name} is left out: {reason}")
            continue
        print(f"{name}, with random weights")
        (feeds, expected), *others = examples(folder)
        session = peers.cpu_session(folder / "model.onnx")
        with lahar.Runner(lahar.load(folder / "model.onnx"), device) as runner:
            check("Lahar", runner.run(feeds)["output"], expected)
            check("onnxruntime CPU", session.run(None, feeds)[0], expected)
            times = in_turns(
                {"Lahar": partial(runner.run, feeds), "onnxruntime CPU": partial(session.run, None, feeds)}, rounds=21
            )
            new = set().union(*(kernels(runner, own) for own, _ in others)) - kernels(runner, feeds)
        for contender, time in times.items():
            report(contender, time * 1e3, unit=" ms")
        report("Lahar's time over onnxruntime CPU", times["Lahar"] / times["onnxruntime CPU"], at_most=most)
        report(f"kernels compiled for {len(others)} other sizes", len(new), at_most=0, unit="")
