"""Interval arithmetic and compiled formulas, against plain evaluation."""

import operator
from itertools import product

from hypothesis import given, settings
from hypothesis import strategies as st

from lahar.graphs.ir.bucket import Bucket
from lahar.graphs.ir.formulas import compile_guards, compile_shapes
from lahar.graphs.ir.sizes import Guard, Sizes, Symbol, divide

N, M = Symbol("n"), Symbol("m")
OPERATORS = [operator.add, operator.sub, operator.mul, lambda a, b: divide(a, b)[0], lambda a, b: divide(a, b)[1]]

expressions = st.recursive(
    st.sampled_from([N.size, M.size]) | st.integers(-9, 9),
    lambda parts: st.builds(lambda function, a, b: function(a, b), st.sampled_from(OPERATORS), parts, parts),
    max_leaves=8,
)
ranges = st.builds(lambda low, more: (low, low + more), st.integers(0, 20), st.integers(0, 5))


@settings(max_examples=400)
@given(expressions, ranges, ranges)
def test_every_value_in_a_bucket_is_within_its_bounds_and_compiles_to_the_same(size, ns, ms):
    (low, high), compiled = Bucket({N: ns, M: ms}).bounds(size), compile_shapes([(size,)])
    for n, m in product(range(ns[0], ns[1] + 1), range(ms[0], ms[1] + 1)):
        sizes = Sizes({N: n, M: m})
        assert low <= sizes(size) <= high
        assert compiled(sizes.values) == ((sizes(size),),)
        assert Bucket.of(sizes).bounds(size) == (sizes(size),) * 2


def test_compiled_guards_take_any_name_as_data_and_refuse_what_does_not_fit():
    name = "x']; raise SystemExit  # \n"
    bind = compile_guards({name: (N.size, 3), "z": (M.size, N.size)}, [Guard(N.size - M.size, False, True)])
    assert bind({name: (5, 3), "z": (2, 5)}).values == {N: 5, M: 2}
    for x, z in [((5, 4), (2, 5)), ((5, 3), (2, 6)), ((5, 3), (6, 5)), ((5,), (2, 5)), ((2**31, 3), (2, 2**31))]:
        assert bind({name: x, "z": z}) is None


def test_a_sum_of_thousands_of_sizes_compiles():
    symbols = [Symbol(f"n{number}") for number in range(1500)]
    assert compile_shapes([(sum(x.size for x in symbols),)])(dict.fromkeys(symbols, 2)) == ((3000,),)
