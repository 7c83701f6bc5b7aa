"""`lahar bench` with no model, with its work cut down to a few seconds."""

import json
import re

import pytest

from lahar._cli import sample_graphs
from lahar._cli.bench import decoder, rates, report
from lahar.graphs.ir.primitives import MatMul

pytestmark = pytest.mark.no_device

MEASURED = [*(f"matmul rate, {kind}" for kind in ("fp32", "fp16", "int8", "4-bit")), *report.RATES]


@pytest.fixture
def _brief(monkeypatch):
    monkeypatch.setattr(report, "samples", lambda: [("GEMV", sample_graphs.matmul(1, 64))])
    for name, value in {"LONG_ENOUGH": 0, "SIDES": (64,), "MEBIBYTES": (1,)}.items():
        monkeypatch.setattr(rates, name, value)
    for name, value in {"LAYERS": 1, "VOCABULARY": 64}.items():
        monkeypatch.setattr(decoder, name, value)


@pytest.mark.usefixtures("_brief")
def test_with_no_model_a_device_is_checked_and_measured(command_line):
    process = command_line("bench", "--json")
    rows = json.loads(process.stdout)
    assert not process.returncode and rows["GEMV, fp32"] == "agrees with the host"
    assert all(re.match(r"[\d,.]+ (GFLOP/s|GOP/s|GB/s|and|µs|ms)", rows[name]) for name in MEASURED), rows


@pytest.mark.usefixtures("_brief")
def test_a_wrong_kernel_is_named_and_a_wrong_answer_gets_no_rate(command_line, monkeypatch):
    evaluate = MatMul.evaluate
    monkeypatch.setattr(MatMul, "evaluate", lambda *arguments: 2 * evaluate(*arguments))
    process = command_line("bench", "--report")
    assert process.returncode == 1 and re.search(r"\| GEMV, fp32 +\| FAILED: step \d+ \(kernel \w+", process.stdout)
    wrong = re.findall(r"\| (.*?) +\| FAILED: the answer differs", process.stdout)
    assert wrong == [*MEASURED[:4], "a token, 135M, 4-bit"]


@pytest.mark.slow
def test_the_whole_report_passes(command_line):
    process = command_line("bench")
    assert not process.returncode and "FAILED" not in process.stdout and "not tried" not in process.stdout


def test_the_host_is_not_compared_with_itself(command_line):
    process = command_line("bench", "--device", "host")
    assert process.returncode == 1 and "or give a model" in process.stderr
