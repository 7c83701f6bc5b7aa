"""Exact quotients and minima of symbolic sizes, against Python's integers."""

from itertools import product

import pytest

from lahar.graphs.ir.bucket import Bucket
from lahar.graphs.ir.sizes import Sizes, Symbol, minimum, minimum_operands, recording_guards, terms

pytestmark = pytest.mark.no_device

N, M, K = Symbol("n"), Symbol("m"), Symbol("k")
n, m, k = N.size, M.size, K.size


@pytest.mark.parametrize("divisor", [n + 1, n + m, 16 * n + 16 * m, k * n + k, n - 3])
def test_a_sum_divides_its_multiples_exactly_and_anything_else_rightly(divisor):
    for factor in (4, k, 2 * k + 3, n + m):
        assert ((divisor * factor) // divisor, (divisor * factor) % divisor) == (factor, 0)
        for extra, values in product([1, n, m * k], product([4, 9], repeat=3)):
            sizes, size = Sizes(dict(zip((N, M, K), values, strict=True))), divisor * factor + extra
            assert (sizes(size // divisor), sizes(size % divisor)) == divmod(sizes(size), sizes(divisor))


@pytest.mark.parametrize("size, limit", list(product([n, n + 1, n + m, 5 * n + m], [2, 4, 7])))
def test_a_minimum_takes_no_guard_and_stays_within_its_limit(size, limit):
    with recording_guards() as guards:
        least = minimum(size, limit)
    ((atom,),) = terms(least)
    assert (guards, minimum_operands(atom)) == ([], (size, limit))
    assert Bucket({N: (0, 1000), M: (0, 9)}).bounds(least) == (0, limit)
    for a, b in product(range(10), range(3)):
        sizes = Sizes({N: a, M: b})
        assert sizes(least) == min(sizes(size), limit)
