import random

import pytest
import torch

import lahar
from tests.api.torch.compiling import compiled
from tests.graphs.formats.aten.moving import EVERY_TYPE, assert_lowered_as_eager, devices, sample, types


def rearranged(x):
    n = x.shape[1]
    return {
        "slices": (x[:, 1 : n - 1], x[-100:100:2], x[:, n // 2 :, ::3], x[:, -2:], x[:, n - 1]),
        "split": (*x.split([1, n - 1], 1), x.chunk(2, -1)[1], x.unbind(0)[1]),
        "cat": torch.cat([x.new_empty(0), x, x[:, :0], x > 1], -2),
        "repeat": x.repeat(2, 1, n, 1),
        "flip": x.flip(0, -1),
        "roll": (x.roll((7, -n - 1), (1, 2)), x.roll(3)),
        "diagonal": (x.diagonal(1, 2, 1), x.diagonal(-1, 0, 1)),
        "unfold": x.unfold(1, 3, 2),
        "as_strided": (x[1].as_strided((2, n), (1, 2)), x.mT.as_strided((n, 2), (3, 1), 1)),
        "triangles": (x.tril(-1), x.triu(n - 3)),
    }


@devices
def test_views_follow_sizes_that_change(device):
    assert_lowered_as_eager(rearranged, torch.randn(3, 5, 4), torch.randn(3, 8, 6), dynamic=True, device=device)


@pytest.mark.slow
@types(*EVERY_TYPE)
def test_views_take_every_type(dtype):
    assert_lowered_as_eager(rearranged, sample(dtype, 3, 5, 4))


def test_views_take_empty_and_scalar_tensors():
    def function(empty, x):
        of_empty = empty.flip(0), empty.roll(1, 0), empty.mT.reshape(0), empty.repeat(2, 2), empty.diagonal()
        of_scalar = x.t(), x.flip(0), x.roll(1), x.unfold(0, 1, 1), x.repeat(3), x.squeeze(0), x.expand(2, 0)
        return of_empty, of_scalar, empty.split(2, 1), torch.cat([empty.flatten()] * 2), empty.unbind(0)

    assert_lowered_as_eager(function, (torch.ones(0, 3), torch.tensor(2.0)))


def test_a_view_as_another_type_keeps_the_bytes():
    def function(x):
        parts = x.view(torch.uint8)
        return parts, x.view(torch.int32), x.view(torch.int64), x.view(torch.bfloat16), parts.flip(0).view(torch.int16)

    assert_lowered_as_eager(function, torch.tensor([[1.5, -2.0, 3.0, -0.0], [torch.inf, 7.0, 1e30, -4.0]]))


def test_as_strided_reads_memory_in_pytorchs_layout():
    def function(x):
        y = x + 1
        written = torch.as_strided_scatter(y[1:], y[0, :1], (1,), (2,), 2)
        return y.as_strided((2, 3), (3, 1)), y[1].as_strided((2, 2), (1, 2), 0), x.as_strided((2,), (1,)), written

    numbers = torch.arange(24.0)
    assert_lowered_as_eager(function, numbers[:6].view(2, 3).t(), numbers.view(4, 6)[:, :3])


@pytest.mark.parametrize("part", [slice(0, 4), slice(0, 12, 2)], ids=["past the end", "in a gap"])
def test_as_strided_refuses_memory_outside_its_input(part):
    torch.compiler.reset()
    with pytest.raises(lahar.UnsupportedError, match="does not own"):
        compiled(lambda x: x.as_strided((6,), (1,)) + 1)(torch.arange(12.0)[part])


def test_factories_follow_sizes_that_change():
    def function(x):
        n = x.shape[0]
        counted = torch.arange(n, 0, -2), torch.arange(0.5, n, 0.25), torch.arange(n, dtype=torch.bfloat16)
        filled = x.new_full((n, 2), n), torch.full_like(x, -1, dtype=torch.int8), torch.full((), torch.nan)
        return counted, filled, torch.eye(n, n + 1), torch.arange(2**40, 2**40 + 2), torch.triu_indices(3, 4, 1)

    assert_lowered_as_eager(function, torch.ones(3), torch.ones(300), dynamic=True)


def random_view(chance, x):
    """The name and arguments of a method that gives a view of `x`, in which no element is seen twice."""
    axis, other = chance.randrange(x.ndim), chance.randrange(x.ndim)
    size, start = x.shape[axis], chance.randrange(x.shape[axis])
    views = [
        ("transpose", axis, other),
        ("narrow", axis, start, chance.randint(1, size - start)),
        ("__getitem__", (*[slice(None)] * axis, slice(start - size, None, chance.randint(1, 3)))),
        ("unsqueeze", axis),
        ("unflatten", axis, (-1, 2 - size % 2)),
        *[("select", axis, start - size)] * (x.ndim > 1),
        *[("diagonal", -start, axis, other)] * (axis != other),
        *[("view", -1)] * x.is_contiguous(),
    ]
    return chance.choice(views)


def random_write(chance, x):
    axis = chance.randrange(x.ndim)
    index = torch.tensor(chance.choices(range(x.shape[axis]), k=2))
    writes = [
        ("add_", chance.randint(1, 9)),
        ("fill_", chance.randint(1, 9)),
        ("copy_", torch.arange(x.shape[-1])),
        ("index_fill_", axis, index, -1),
        ("index_add_", axis, index, x.index_select(axis, index)),
        ("masked_fill_", x % 3 == 0, 7),
    ]
    return chance.choice(writes)


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 30))])
def test_random_chains_of_views_and_writes(seed):
    chance, x, chains = random.Random(seed), torch.arange(120.0).view(4, 5, 6), []
    for _ in range(5):
        view, chain = x, []
        for _ in range(chance.randint(1, 4)):
            chain.append(step := random_view(chance, view))
            view = getattr(view, step[0])(*step[1:])
        chains.append((chance.randrange(2), [*chain, random_write(chance, view)]))

    def function(x):
        bases, seen = (x, x * 2), []
        for base, chain in chains:
            view = bases[base]
            for name, *arguments in chain:
                view = getattr(view, name)(*arguments)
            seen.append(view)
        return [bases[1], *(view + 1 for view in seen)]

    assert_lowered_as_eager(function, x, device="host")
