import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lahar.graphs.ir.sizes import Sizes, Symbol, below, equal, multiple_of, recording_guards
from lahar.shaders.codegen.tensors import without_remainders

pytestmark = pytest.mark.no_device

N, M = Symbol("n", value=6), Symbol("m", value=6)
ROW, LANE = Symbol("row", extent=N.size), Symbol("lane", extent=4)
n, m, row, lane = N.size, M.size, ROW.size, LANE.size

trees = st.recursive(
    st.sampled_from([n, m, row, lane]) | st.integers(-9, 48),
    lambda inner: (
        st.tuples(st.sampled_from([operator.add, operator.sub, operator.mul]), inner, inner)
        | st.tuples(st.sampled_from([operator.floordiv, operator.mod]), inner, st.sampled_from([2, 3, 8, 12, n, 4 * m]))
    ),
    max_leaves=8,
)


def fold(tree, leaf):
    return tree[0](fold(tree[1], leaf), fold(tree[2], leaf)) if isinstance(tree, tuple) else leaf(tree)


@settings(max_examples=1500)
@given(trees, st.integers(1, 30), st.integers(1, 30), st.integers(0, 99), st.integers(0, 3))
def test_simplifying_keeps_the_value(tree, a, b, c, d):
    sizes = Sizes({N: a, M: b, ROW: c % a, LANE: d})
    expression, expected = fold(tree, lambda size: size), fold(tree, sizes)
    assert sizes(expression) == sizes(without_remainders(expression)) == expected
    assert not below(expression, 12) or 0 <= expected < 12


def test_splitting_an_index_and_joining_it_cancels():
    index = 4 * row + lane
    assert without_remainders(index // 12 // m * m * 12 + index // 12 % m * 12 + index % 12) == index
    assert multiple_of(index % 12 - lane, 4)
    assert (n * m * 384) // (n * 32) == m * 12


def test_a_comparison_answers_from_the_trace_and_guards_it():
    with recording_guards() as guards:
        assert n < 512
        assert equal(n, m)
        assert n + 1 > 0
    assert len(guards) == 2
    assert [all(g.passes(Sizes({N: a, M: b})) for g in guards) for a, b in [(9, 9), (9, 8), (512, 512)]] == [1, 0, 0]
