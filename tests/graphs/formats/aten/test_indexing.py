import pytest
import torch
from torch.nn import functional

import lahar
from tests.api.torch.compiling import compiled
from tests.graphs.formats.aten.moving import EVERY_TYPE, assert_lowered_as_eager, devices, sample, types


def indexed(x, source, i):
    """`i` has repeats, and `source` has a row for each of its elements."""
    spread, column = i[:, None, None].expand(-1, 2, 3), (i - 3)[:, None]
    return {
        "index": (x[column, :, i], x[:, column, i.int()], x[..., -1 - i], x.take(column)),
        "gather": (x.gather(0, spread), x.index_select(1, i), functional.embedding(column + 3, x[0])),
        "index_put": (x.index_put([i], source), x.index_put([column, i], source[0, 0], accumulate=True)),
        "apart": torch.ops.aten.index_put(x, [column, None, i], source[0, :, 0]),
        "rows": (x.index_copy(0, i, source), x.index_add(0, i, source), x.index_fill(2, i - 3, 1)),
        "scatter": (x.scatter(0, spread, source), x.scatter_add(0, spread, source), x.scatter(0, spread, 1)),
        "parts": (x.slice_scatter(x[:, :1], 1, -1), x.select_scatter(x[0], 0, -1)),
        "diagonal": x.diagonal_scatter(x.flip(0).diagonal(1, 2, 0), 1, 2, 0),
        "masks": (x.index_put([x[..., 0] == 1], source[0, 0, 0]), x.masked_scatter(x[0] == 1, x.flip(1))),
    }


def operands(dtype, *shape):
    index = torch.tensor([2, 0, 2, 1, 2, 0, 0][: shape[0] + 2])
    return sample(dtype, *shape), sample(dtype, len(index), *shape[1:]), index


@devices
def test_indexing_follows_sizes_that_change(device):
    calls = operands(torch.float32, 3, 4, 6), operands(torch.float32, 4, 7, 5)
    assert_lowered_as_eager(indexed, *calls, dynamic=True, device=device)


@pytest.mark.slow
@types(*EVERY_TYPE)
def test_indexing_takes_every_type(dtype):
    assert_lowered_as_eager(indexed, operands(dtype, 3, 4, 6))


@types(*EVERY_TYPE[:-1])
def test_scatters_reduce_repeated_indices(dtype):
    def function(x, source, i):
        ways = [(way, own) for way in ("sum", "prod", "mean", "amax", "amin") for own in (True, False)]
        spread = i[:, None].expand(-1, 4)
        return {way: x.scatter_reduce(0, spread, source, way[0], include_self=way[1]) for way in ways}

    x, source, i = operands(dtype, 4, 4)
    assert_lowered_as_eager(function, (x, -source if dtype.is_signed else source, i))


def test_indexing_takes_empty_and_scalar_tensors():
    def function(x, scalar, zero, none):
        read = scalar.gather(0, zero), scalar.index_select(0, zero[None]), x[none], x[0].gather(0, zero), x[:0, none]
        written = scalar.index_add(0, zero, scalar), scalar.scatter(0, zero, 5), x.index_copy(0, none, x[:0])
        counted = scalar.nonzero(), x[:0].nonzero(), none.repeat_interleave(none), scalar.nonzero_static(size=2)
        return read, written, counted, x.index_put([none], scalar), x.masked_scatter(x > 9, x[:0])

    arguments = torch.ones(2, 3), torch.tensor(2.0), torch.tensor(0), torch.zeros(0, dtype=torch.int64)
    assert_lowered_as_eager(function, arguments, device="host")


@devices
def test_the_data_may_decide_how_many_elements_there_are(device):
    def function(x, counts):
        mask = x > 0
        selected = x[mask], x[:, mask[0]], x.masked_select(mask[0]), x.nonzero(), x.nonzero_static(size=5)
        return selected, x.index_put([mask], x[mask] * 2), x.repeat_interleave(counts, 0), x.new_ones(counts[0].item())

    calls = [(torch.randn(3, 4).relu() * n, torch.tensor([n, 0, 2])) for n in (1, 0, 3)]
    assert_lowered_as_eager(function, *calls, device=device)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bags_may_be_empty_or_padded(mode):
    def function(table, indices, offsets):
        bags = functional.embedding_bag(indices, table, offsets, mode=mode, padding_idx=1)
        return bags, functional.embedding_bag(indices.view(2, 3), table, mode=mode)

    indices, offsets = torch.tensor([3, 1, 0, 1, 2, 2]), torch.tensor([0, 0, 3, 4, 6])
    table = torch.randn(4, 3)
    table[3, 0] = table[0, 1] = torch.nan
    assert_lowered_as_eager(function, (table, indices, offsets), device="host")


REFUSALS = {
    "embedding": (lambda x, i: functional.embedding(i, x), -1),
    "gather": (lambda x, i: x.gather(1, i[None]), -1),
    "index_select": (lambda x, i: x.index_select(0, i), -3),
    "scatter": (lambda x, i: x.scatter(1, i[None], 1.0), -1),
    "index_copy": (lambda x, i: x.index_copy(0, i, x[:1]), -1),
    "one of two axes": (lambda x, i: x[i * 0, i], 3),
    "beyond int32": (lambda x, i: x.index_put([i], x[0]), 2**32),
    "short source": (lambda x, i: x.masked_scatter(torch.arange(3) < i, x[0]), 2),
    "offsets": (lambda x, i: functional.embedding_bag(torch.arange(3), x, i - 1), 2),
    "output_size": (lambda x, i: x[:1].repeat_interleave(i, 0, output_size=1), 0),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_an_index_that_eager_refuses_fails_the_run(name):
    (function, bad), x = REFUSALS[name], torch.randn(3, 3)
    fast = compiled(function, device="host")
    torch.testing.assert_close(fast(x, torch.tensor([1])), function(x, torch.tensor([1])))
    with pytest.raises((IndexError, RuntimeError)):
        function(x, torch.tensor([bad]))
    with pytest.raises(lahar.InputError, match="out of range"):
        fast(x, torch.tensor([bad]))


def counted(x, i):
    """Indices that count along an axis, and others that only look so."""
    a, b, c = map(torch.arange, x.shape)
    column = i[:, None]
    return {
        "alone": (x[a], x[:, b[:, None]], x[..., c[None, :, None]]),
        "neighbours": (x[a[:, None], i], x[a, column], x[:, column, c], x[:, b[:, None, None, None], i - 3]),
        "apart": (x[a[:, None], :, i], x[column, :, c], x[column[..., None], b[:, None], i.int()]),
        "all": x[a[:, None, None], b[:, None], c],
        "varying together": (x[a, a % 2], x[a[:, None], i.expand(len(a), -1)], x[:, :, : len(a)][a, :, a]),
        "not counting": (x[torch.arange(-1, len(a) - 1)[:, None], i], x[torch.arange(0, -len(a), -1)[:, None], i]),
        "fewer": (x[:, a], x[:, a[:, None], i], x[column, :, a]),
        "not all": (x[a[1:, None], i], x[a.flip(0)[:, None], i], x[a[:1].expand(len(a))[:, None], i]),
        "repeated": x[0, :1].expand(len(a), -1).gather(1, a[:, None] % 2 + i),
        "not repeated": (
            x[:, :1, 0].expand(-1, 3).gather(1, i.expand(len(a), -1)),
            x[0].expand(2, -1, -1).gather(2, i.expand(2, 2, -1)),
        ),
    }


@devices
def test_an_index_that_counts_along_its_axis_reads_what_eager_mode_does(device):
    calls = [(torch.randn(shape), torch.tensor(i)) for shape, i in [((3, 4, 6), [2, 0]), ((4, 7, 5), [1, 2, 2])]]
    assert_lowered_as_eager(counted, *calls, dynamic=True, device=device)


def test_an_index_that_counts_past_its_axis_fails_the_call():
    function = compiled(lambda x, y: x[torch.arange(len(y))] + 1, dynamic=True, device="host")
    assert function(torch.zeros(4), torch.zeros(3)).tolist() == [1, 1, 1]
    with pytest.raises(lahar.InputError):
        function(torch.zeros(4), torch.zeros(5))
