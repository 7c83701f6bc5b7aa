"""What it costs to share weights between models, and to replace one in a model that is compiled."""

import os
import statistics
import tempfile
from functools import partial
from unittest.mock import patch

import numpy as np

import lahar
from benchmarks.timing import check, report, seconds
from lahar.graphs.model.parameters import with_parameters
from lahar.scheduler.memory import packing
from lahar.scheduler.runtime import compiler

LAYERS, WIDTH, ROUNDS = 48, 512, 5
"""A layer's weights take 1 MiB."""

X = np.random.default_rng(0).standard_normal((4, WIDTH), np.float32)


def matrix(seed):
    return np.random.default_rng(seed).standard_normal((WIDTH, WIDTH), np.float32) / np.float32(WIDTH)


def graph_of(matrices):
    b = lahar.GraphBuilder()
    x = b.input("x", "float32", ("rows", WIDTH))
    for number, weights in enumerate(matrices):
        x = b.Tanh(x @ b.constant(weights, f"w{number}")) + x
    return b.build({"y": x})


def run_and_check(runner, matrices):
    """Returns the seconds that the run took."""
    outputs, y = {}, X
    taken = seconds(lambda: outputs.update(runner.run({"x": X})))
    for weights in matrices:
        y = np.tanh(y @ weights) + y
    check("a model with shared or replaced weights", outputs["y"], y)
    return taken


def measure(device):
    print("shared and replaced weights")
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, LAHAR_CACHE=folder):
        _sharing(device)
        _replacing(device)


def _sharing(device):
    matrices = list(map(matrix, range(LAYERS)))
    with lahar.Runner(graph := graph_of(matrices), device) as first:
        run_and_check(first, matrices)
        one = first.memory().used
        for what, other in {"one graph": graph, "two graphs with equal weights": graph_of(matrices)}.items():
            with first.load(other) as second:
                run_and_check(second, matrices)
                report(f"memory of two runners of {what}, over one", first.memory().used / one, at_most=1.01)


def _replacing(device):
    """The other way is to load a graph with the new weight, on an engine that has the kernels but not the weights."""
    matrices = list(map(matrix, range(LAYERS)))
    graph, parameters = with_parameters(graph_of(matrices), [f"w{number}" for number in range(LAYERS)])
    replacing, loading, compiled, repacked = [], [], 0, 0
    with lahar.Runner(graph, device) as runner:
        run_and_check(runner, matrices)
        for number in range(ROUNDS):
            matrices[number] = matrix(LAYERS + number)
            with (
                patch.object(compiler, "CompiledProgram", wraps=compiler.CompiledProgram) as programs,
                patch.object(packing, "pack", wraps=packing.pack) as packs,
            ):
                copying = seconds(partial(parameters[f"w{number}"].replace, matrices[number]))
                replacing.append(copying + run_and_check(runner, matrices))
            compiled += programs.call_count
            repacked += sum(call.args[1].nbytes for call in packs.call_args_list)
            with runner.load(graph_of(matrices)) as afresh:
                loading.append(run_and_check(afresh, matrices))
    report(f"replacing one of {LAYERS} weights: programs compiled", compiled, at_most=0, unit="")
    report("bytes repacked, over that weight's", repacked / ROUNDS / matrices[0].nbytes, at_most=1)
    report("replacing it and running once", 1e3 * statistics.median(replacing), unit=" ms")
    report("compiling again, over that", statistics.median(loading) / statistics.median(replacing), at_least=5)
