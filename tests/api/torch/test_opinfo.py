"""No entry of PyTorch's own table of operators is wrong. opinfo.py prints the rates that the manual gives."""

import pytest

from tests.api.torch import opinfo

pytestmark = pytest.mark.no_device

SHARDS = 60


def verdicts(names, *arguments):
    found = {name: opinfo.judge(name, {"device": "vulkan"}, *arguments) for name in names}
    assert not [f"{name}: {detail}" for name, (kind, detail) in found.items() if kind == "wrong"]
    return [kind for kind, _ in found.values()]


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_sample_of_the_table_is_mostly_right_and_never_wrong(dynamic):
    kinds = verdicts(list(opinfo.entries())[dynamic :: 61 if dynamic else 23], 2, dynamic)
    assert kinds.count("right") > 0.7 * len(kinds)


@pytest.mark.slow
@pytest.mark.parametrize("shard", range(SHARDS))
def test_no_entry_is_wrong(shard):
    assert "right" in verdicts(list(opinfo.entries())[shard::SHARDS])
