import numpy as np
import pytest
import torch
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan

import lahar
from tests.api.torch.compiling import compiled
from tests.graphs.formats.aten.moving import assert_lowered_as_eager, devices


@devices
def test_branches_and_loops_nest_and_see_what_is_around_them(device):
    def function(x, w):
        def step(count, y):
            return count + 1, torch.cond(y.sum() > 0, lambda y: y - w, lambda y: y * -0.5 + y.shape[0], (y,))

        looped = torch.while_loop(lambda count, y: count < w[0], step, (torch.tensor(0), x))
        scanned = scan(lambda total, row: (total + row * w, total * row), w.clone(), x, reverse=True)
        chosen = torch.cond(x.shape[0] > 3, lambda: x[1:] + 1, lambda: x * 2)
        return looped, scanned, chosen, map_rows(lambda row, w: row.flip(0) + w, x, w)

    calls = [(torch.randn(rows, 5), torch.full((5,), float(trips))) for rows, trips in ((2, 3), (4, 0), (6, 5))]
    assert_lowered_as_eager(function, *calls, dynamic=True, device=device)


def test_a_region_is_inlined_at_each_call():
    @torch.compiler.nested_compile_region
    def region(x, y):
        return (x + y).flip(0)

    assert_lowered_as_eager(lambda x, y: region(region(x, y), x), tuple(torch.rand(2, 3) for _ in "xy"), device="host")


class Doubling(torch.nn.Module):
    def forward(self, x):
        count, y = torch.while_loop(lambda count, y: y.sum() < 50, lambda count, y: (count + 1, y * 2), (0, x))
        return y + count


def test_a_saved_loop_may_count_in_a_python_integer(tmp_path):
    lahar.save(lahar.load(torch.export.export(Doubling(), (torch.ones(3),))), path := tmp_path / "loop.lahar")
    with lahar.Runner(lahar.load(path), device="host") as runner:
        for x in torch.ones(3), torch.full((3,), 9.0), torch.full((3,), 50.0):
            np.testing.assert_array_equal(runner.run({"x": x.numpy()})["output_0"], Doubling()(x))


def test_an_assertion_in_a_branch_is_checked():
    def checked(x):
        torch._assert_async(x[1] > 0, "it must be positive")
        return x + 1

    fast = compiled(lambda x: torch.cond(x[0] > 0, checked, lambda x: x - 1, (x,)), device="host")
    assert fast(torch.tensor([-1, -1])).tolist() == [-2, -2]
    with pytest.raises(lahar.InputError, match="must be positive"):
        fast(torch.tensor([1, -1]))


def test_a_branch_that_draws_is_left_to_pytorch():
    with pytest.raises(lahar.UnsupportedError, match="draws random numbers"):
        compiled(lambda x: torch.cond(x[0] > 0, torch.rand_like, torch.neg, (x,)))(torch.ones(2))


class Draws(torch.nn.Module):
    def forward(self, x):
        return {
            "uniform": torch.rand_like(x),
            "short": torch.rand(x.shape, dtype=torch.bfloat16).float(),
            "normal": torch.normal(x * 3, 2.0),
            "integers": torch.randint(-2, 3, x.shape),
            "order": torch.randperm(x.shape[0]),
            "dropped": torch.dropout(x, 0.2, True),
            "coins": torch.bernoulli(x / 4),
        }


def test_an_exported_graph_draws_anew_from_pytorchs_distributions():
    x = torch.ones(count := 20000)
    with lahar.Runner(lahar.load(torch.export.export(Draws(), (x,))), device="host") as runner:
        first, second = (runner.run({"x": x.numpy()}) for _ in range(2))
    for name, expected in Draws()(x).items():
        spread = expected.float().std().item()
        assert not np.array_equal(first[name], second[name])
        assert first[name].mean() == pytest.approx(expected.float().mean().item(), abs=0.05 * spread)
        assert first[name].std() == pytest.approx(spread, rel=0.05)
    assert first["short"].max() < 1
    assert sorted(first["order"]) == list(range(count))
    assert set(first["integers"]) == {-2, -1, 0, 1, 2}
