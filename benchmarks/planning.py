"""How tightly arenas are packed, and what an unseen shape costs."""

import statistics
from functools import partial

import lahar
from benchmarks import models
from benchmarks.timing import report, seconds


def measure(device):
    print("arena over the most that is alive at once")
    for name in ("resnet18", "resnet50", "minilm"):
        with lahar.Runner(lahar.load(models.model(name)), device) as runner:
            for batch in (1, 8):
                plan = runner.plan(models.feeds(name, batch))
                what = (
                    f"{name}, batch {batch} ({plan.arena_bytes / 2**20:.1f} of {plan.unshared_bytes / 2**20:.0f} MiB)"
                )
                report(what, plan.arena_bytes / plan.peak_live_bytes, at_most=1.05)

    print("an unseen MiniLM length")
    with lahar.Runner(lahar.load(models.model("minilm")), device) as runner:
        warm = partial(runner.run, models.feeds("minilm"))
        warm()
        shapes = [models.feeds("minilm", length=length) for length in range(100, 127)]
        plans, runs = zip(*[(seconds(partial(runner.plan, feeds)), seconds(warm)) for feeds in shapes], strict=True)
    report("planning", statistics.median(plans) * 1e3, unit=" ms")
    report("planning over a warm run of 128 tokens", statistics.median(plans) / statistics.median(runs), at_most=0.2)
