"""ONNX's own node cases. `python -m tests.conformance` rewrites the table in docs/operators.md from a run of them."""

import copy
import pickle
import warnings
from collections import Counter, defaultdict
from functools import cache

import numpy as np
import onnx
import onnxruntime
from onnx.backend.test.case.node import collect_testcases

import lahar
from lahar.graphs.cache.atomic import replacing
from lahar.graphs.ir.dtypes import BFLOAT16, NARROW
from lahar.graphs.operators.arithmetic import ONNX_DTYPES
from lahar.graphs.operators.registry import OPERATORS
from tests.answers import ROOT, onnxruntime_outputs
from tests.graphs.samples import scaling

PAGE, HEADING = ROOT / "docs/operators.md", "## What runs where\n"
FLOAT = onnx.TensorProto.FLOAT

DISPUTED = {
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",  # It counts cells past the padding.
    "test_dft_inverse",  # These two demand NumPy's own rounding error, 1.9e-7, where the exact answer is 0.
    "test_dft_inverse_opset19",
}
"""Neither onnxruntime nor Lahar gives what these cases expect."""

COLUMNS = {"device": "On the device", "host": "With the host", "unsupported": "Refused", "uncompared": "Not compared"}


@cache
def every_case():
    """All but the `_expanded` twins, which repeat a case with its operator spelled out in simpler ones."""
    kept = ROOT / ".dev" / f"node-cases-onnx-{onnx.__version__}-numpy-{np.__version__}.pickle"
    if not kept.exists():  # onnx computes every expected output anew, which takes a quarter of a minute.
        kept.parent.mkdir(exist_ok=True)
        with warnings.catch_warnings(action="ignore"), replacing(kept) as file:
            pickle.dump([case for case in collect_testcases() if "_expanded" not in case.name], file)
    return pickle.loads(kept.read_bytes())


def is_comparable(case):
    """The expected outputs of a random operator are one draw from NumPy's generator."""
    is_random = case.name.startswith("test_training_dropout") and "zero_ratio" not in case.name
    return not (is_random or case.model.graph.node[-1].op_type == "Bernoulli" or case.name in DISPUTED)


@cache
def cases():
    """Those in the default domain whose inputs and outputs are of Lahar's types."""
    return [
        case
        for case in filter(is_comparable, every_case())
        if all(node.domain in ("", "ai.onnx") for node in case.model.graph.node)
        and all(
            x.type.tensor_type.elem_type in ONNX_DTYPES for x in (*case.model.graph.input, *case.model.graph.output)
        )
    ]


def _array(given):
    if given is None or isinstance(given, list):
        return given and list(map(_array, given))
    return onnx.numpy_helper.to_array(given) if isinstance(given, onnx.TensorProto) else np.asarray(given)


def _assert_right(case, got, wanted):
    if wanted is None or isinstance(wanted, list):
        assert type(got) is type(wanted)
        for pair in zip(got or (), wanted or (), strict=True):
            _assert_right(case, *pair)
    elif wanted.dtype in NARROW:  # ONNX's own runner allows bfloat16 two units in the last place.
        assert got.dtype == wanted.dtype
        rtol = max(case.rtol, 2**-6) if wanted.dtype == BFLOAT16 else case.rtol
        np.testing.assert_allclose(got.astype("f4"), wanted.astype("f4"), rtol=rtol, atol=case.atol, strict=True)
    elif wanted.dtype.kind in "fc":
        np.testing.assert_allclose(got, wanted, rtol=case.rtol, atol=case.atol, strict=True)
    else:
        np.testing.assert_array_equal(got, wanted, strict=wanted.dtype.kind not in "OU")


def outcome(engine, case):
    """One of `COLUMNS`. Raises if the answer is wrong."""
    if not is_comparable(case):
        return "uncompared"
    try:
        with engine.load(lahar.load(case.model)) as runner:
            for inputs, expected in case.data_sets:
                feeds = dict(zip((x.name for x in case.model.graph.input), map(_array, inputs), strict=True))
                for got, wanted in zip(runner.run(feeds).values(), map(_array, expected), strict=True):
                    _assert_right(case, got, wanted)
            return "host" if runner.plan(feeds).host_layers else "device"
    except lahar.UnsupportedError:
        return "unsupported"


def _numpy_lacks(array):
    return isinstance(array, np.ndarray) and array.dtype.type.__module__ == "ml_dtypes"


def _assert_onnxruntime_right(case, inputs, expected):
    """Its Python API cannot pass types such as bfloat16, so those go in as initializers and come out cast to float."""
    model, feeds, expected = copy.deepcopy(case.model), {}, list(map(_array, expected))
    for entry, array in zip(case.model.graph.input, map(_array, inputs), strict=True):
        if _numpy_lacks(array):
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, entry.name))
        else:
            feeds[entry.name] = array
    for place, entry in enumerate(model.graph.output):
        if _numpy_lacks(expected[place]):
            model.graph.node.append(onnx.helper.make_node("Cast", [entry.name], [f"{entry.name}/float"], to=FLOAT))
            entry.name, entry.type.tensor_type.elem_type = f"{entry.name}/float", FLOAT
    for got, wanted in zip(onnxruntime_outputs(model, feeds).values(), expected, strict=True):
        _assert_right(case, got.astype(wanted.dtype) if _numpy_lacks(wanted) else got, wanted)


def onnxruntime_outcome(case):
    if not is_comparable(case):
        return "uncompared"
    try:
        for inputs, expected in case.data_sets:
            _assert_onnxruntime_right(case, inputs, expected)
    except AssertionError:
        return "different"
    except Exception:  # Its errors have no base class in common.
        return "unsupported"
    return "right"


def comparison():
    """onnxruntime's count. The tests do not check it, since they do not fix onnxruntime's version."""
    outcomes, newest = list(map(onnxruntime_outcome, every_case())), onnx.defs.onnx_opset_version()
    counts = Counter(outcomes)
    too_new = sum(
        result == "unsupported" and any(opset.version == newest for opset in case.model.opset_import)
        for case, result in zip(every_case(), outcomes, strict=True)
    )
    return (
        f"onnx {onnx.__version__} has {counts.total():,} node cases, not counting their `_expanded` twins.\n"
        f"onnxruntime {onnxruntime.__version__} on the CPU gets {counts['right']:,} right "
        f"({counts['right'] / counts.total():.1%}), refuses {counts['unsupported']} ({too_new} of them in opset "
        f"{newest}), and is outside the case's tolerance in {counts['different']}.\n"
    )


def table(outcomes):
    present = {op for domain, op in OPERATORS if domain in ("", "ai.onnx.preview")} | {"Constant"}
    counts = defaultdict(Counter, {op: Counter() for op in present})
    for case in every_case():
        counts[case.model.graph.node[-1].op_type][outcomes[case.name]] += 1
    total = Counter(outcomes.values())
    right = total["device"] + total["host"]
    absent = {op: count for op, count in sorted(counts.items()) if op not in present}
    whole = sorted(op for op, count in counts.items() if count.total() == count["device"])
    partial = {op: count for op, count in sorted(counts.items()) if op not in absent and op not in whole}
    return "\n".join(
        [
            f"Lahar gets {right:,} right ({right / total.total():.1%}), {total['device']:,} of them wholly on the "
            f"device. It refuses {total['unsupported']} with `UnsupportedError`, and gets none wrong.",
            f"For both, {total['uncompared']} are not compared and count as not right: those that draw random numbers, "
            "and three with which both disagree: an AveragePool that counts cells past its padding, and two inverse "
            "DFTs that expect a rounding error where the answer is 0.\n",
            f"| Operator | {' | '.join(COLUMNS.values())} |\n|---|{'---|' * len(COLUMNS)}",
            *(f"| {op} | {' | '.join(str(count[kind]) for kind in COLUMNS)} |" for op, count in partial.items()),
            "\nThese operators are missing, with so many cases:\n",
            ", ".join(f"{op} ({count.total()})" for op, count in absent.items()) + ".",
            "\nThese run on the device, in all the node cases that they have (a few have none):\n",
            ", ".join(whole) + ".\n",
        ]
    )


if __name__ == "__main__":
    with lahar.Runner(scaling(), "vulkan") as engine:
        text = table({case.name: outcome(engine, case) for case in every_case()})
    start = PAGE.read_text(encoding="utf-8").partition(HEADING)[0]
    PAGE.write_text(f"{start}{HEADING}\n{comparison()}{text}", encoding="utf-8")
