"""Times contenders in turns, since a shared machine's speed drifts, and reports figures against their targets."""

import platform
import re
import statistics
import time
from pathlib import Path

import numpy as np

TOOLS = Path(__file__).parent.parent / ".dev"
"""Where the programs and models that are fetched or made for the benchmarks are kept."""


class Unavailable(Exception):
    """This peer cannot run this model on this machine."""


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def in_turns(contenders, rounds):
    """The median time of each."""
    times = [[seconds(work) for work in contenders.values()] for _ in range(rounds)]
    return dict(zip(contenders, map(statistics.median, zip(*times, strict=True)), strict=True))


def check(name, answer, expected, tolerance=1e-3):
    error = np.abs(np.reshape(answer, expected.shape) - expected).max() / np.abs(expected).max()
    if not error <= tolerance:
        raise SystemExit(f"{name} is wrong: it differs by {error:.2g} of the largest value")


def report(what, figure, *, at_least=None, at_most=None, unit="×"):
    target = ""
    if at_least or at_most is not None:
        met = figure >= at_least if at_least else figure <= at_most
        target = f"   target {'≥' if at_least else '≤'} {at_least or at_most:g}{unit}: {'met' if met else 'MISSED'}"
    print(f"  {what:<58}{figure:>10,.{3 if figure < 0.1 else 2 if figure < 100 else 0}f}{unit}{target}", flush=True)


def processor():
    listing = Path("/proc/cpuinfo")
    named = listing.exists() and re.search(r"model name\s*: (.*)", listing.read_text())
    return named[1] if named else platform.processor()
