"""Lets operators and passes ask about a weight's contents, even if the weight is a parameter that may be replaced.

An `assumable` function gives its answer and records it as an `Assumption`. A program serves new contents for as long as
all its assumptions hold, just as it serves new shapes for as long as they pass its guards.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

from lahar.graphs.ir.primitives import Epoch
from lahar.graphs.ir.values import (
    Value,
    evaluate,
    parameter_contents,
)

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Assumption:
    """The answer that a question about some parameters had when a program was compiled."""

    question: str
    weights: tuple[Value, ...]
    answer: object

    def holds(self, epoch: Epoch) -> bool:
        return bool(_ask(self.question, self.weights, epoch) == self.answer)


_questions: dict[str, Callable[..., Any]] = {}
_assuming: ContextVar[tuple[Epoch, list[Assumption]]] = ContextVar("assuming")


@contextmanager
def recording_assumptions(epoch: Epoch) -> Iterator[list[Assumption]]:
    """Inside this block, `assumable` functions see parameters as they are in `epoch`, and add to the list."""
    token = _assuming.set((epoch, assumptions := list[Assumption]()))
    try:
        yield assumptions
    finally:
        _assuming.reset(token)


def assumable(function: Callable[..., T]) -> Callable[..., T]:
    """Turns a function of arrays into one of folded values, whose answer is recorded if they come from parameters.

    A replacement that changes the answer compiles the program again, so most weights should give the same one.
    """
    _questions[question := f"{function.__module__}.{function.__name__}"] = function

    def ask(*weights: Value) -> T:
        if not ((assuming := _assuming.get(None)) and any(x.replaceable for x in weights)):
            return function(*map(evaluate, weights))
        epoch, assumptions = assuming
        answer: T = _ask(question, weights, epoch)
        assumptions.append(Assumption(question, weights, answer))
        return answer

    return ask


def _ask(question: str, weights: Sequence[Value], epoch: Epoch) -> Any:
    given = parameter_contents(weights, epoch)
    return _questions[question](*(evaluate(x, given=given) for x in weights))
