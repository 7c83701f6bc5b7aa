"""No entry of PyTorch's own table of operators is wrong. opinfo.py prints the rates that the manual gives."""

import pytest
import torch

from lahar.graphs.formats.aten.decompositions import decompositions
from lahar.graphs.formats.aten.registry import COMPLEX_LOWERINGS, LOWERINGS, aten
from tests.api.torch import opinfo

pytestmark = pytest.mark.no_device

SHARDS = 60


def test_every_forward_operator_of_core_aten_has_a_meaning():
    """A `sym_` operator is arithmetic on sizes. No functional graph has one that writes, or that PyTorch composes."""
    names = (x.removeprefix("aten::").partition(".") for x in torch._C._dispatch_get_all_op_names() if "aten::" in x)
    core = [
        x for name, _, form in names if torch.Tag.core in (x := getattr(getattr(aten, name), form or "default")).tags
    ]
    forward = [x for x in core if "backward" not in str(x) and "sym_" not in str(x) and not x._schema.is_mutable]
    known = {*LOWERINGS, *COMPLEX_LOWERINGS, *decompositions(keep_random=False)}
    assert len(forward) > 150
    assert [x for x in forward if x not in known and not x._can_decompose()] == []


def verdicts(names, *arguments):
    found = {name: opinfo.judge(name, {"device": "vulkan"}, *arguments) for name in names}
    assert not [f"{name}: {detail}" for name, (kind, detail) in found.items() if kind == "wrong"]
    return ["right" if kind == "right with no device" else kind for kind, _ in found.values()]


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_sample_of_the_table_is_mostly_right_and_never_wrong(dynamic):
    kinds = verdicts(list(opinfo.entries())[dynamic :: 149 if dynamic else 73], 2, dynamic)
    assert kinds.count("right") > 0.7 * len(kinds)


@pytest.mark.slow
@pytest.mark.parametrize("shard", range(SHARDS))
def test_no_entry_is_wrong(shard):
    assert "right" in verdicts(list(opinfo.entries())[shard::SHARDS])
