"""ONNX's own node cases. `python -m tests.conformance` rewrites the table in docs/operators.md from a run of them."""

import warnings
from collections import Counter, defaultdict
from functools import cache

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

import lahar
from lahar.graphs.operators.arithmetic import ONNX_DTYPES
from lahar.graphs.operators.registry import OPERATORS
from tests.answers import ROOT
from tests.graphs.samples import scaling

PAGE, HEADING = ROOT / "docs/operators.md", "## What runs where\n"

# It counts cells past the padding in an average, which neither onnxruntime nor Lahar does.
DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"


@cache
def cases():
    with warnings.catch_warnings(action="ignore"):
        found = collect_testcases()
    return [
        case
        for case in found
        if all(node.domain in ("", "ai.onnx") and node.op_type != "Bernoulli" for node in case.model.graph.node)
        and all(
            x.type.tensor_type.elem_type in ONNX_DTYPES for x in (*case.model.graph.input, *case.model.graph.output)
        )
        and "_expanded" not in case.name
        and not (case.name.startswith("test_training_dropout") and "zero_ratio" not in case.name)
        and case.name != DISPUTED
    ]


def _array(given):
    return onnx.numpy_helper.to_array(given) if isinstance(given, onnx.TensorProto) else np.asarray(given)


def outcome(engine, case):
    """Where it ran: device, host or unsupported. Raises if the answer is wrong."""
    try:
        with engine.load(lahar.load(case.model)) as runner:
            for inputs, expected in case.data_sets:
                feeds = dict(zip((x.name for x in case.model.graph.input), map(_array, inputs), strict=True))
                for got, wanted in zip(runner.run(feeds).values(), map(_array, expected), strict=True):
                    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
                    if wanted.dtype.kind == "f":
                        np.testing.assert_allclose(got, wanted, rtol=case.rtol, atol=case.atol)
                    else:
                        np.testing.assert_array_equal(got, wanted)
            return "host" if runner.plan(feeds).host_layers else "device"
    except lahar.UnsupportedError:
        return "unsupported"


def table(outcomes):
    counts = defaultdict(Counter, {op: Counter() for domain, op in OPERATORS if not domain})
    for case in cases():
        counts[case.model.graph.node[-1].op_type][outcomes[case.name]] += 1
    total, kinds = Counter(outcomes.values()), ("device", "host", "unsupported")
    partial = {op: count for op, count in sorted(counts.items()) if count["host"] or count["unsupported"]}
    return "\n".join(
        [
            HEADING,
            f"Of {len(outcomes):,} node cases in onnx {onnx.__version__}, "
            f"{1 - total['unsupported'] / len(outcomes):.1%} are right, "
            f"{total['device'] / len(outcomes):.1%} run wholly on the device, and none is wrong.\n",
            "| Operator | Cases on the device | With the host | `UnsupportedError` |\n|---|---|---|---|",
            *(f"| {op} | {' | '.join(str(count[kind]) for kind in kinds)} |" for op, count in partial.items()),
            "\nThese run on the device, in all the node cases that they have (a few have none):\n",
            ", ".join(sorted(counts.keys() - partial.keys())) + ".\n",
        ]
    )


if __name__ == "__main__":
    with lahar.Runner(scaling(), "vulkan") as engine:
        text = table({case.name: outcome(engine, case) for case in cases()})
    PAGE.write_text(PAGE.read_text(encoding="utf-8").partition(HEADING)[0] + text, encoding="utf-8")
