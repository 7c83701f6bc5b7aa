"""Linear algebra, beside eager mode in float64."""

import math

import pytest
import torch
from torch import linalg
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import lahar
from lahar.graphs.ir import constants
from tests.api.torch.compiling import assert_as_eager, compiled

pytestmark = pytest.mark.no_device


def conditioned(*shape):
    """Matrices whose singular values lie between 1 and 3."""
    u, s, v = linalg.svd(torch.randn(*shape), full_matrices=False)
    return u * (1 + 2 * torch.rand_like(s)).unsqueeze(-2) @ v


def assert_accurate(function, *calls, **options):
    """Each result is within 2e-5 of the exact one, relative to its largest element."""
    fast = compiled(function, **options)
    for a in calls:
        for actual, exact in zip(tree_leaves(fast(a)), tree_leaves(function(a.double())), strict=True):
            assert_close(actual.double(), exact.double(), rtol=0, atol=2e-5 * exact.abs().max().item())


def solves(a):
    return linalg.inv(a), linalg.solve(a, a[0] + 1, left=False), linalg.slogdet(a)


def least_squares(a):
    q, r = linalg.qr(a)
    return q, r, linalg.solve_triangular(r, q.mT, upper=True), linalg.cholesky(a.mT @ a, upper=True)


def spectra(a):
    return linalg.svdvals(a), linalg.pinv(a), linalg.eigvalsh(a[..., : a.shape[-1], :], "U")


@pytest.mark.parametrize(
    ("function", "shape"), [(linalg.inv, (2, 96, 96)), (least_squares, (200, 48)), (spectra, (2, 40, 24))]
)
def test_factorisations_are_accurate_on_the_device(function, shape):
    assert_accurate(function, conditioned(*shape))


@pytest.mark.parametrize(("function", "extra"), [(solves, 0), (least_squares, 3), (spectra, 3)])
def test_one_graph_takes_changing_sizes(function, extra):
    calls = conditioned(4, 6 + extra, 6), conditioned(2, 11 + extra, 11)
    assert_accurate(function, *calls, dynamic=True, device="host")


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_squares_stay_in_range(scale):
    assert_accurate(lambda a: (linalg.qr(a), spectra(a)), conditioned(4, 3) * scale, device="host")


def test_an_indefinite_matrix_takes_pivots_of_two_rows():
    def function(a):
        factors, pivots = linalg.ldl_factor(a)
        return factors, pivots, linalg.ldl_solve(factors, pivots, a[0, :, :2] + 1)

    q = linalg.qr(torch.randn(3, 12, 12)).Q
    a = q * torch.tensor([1.0, -1] * 6) @ q.mT
    assert (function(a)[1] < 0).any()
    assert_accurate(function, a, device="host")


def test_the_rank_of_a_product_is_its_inner_size():
    a = torch.randn(3, 12, 4) @ torch.randn(3, 4, 9)
    a[2] = 0
    assert compiled(lambda a: linalg.matrix_rank(a), device="host")(a).tolist() == [4, 4, 0]


def test_a_singular_matrix_has_lapacks_info_and_determinant():
    a = torch.stack([torch.eye(5).flip(0), torch.diag(torch.tensor([1.0, 2, 0, 4, 0]))])
    function = lambda a: (linalg.lu_factor_ex(a), linalg.det(a), linalg.slogdet(a), linalg.cholesky_ex(a).info)  # noqa: E731
    assert_as_eager(function, a, device="host")


@pytest.mark.parametrize(
    "function",
    [linalg.inv, linalg.cholesky, torch.cholesky_inverse, lambda a: linalg.solve_ex(a, a, check_errors=True)],
)
def test_a_singular_matrix_raises_before_any_input_is_written(function):
    fast, count = compiled(lambda a, count: (function(a), count.add_(1)), device="host", fallback=True), torch.zeros(1)
    fast(torch.eye(3), count)
    with pytest.raises(linalg.LinAlgError):
        fast(torch.zeros(3, 3), count)
    assert count == 1


def test_an_exported_inverse_fails_on_a_singular_matrix():
    module = type("Inverse", (torch.nn.Module,), {"forward": lambda self, a: linalg.inv(a)})()
    with lahar.Runner(lahar.load(torch.export.export(module, (a := conditioned(6, 6),))), "host") as runner:
        assert_close(torch.tensor(runner.run({"a": a.numpy()})["output_0"]), linalg.inv(a))
        with pytest.raises(lahar.LaharError, match="singular"):
            runner.run({"a": 0 * a.numpy()})


def test_singular_values_of_a_nan_raise_as_in_eager_mode():
    with pytest.raises(linalg.LinAlgError):
        compiled(lambda a: linalg.svdvals(a), device="host", fallback=True)(torch.full((3, 3), math.nan))


@pytest.mark.parametrize(
    ("function", "size", "reason"), [(linalg.inv, 513, "512 rows"), (linalg.svd, 3, "signs"), (linalg.eigh, 3, "signs")]
)
def test_large_matrices_and_vectors_of_arbitrary_sign_are_refused(function, size, reason):
    with pytest.raises(lahar.UnsupportedError, match=reason):
        compiled(lambda a: function(a))(torch.eye(size))


def test_a_free_size_that_grows_too_large_is_left_to_pytorch():
    fast = compiled(lambda a: linalg.svdvals(a), dynamic=True, device="host", fallback=True)
    assert_close(fast(a := conditioned(6, 6)), linalg.svdvals(a))
    with pytest.warns(UserWarning, match="128 rows"):
        assert_close(fast(a := conditioned(129, 129)), linalg.svdvals(a))


def test_a_loop_is_traced_once_and_not_for_each_step(monkeypatch):
    def count_traces(size):
        traces = []
        with monkeypatch.context() as patch:
            patch.setattr(constants, "TraceState", lambda *given: traces.append(given) or state(*given))
            compiled(lambda a: linalg.lu_factor_ex(a), dynamic=False, device="host")(conditioned(size, size))
        return len(traces)

    state = constants.TraceState
    assert count_traces(21) == count_traces(7) > 0


def test_integers_are_convolved_exactly():
    def function(x, filters):
        y = torch.conv2d(x, filters, stride=(2, 1), padding=1, groups=2)
        return y, torch.conv_transpose2d(
            y, filters, x[0, :, 0, 0], stride=2, padding=(3, 0), output_padding=1, groups=2
        )

    assert_as_eager(function, (torch.randint(2**40, (2, 4, 7, 6)), torch.randint(-9, 9, (6, 2, 3, 2))), device="host")
