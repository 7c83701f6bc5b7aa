from collections import Counter

import onnx
import pytest

from lahar.workers.vulkan.vendors import WIDTHS
from tests import conformance


def outcomes_of(engine, cases):
    outcomes = {}
    for case in cases:
        try:
            outcomes[case.name] = conformance.outcome(engine, case)
        except Exception as error:
            outcomes[case.name] = f"wrong: {error}"
    assert {name: outcome for name, outcome in outcomes.items() if outcome.startswith("wrong")} == {}
    return outcomes


@pytest.mark.no_device
def test_no_node_case_of_onnx_is_wrong_on_the_host_and_the_manual_has_the_count(shared_runners):
    """An operator is the same function on every device, so this tries them all without compiling a kernel."""
    counts = Counter(outcomes_of(shared_runners("host"), conformance.every_case()).values())
    assert f"Lahar gets {counts['device'] + counts['host']:,} right" in conformance.PAGE.read_text(encoding="utf-8")


@pytest.mark.validation
@pytest.mark.parametrize(("load", "first"), [("vulkan", 0), ("discrete", 8), ("minimal", 16)], indirect=["load"])
def test_a_sample_of_the_node_cases_is_right_on_each_target(load, first, shared_runners):
    outcomes = Counter(outcomes_of(shared_runners(load.kind), conformance.cases()[first::24]).values())
    assert outcomes["device"] > 0.8 * outcomes.total()


@pytest.mark.slow
@pytest.mark.no_device
def test_no_node_case_of_onnx_is_wrong_and_nearly_all_run_on_the_device(shared_runners):
    outcomes = outcomes_of(engine := shared_runners("vulkan"), conformance.every_case())
    counts = Counter(outcomes[case.name] for case in conformance.cases())
    assert counts.total() >= 1342
    assert counts["device"] + counts["host"] >= 0.95 * counts.total()
    assert counts["device"] >= 0.85 * counts.total()
    if engine._thread.engine._devices[0].backend.target.widths != tuple(WIDTHS):
        pytest.skip("the cases are right, but the manual's table is for a device with types of every width")
    page = conformance.PAGE.read_text(encoding="utf-8")
    assert page.endswith(conformance.table(outcomes)), f"run `python -m tests.conformance` for onnx {onnx.__version__}"
