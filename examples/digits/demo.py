"""Reads handwritten digits that the network has never seen: at once, as a stream, and beside a second graph."""

import time

import numpy as np
from train import MODEL, digits

import lahar


def timed(work):
    work()  # The first time compiles.
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def blurred(classifier):
    """The same network behind a blur."""
    b = lahar.GraphBuilder()
    images = b.Unsqueeze(b.input("images", "float32", ("batch", 8, 8)), [1])
    blur = np.float32([[[[0, 1, 0], [1, 6, 1], [0, 1, 0]]]]) / 10
    return b.build(b.call(classifier, {"images": b.Squeeze(b.Conv(images, blur, pads=[1] * 4), [1])}))


images, labels = digits(held_out=True)
feeds, graph = {"images": images}, lahar.load(MODEL)


def accuracy(probabilities):
    return f"{np.mean(probabilities.argmax(1) == labels):.1%}"


with lahar.Runner(graph) as runner, runner.load(blurred(graph)) as second:
    outputs, seconds = timed(lambda: runner.run(feeds))
    print(f"device      {runner.device}")
    print(f"accuracy    {accuracy(outputs['probabilities'])} of {len(labels)} held-out digits")
    print(f"speed       {seconds * 1e3:.1f} ms for all of them, {len(labels) / seconds:,.0f} a second")

    plan = runner.plan(feeds)
    print(
        f"memory      {plan.arena_bytes:,} bytes, where keeping every tensor would take {plan.unshared_bytes:,}: "
        f"disposal saved {1 - plan.arena_bytes / plan.unshared_bytes:.0%}"
    )

    results, seconds = timed(lambda: list(runner.stream({"images": image[None]} for image in images)))
    streamed = np.concatenate([result["probabilities"] for result in results])
    print(f"stream      {len(labels) / seconds:,.0f} single images a second, {accuracy(streamed)} right")

    sharp, blurry = (future.result()["probabilities"] for future in [runner.submit(feeds), second.submit(feeds)])
    print(f"two graphs  at once on one engine: {accuracy(sharp)} right as they are, {accuracy(blurry)} blurred")
