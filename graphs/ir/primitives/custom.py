"""A user's own compute shader, of which Lahar knows only what it reads and writes."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from lahar.graphs.errors import UnsupportedError
from lahar.graphs.ir.dtypes import Array, DType
from lahar.graphs.ir.primitives.base import Batch, Node, Primitive
from lahar.graphs.ir.sizes import Shape, Size, Sizes


@dataclass(frozen=True)
class Custom(Primitive):
    """One result of a user's kernel, numbered by `output`.

    The inputs and then the results are bound whole, row-major.
    """

    spirv: bytes = field(repr=False)
    digest: str
    results: tuple[tuple[DType, Shape], ...]
    groups: Shape
    constants: tuple[Size | float, ...]
    output: int = 0

    foldable = False

    @property
    def sizes(self) -> Shape:
        return (*self.groups, *(x for x in self.constants if not isinstance(x, float)))

    @property
    def result_index(self) -> int:
        return self.output

    @property
    def call(self) -> Primitive:
        return replace(self, output=0)

    def shape(self, inputs: Sequence[Node]) -> Shape:
        return self.results[self.output][1]

    def evaluate(self, inputs: Sequence[Array], shape: tuple[int, ...], sizes: Sizes) -> Array:
        raise UnsupportedError("a SPIR-V kernel runs only on a Vulkan device, and not on the host")

    def operations(self, node: Node) -> Size:
        return 0

    def mixes_rows(self, node: Node, batch: Batch) -> str | None:
        return "is a kernel of the user's own"
