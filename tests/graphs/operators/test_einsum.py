"""Einsum builds nothing larger than it must."""

import numpy as np
import pytest

from benchmarks.operator_cases import layer, normal
from tests.answers import assert_close
from tests.graphs.operators.one_layer import operations, with_free_axes
from tests.graphs.samples import only_on


@only_on("host")
@pytest.mark.parametrize(
    ("equation", "shapes", "most"),
    [
        ("ij,jk,kl->il", [(300, 4), (4, 300), (300, 2)], 2 * 2 * 300 * 4 * 2),
        ("i,j,ij->", [(200,), (300,), (200, 300)], 2 * 201 * 300),
        ("bii->bi", [(2, 300, 300)], 2 * 300),
    ],
)
def test_operands_are_contracted_in_a_cheap_order(load, equation, shapes, most):
    assert operations(load, layer("Einsum", *(normal(*shape) for shape in shapes), equation=equation)) <= most


@only_on("host")
@pytest.mark.parametrize(
    "equation",
    ["ab,bc,cd,de->ea", "aba,c,bd->dca", "aaa,ab->b", "ab,ab,ab->a", "a,b,c->cab", "abab,cc", "...a,ab,...b"],
)
def test_any_order_gives_the_answer_of_numpy(load, equation):
    labels = equation.replace("...", "fe").partition("->")[0].split(",")
    operands = [normal(*(ord(label) - 95 for label in each)) for each in labels]
    model, feeds = layer("Einsum", *operands, equation=equation)
    assert_close(load(with_free_axes(model)).run(feeds)["y0"], np.asarray(np.einsum(equation, *feeds.values())))
