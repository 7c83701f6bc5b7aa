"""What every kernel says about itself: which steps it applies to, with which options, and what it should cost."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, fields
from functools import cached_property
from typing import ClassVar, Self

from lahar.graphs.ir.primitives import Primitive
from lahar.graphs.ir.sizes import Sizes, product
from lahar.graphs.ir.steps import Step
from lahar.graphs.ir.target import Target
from lahar.graphs.ir.values import Value
from lahar.shaders.codegen.elements import Elements, KernelSpec
from lahar.shaders.codegen.spread import Spread, spread

TINY = 4096
"""A step of no more elements, or multiply-adds, takes less time to run than a larger kernel would to compile."""


@dataclass(frozen=True)
class Problem:
    """A step that needs a kernel. `sizes` are upper bounds, and the kernel must be right for all smaller ones too."""

    step: Step
    target: Target
    sizes: Sizes

    @property
    def core(self) -> Value:
        """The value that the kernel is built around: the step's core or, if it has none, its result."""
        return self.step.result if self.step.core is None else self.step.core

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """The core's shape at the upper bounds."""
        return self.sizes.shape(self.core.shape)

    @property
    def is_tiny(self) -> bool:
        """Whether the step is always over so soon that the shortest kernel is the best."""
        core = self.step.core
        work = self.core.shape if core is None else (*core.inputs[0].shape, core.shape[-1] if core.inputs[1:] else 1)
        return all(isinstance(size, int) for size in work) and product(work) <= TINY

    def spread(self, vectors: int) -> Spread:
        """Returns the target's default spread, with only one element for each lane if the step is tiny."""
        share = spread(self.target, vectors)
        return share._replace(each=1) if self.is_tiny else share


@dataclass(frozen=True)
class KernelConfig(ABC):
    """Each kernel is a subclass, whose fields are its options."""

    name: ClassVar[str]
    """What profiles and `lahar tune` call the kernel."""
    primitives: ClassVar[tuple[type[Primitive], ...]]
    """The kinds of core that the kernel computes."""
    families: ClassVar[tuple[str, ...]] = "gpu", "software"
    has_prologue: ClassVar[bool] = False
    """Whether the kernel can compute `Step.prologue`."""

    @classmethod
    def applies(cls, problem: Problem) -> bool:
        """Whether the kernel can compute this step. It is asked only about its own `primitives` and `families`."""
        return True

    @classmethod
    @abstractmethod
    def variants(cls, problem: Problem) -> Iterable[Self]:
        """Returns the options that are worth trying. Of two that cost the same, the earlier is taken."""

    def cost(self, problem: Problem) -> float:
        """Estimates the time, in a unit that the kernels of one primitive share. Only the order of costs matters."""
        return 1

    def granule(self, spec: KernelSpec) -> int:
        """Returns 0, or else lets steps that differ only in their sizes share the kernel (generalize.py).

        The shared kernel knows that each contiguous axis is a multiple of the number returned, which must keep it as
        fast.
        """
        return 0

    @abstractmethod
    def build(self, spec: KernelSpec) -> Elements:
        """Emits the kernel. It sees only symbolic sizes, which it must not compare."""

    def __str__(self) -> str:
        """Returns the name and the options. An option that is a flag shows as its own name, if it is set."""
        options = {field.name: getattr(self, field.name) for field in fields(self)}
        return " ".join([self.name, *(name if x is True else str(x) for name, x in options.items() if x is not False)])
