"""Host time: what a run costs on AMD's real driver when the GPU takes no time at all. It is not a GPU's speed.

Nothing is computed there, so no answer can be checked. The tests check the same paths on drivers that do compute.
"""

import random
import statistics
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from unittest.mock import create_autospec, patch

import lahar
from benchmarks import llama_cpp, models, overheads, peers, smollm2, vendor_drivers
from benchmarks.conversations import Conversation
from benchmarks.plans import planning_with
from benchmarks.timing import Unavailable, in_turns, report, seconds
from lahar.scheduler.planning.planner import Planner
from lahar.scheduler.runtime import port_io
from lahar.workers.vulkan import backend

GPU = "rx7900"
TOKENS = 128


def measure(device):
    """The driver has to be there when a process starts, so the measuring is done by another."""
    print(f"host time, on the driver for {GPU} with no GPU behind it")
    command, environment = vendor_drivers.under(GPU, sys.executable, "-m", "benchmarks.host")
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            print(line, end="", flush=True)
    if process.returncode:
        raise SystemExit("the measuring of host time failed")


def back_to_back(work, times=20):
    """A run is so short that a single one would mostly measure how cold another contender has left the caches."""
    return lambda: [work() for _ in range(times)]


def warm_resnet():
    model, feeds = models.model("resnet50"), models.feeds("resnet50")
    with lahar.Runner(lahar.load(model), "vulkan") as runner:
        contenders = {"Lahar": partial(runner.run, feeds), "ncnn": peers.ncnn_vulkan(model, feeds)}
        times = in_turns({name: back_to_back(work) for name, work in contenders.items()}, 31)
    for name, taken in times.items():
        report(name, taken / 20 * 1e6, unit=" µs")
    report("Lahar's time over ncnn's", times["Lahar"] / times["ncnn"], at_most=1)


def unseen_lengths():
    lengths = random.Random(0).sample(range(1, 201), 200)
    with (
        planning_with(create_autospec(Planner.plan, side_effect=Planner.plan)) as plans,
        patch.object(backend, "record", side_effect=backend.record) as recordings,
        lahar.Runner(lahar.load(models.model("minilm")), "vulkan") as runner,
    ):
        runs = [partial(runner.run, models.feeds("minilm", length=length)) for length in lengths]
        unseen, seen = ([seconds(run) for run in runs] for _ in range(2))
        repeated = [min(seconds(run), seconds(run)) for run in runs]
    report("a length not seen before, the median", statistics.median(unseen) * 1e6, unit=" µs")
    report("the same, the mean, with the first run and all planning", statistics.mean(unseen) * 1e6, unit=" µs")
    report("a warm length, in the same order again", statistics.median(seen) * 1e6, unit=" µs")
    report("a warm length, straight after itself", statistics.median(repeated) * 1e6, unit=" µs")
    report("unseen over warm", statistics.median(unseen) / statistics.median(seen), at_most=1.5)
    report("unseen over straight after itself", statistics.median(unseen) / statistics.median(repeated))
    report("plans", plans.call_count, unit="")
    report(
        "recordings, less those that upload weights",
        sum(len(call.args[3][0].commands) > 1 for call in recordings.call_args_list),
        unit="",
    )


def many_layers():
    with (
        lahar.Runner(lahar.load(overheads.chain(10)), "vulkan") as few,
        few.load(lahar.load(overheads.chain(1000))) as many,
    ):
        runners = {"10 layers": few, "1,000 layers": many}
        times = in_turns({name: back_to_back(partial(x.run, overheads.FEEDS)) for name, x in runners.items()}, 101)
    for name, taken in times.items():
        report(name, taken / 20 * 1e6, unit=" µs")
    report("1,000 layers over 10", times["1,000 layers"] / times["10 layers"], at_most=1.2)


def tokens():
    """llama.cpp has a process of its own, so the turns are long. Each side's best counts, as noise only adds."""

    def lahars(conversation):
        for _ in range(2):  # As in llama-bench, the first pass warms up.
            conversation.reset()
            taken = statistics.mean(seconds(partial(conversation.run, [1])) for _ in range(TOKENS))
        return taken

    with ExitStack() as stack:
        contenders = {"peer": partial(llama_cpp.seconds_a_token, TOKENS, wrap=partial(vendor_drivers.under, GPU))}
        for export in ("int4", "optimum"):
            runner = stack.enter_context(lahar.Runner(lahar.load(smollm2.exported(export)), "vulkan"))
            contenders[export] = partial(lahars, Conversation(runner))
        rounds = [{name: measure() for name, measure in contenders.items()} for _ in range(7)]
    best = {name: min(each[name] for each in rounds) for name in contenders}
    report("llama.cpp, in 4 bits", (peer := best.pop("peer")) * 1e6, unit=" µs")
    for export, taken in best.items():
        report(f"Lahar, the {export} export", taken * 1e6, unit=" µs")
        report("that over llama.cpp's", taken / peer, at_most=1)


PARTS = {
    "a warm ResNet-50 through Runner.run": warm_resnet,
    "MiniLM at every length from 1 to 200, in random order": unseen_lengths,
    "a warm run of tiny layers": many_layers,
    f"a token of SmolLM2-135M, the mean of the first {TOKENS}": tokens,
}

if __name__ == "__main__":
    # The flags of index checks are garbage here like all else. They are still read, but not believed.
    port_io.any_check_failed = lambda *given, read=port_io.any_check_failed: read(*given) and False
    for title, part in PARTS.items():
        print(title, flush=True)
        try:
            part()
        except (ModuleNotFoundError, Unavailable) as reason:
            print(f"  left out: {reason}")
