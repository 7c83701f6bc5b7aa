"""A primitive answers for itself, and one that does not is refused."""

from dataclasses import dataclass

import numpy as np
import pytest

import lahar
from lahar.graphs.ir.primitives import Convolution, Custom, Primitive, Role, Winograd
from lahar.graphs.ir.primitives.movement import Movement
from lahar.graphs.ir.values import constant, make
from lahar.graphs.operators import registry
from lahar.shaders.selection import KERNELS
from tests.graphs.samples import graph_of, only_on

pytestmark = pytest.mark.no_device

QUESTIONS = ("shape", "evaluate", "operations", "mixes_rows")


def descendants(kind):
    return [x for child in kind.__subclasses__() for x in (child, *descendants(child))]


PRIMITIVES = [x for x in descendants(Primitive) if x.__module__.startswith("lahar.") and x not in (Movement, Winograd)]


@pytest.mark.parametrize("primitive", PRIMITIVES, ids=lambda x: x.__name__)
def test_every_primitive_answers_every_question_and_has_a_kernel_or_is_lowered(primitive):
    assert [name for name in QUESTIONS if getattr(primitive, name) is getattr(Primitive, name)] == []
    # Only the host keeps a convolution as it is, and a user's kernel brings its own code.
    has_kernel = any(primitive in kernel.primitives for kernel in KERNELS)
    assert has_kernel or primitive.role in (Role.SUPPLIED, Role.LOWERED) or primitive in (Convolution, Custom)


@dataclass(frozen=True)
class Roll(Primitive):
    """It moves rows into one another, and says only enough for the host to run it."""

    def shape(self, inputs):
        return inputs[0].shape

    def evaluate(self, inputs, shape, sizes):
        return np.roll(inputs[0], 1, 0)

    def operations(self, node):
        return 0


@pytest.fixture
def rolling(monkeypatch):
    monkeypatch.setitem(registry.OPERATORS, ("", "Roll"), [])
    registry.operator("Roll")(lambda x: make(Roll(), [x]))
    return graph_of(lambda b, x: b.Roll(x), x=("batch", 1))


@only_on("host")
def test_a_primitive_that_does_not_say_how_it_treats_rows_is_never_batched(load, rolling, caplog):
    assert [x["y"].item() for x in load(rolling).stream({"x": [[n]]} for n in range(9))] == list(range(9))
    assert "uses Roll, which is not known to keep rows apart" in caplog.text


@only_on("vulkan")
def test_a_primitive_that_is_not_in_the_table_gets_no_kernel(load, rolling):
    with pytest.raises(lahar.UnsupportedError, match=r"needs Roll.*no kernel"):
        load(rolling).run({"x": [[1]]})


def test_a_traced_value_has_no_truth():
    with pytest.raises(TypeError, match="no contents yet"):
        bool(constant(1.0) < 2)
