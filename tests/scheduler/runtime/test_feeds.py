import numpy as np
import pytest

import lahar
from tests.answers import assert_close, iota
from tests.graphs.samples import graph_of, only_on


def test_arrays_are_taken_however_they_lie_in_memory(load):
    runner, transposed = load(graph_of(lambda b, x: -x, x=("n", 2))), iota(2, 3).T
    transposed.flags.writeable = False
    expected = np.float32([[0, -3], [-1, -4], [-2, -5]])
    lists = transposed.tolist(), transposed.astype(int).tolist()
    for x in (transposed, transposed.astype(">f4"), transposed.astype("f8"), transposed.astype("f2"), *lists):
        assert_close(runner.run({"x": x})["y"], expected)


@only_on("host")
def test_one_element_will_do_for_a_scalar(load):
    runner = load(graph_of(lambda b, x: -x, x=()))
    for x in (np.float32([2]), [[2.0]]):
        assert_close(runner.run({"x": x})["y"], np.array(-2, "f4"))
    with pytest.raises(lahar.InputError, match=r"must have shape \(\) but has \(2,\)"):
        runner.run({"x": iota(2)})


class RequiresGrad:
    def __array__(self, dtype=None, copy=None):
        raise RuntimeError("detach it first")


@pytest.mark.no_device
@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"ids": None}, "input 'ids' is missing"),
        ({"ids": None, "idz": [1]}, r"there is no input 'idz' \(is it 'ids'\?\)"),
        ({"extra": 1}, "there is no input 'extra'"),
        ({"pixels": iota(1, 4, 4, 3)}, r"\(batch, 3, 4, 4\) but has \(1, 4, 4, 3\). It looks channels-last"),
        ({"pixels": iota(3, 4, 4)}, "lack the batch axis"),
        ({"pixels": np.ones((1, 3, 4, 4), "u1")}, "must be float32 but is uint8"),
        ({"ids": [1.5]}, "must be int32 but is float64"),
        ({"ids": [2**31]}, "cannot hold its value 2147483648"),
        ({"ids": ["one"]}, "must be int32"),
        ({"ids": [[1], [2, 3]]}, "not an array"),
        ({"ids": RequiresGrad()}, "input 'ids' is not an array: detach it first"),
        ({"ids": [1, 2, 3]}, r"'ids' \(3,\) do not suit layer 'sum'"),
    ],
)
def test_a_wrong_feed_is_named_and_the_engine_goes_on(shared_runners, change, words):
    graph = graph_of(
        lambda b, x, i: b.Add(x, b.Cast(i, to="f4"), name="sum"), pixels=("batch", 3, 4, 4), ids=(np.int32, "n")
    )
    good = {"pixels": iota(1, 3, 4, 4), "ids": np.array([1])}
    with shared_runners("host").load(graph) as runner:
        with pytest.raises(lahar.InputError, match=words):
            runner.run({name: feed for name, feed in (good | change).items() if feed is not None})
        assert_close(runner.run(good)["y"], good["pixels"] + 1)


@pytest.mark.no_device
def test_a_missing_input_that_a_state_would_carry_says_so(shared_runners):
    b, one = lahar.GraphBuilder(), iota(1)
    total, values = (b.input(name, "float32", (1,)) for name in ("past.total", "past_values"))
    with shared_runners("host").load(b.build({"present.total": total + values})) as runner:
        with pytest.raises(lahar.InputError, match=r"is missing.*carry 'present.total' .* to 'past.total'.*state\(\)"):
            runner.run({"past_values": one})
        with pytest.raises(lahar.InputError, match=r"'past_values' is missing.*\]\.$"):
            runner.run({"past.total": one})
