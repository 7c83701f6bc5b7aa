"""A weight is never served stale, is uploaded only when it has changed, and is freed with its module."""

import copy
import ctypes
import gc
import weakref

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

from lahar._torch import weights
from tests.api.torch.compiling import compiled

pytestmark = pytest.mark.no_device

N = 48
"""A matrix of this size has a snapshot, and its bias is compared."""
X = torch.linspace(-0.1, 0.1, 3 * N).reshape(3, N)


def owned(folder):
    return nn.Linear(N, N)


def from_numpy(folder):
    layer = nn.Linear(N, N)
    layer.weight = nn.Parameter(torch.from_numpy(layer.weight.detach().numpy().copy()))
    return layer


def from_safetensors(folder):
    safetensors.torch.save_model(layer := nn.Linear(N, N), folder / "layer.safetensors")
    layer.load_state_dict(safetensors.torch.load_file(folder / "layer.safetensors"), assign=True)
    return layer


def shared(folder):
    return nn.Linear(N, N).share_memory()


def write_and_mark_again(layer):
    layer.weight.data.add_(1)
    layer.clone = torch._lazy_clone(layer.weight.detach())


WRITES = [
    lambda layer: layer.weight.add_(1),
    lambda layer: layer.weight.data.mul_(2),
    lambda layer: layer.weight.data[3].fill_(0.5),
    lambda layer: layer.weight.detach().numpy().__setitem__((5, 7), 9),
    lambda layer: np.from_dlpack(layer.weight.detach()).__setitem__((5, 8), -9),
    lambda layer: ctypes.memset(layer.weight.data_ptr(), 0, 4),
    lambda layer: layer.load_state_dict(nn.Linear(N, N).state_dict()),
    lambda layer: setattr(layer.weight, "data", layer.weight.data.t()),
    lambda layer: setattr(layer.weight, "data", torch.randn(N, N)),
    write_and_mark_again,
    lambda layer: layer.bias.data[-1].add_(1),
    lambda layer: setattr(layer, "weight", nn.Parameter(torch.randn(N, N))),
    lambda layer: layer.weight.data[0].fill_(torch.nan),
]


@pytest.mark.parametrize("make", [owned, from_numpy, from_safetensors, shared])
def test_every_kind_of_write_is_seen_and_nothing_else_is_uploaded(make, tmp_path, packed):
    fast = compiled(layer := make(tmp_path))
    fast(X)
    for write in WRITES:
        packed.clear()
        write(layer)
        assert_close(fast(X), layer(X), equal_nan=True)
        assert packed
        packed.clear()
        layer.weight.data_ptr()  # This asks for the right to write, and writes nothing.
        assert_close(fast(X), layer(X), equal_nan=True)
        assert not packed


@pytest.mark.parametrize("make", [owned, from_safetensors])
@pytest.mark.parametrize("export", [torch.Tensor.numpy, np.from_dlpack])
@pytest.mark.parametrize("detach", [torch.Tensor.detach, lambda x: x.requires_grad_(False)])
def test_a_write_through_an_array_from_before_the_first_call_is_seen(make, export, detach, tmp_path):
    layer = make(tmp_path)
    array = export(detach(layer.weight))
    fast = compiled(layer)
    for number in range(3):
        array[number, 0] = 50
        assert layer.weight[number, 0] == 50
        assert_close(fast(X), layer(X))


def test_a_write_to_the_array_that_a_weight_was_made_from_is_seen(tmp_path):
    np.save(tmp_path / "weight.npy", np.eye(N, dtype=np.float32))
    for array in np.eye(N, dtype=np.float32), np.load(tmp_path / "weight.npy", mmap_mode="c"):
        layer = nn.Linear(N, N, bias=False)
        layer.weight = nn.Parameter(torch.from_numpy(array))
        assert_close(compiled(layer)(X), X)
        array *= 2
        assert_close(compiled(layer)(X), 2 * X)


@pytest.mark.parametrize("make", [owned, from_safetensors])
def test_a_warm_call_reads_no_weight(make, tmp_path, monkeypatch):
    fast = compiled(layer := make(tmp_path))
    fast(X)
    monkeypatch.delattr(weights.Weight, "refresh")
    assert_close(layer(X), fast(X))


def test_modules_of_one_class_keep_their_own_weights_on_the_device(packed):
    first, second = nn.Linear(N, N), nn.Linear(N, N)
    for _ in range(2):
        packed.clear()
        assert_close([compiled(x)(X) for x in (first, second)], [first(X), second(X)])
    assert not packed


class Counter(nn.Module):
    def __init__(self, in_place):
        super().__init__()
        self.in_place, self.scale = in_place, nn.Parameter(torch.tensor(2.0))
        self.register_buffer("total", torch.zeros(N))

    def forward(self, x):
        self.total = self.total.add_(x) if self.in_place else self.total + x
        return self.total * self.scale


@pytest.mark.parametrize("in_place", [True, False])
def test_a_buffer_is_updated_and_can_be_bound_anew_without_compiling_each_time(in_place, traces, cache):
    ours, theirs = Counter(in_place), Counter(in_place)
    fast = compiled(ours)
    for turn in range(8):
        if turn == 5:
            ours.total, theirs.total = torch.zeros(N), torch.zeros(N)
        assert_close((fast(X[0]), ours.total), (theirs(X[0]), theirs.total))
    assert len(traces) <= 2


def test_a_small_buffer_can_be_resized_after_a_call():
    layer = nn.Identity()
    layer.register_buffer("table", torch.ones(2))
    fast = compiled(lambda x: x + layer.table.sum())
    assert fast(X[0, 0]) == X[0, 0] + 2
    layer.table.resize_(100).fill_(3)
    assert fast(X[0, 0]) == X[0, 0] + 300


def test_a_batch_norm_in_training_updates_the_statistics_that_it_then_uses():
    ours = nn.BatchNorm1d(N)
    theirs, fast = copy.deepcopy(ours), compiled(ours)
    for training in (False, True, False, True, False):
        ours.train(training), theirs.train(training)
        assert_close((fast(X), ours.state_dict()), (theirs(X), theirs.state_dict()))


def test_the_graphs_of_a_module_share_its_weights_and_deleting_it_frees_them(own_engine):
    options, memory = own_engine
    layer, size = nn.Linear(1024, 1024), 4 << 20
    fast = compiled(layer, **options)
    for rows in (5, 1, 40):
        fast(torch.ones(rows, 1024))
    assert size <= memory().used < 1.1 * size
    assert fast.half()(torch.ones(1, 1024).half()).dtype == torch.half
    assert memory().used < 0.6 * size
    del fast, layer
    assert memory().total == 0


def test_a_reset_frees_the_copies_of_a_living_modules_weights(own_engine):
    options, memory = own_engine
    layer = nn.Linear(N, N).share_memory()
    compiled(layer, **options)(X)
    kept = weakref.ref(weights._weights[id(layer.weight)].parameter.now.contents)
    torch.compiler.reset()
    assert memory().total == 0
    gc.collect()
    assert kept() is None
