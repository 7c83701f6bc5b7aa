from collections import Counter

import onnx
import pytest

from lahar.workers.vendors import WIDTHS
from tests import conformance


@pytest.mark.validation
@pytest.mark.parametrize(("load", "first"), [("vulkan", 0), ("discrete", 3), ("minimal", 6)], indirect=["load"])
def test_a_sample_of_the_node_cases_is_right_on_each_target(load, first, shared_runners):
    outcomes = Counter(conformance.outcome(shared_runners(load.kind), case) for case in conformance.cases()[first::12])
    assert outcomes["device"] > 0.8 * outcomes.total()


@pytest.mark.no_device
def test_no_node_case_of_onnx_is_wrong_and_nearly_all_run_on_the_device(shared_runners):
    outcomes = {}
    for case in conformance.cases():
        try:
            outcomes[case.name] = conformance.outcome(shared_runners("vulkan"), case)
        except Exception as error:
            outcomes[case.name] = f"wrong: {error}"
    assert {name: outcome for name, outcome in outcomes.items() if outcome.startswith("wrong")} == {}
    counts = Counter(outcomes.values())
    assert len(outcomes) >= 1342
    assert counts["device"] + counts["host"] >= 0.95 * len(outcomes)
    assert counts["device"] >= 0.85 * len(outcomes)
    if shared_runners("vulkan")._thread.engine._crew.target.widths == tuple(WIDTHS):  # The table is for such a device.
        page = conformance.PAGE.read_text(encoding="utf-8")
        assert page.endswith(conformance.table(outcomes)), (
            f"run `python -m tests.conformance` for onnx {onnx.__version__}"
        )
