"""Operators that make a complex tensor or take it apart, and those that treat its two parts alike."""

from functools import partial
from typing import Any

from lahar.graphs.errors import UnsupportedError
from lahar.graphs.formats.aten.builder import AtenBuilder, Complex, Tensor
from lahar.graphs.formats.aten.registry import LOWERINGS, aten, lowers_complex, prims
from lahar.graphs.model.builder import Result


@lowers_complex(aten.view_as_complex, aten.view_as_complex_copy)
def view_as_complex(b: AtenBuilder, x: Tensor) -> Any:
    return b.from_pairs(x)


@lowers_complex(aten.view_as_real, aten.view_as_real_copy)
def view_as_real(b: AtenBuilder, z: Complex) -> Any:
    return b.pairs(z)


@lowers_complex(aten.complex.default)
def from_parts(b: AtenBuilder, real: Tensor, imag: Tensor) -> Any:
    return Complex(b.expand(real, b.result.shape), b.expand(imag, b.result.shape))


@lowers_complex(aten._conj, aten._conj_copy, aten._conj_physical, aten.conj_physical, prims.conj, prims.conj_physical)
def conjugate(b: AtenBuilder, z: Complex) -> Any:
    """PyTorch only marks a view as conjugated. A value here is always what the tensor means, whatever its mark."""
    return Complex(z.real, -z.imag)


@lowers_complex(aten._to_copy, prims.convert_element_type)
def convert(b: AtenBuilder, z: Complex | Tensor, *dtype: Any, **options: Any) -> Any:
    if not isinstance(z, Complex):
        return Complex(z, _part(b, z, "imag"))
    if b.result.fake.is_complex():
        return z
    return b.cast(z.real, bool) | b.cast(z.imag, bool) if b.result.dtype == bool else z.real


def _part(b: AtenBuilder, x: Any, name: str) -> Any:
    """The part "real" or "imag" of a tensor or a number, which may be real, or of each in a list."""
    if isinstance(x, list | tuple):
        return [_part(b, each, name) for each in x]
    if isinstance(x, Complex | complex):
        return getattr(x, name)
    if name == "real":
        return x
    return Tensor(b, b.full(x.shape, 0, x.dtype).name, x.fake) if isinstance(x, Tensor) else 0


def _for_each_part(places: tuple[int, ...], b: AtenBuilder, *arguments: Any, **keywords: Any) -> Any:
    """Lowers a linear operator once for each part of the arguments at some places, as if those were real."""
    others = [x for place, x in enumerate(arguments) if place not in places] + list(keywords.values())
    if any(isinstance(x, Complex | complex) for x in others) or not b.result.fake.is_complex():
        raise UnsupportedError("it mixes real and complex types")
    if b.node.target not in LOWERINGS:
        raise UnsupportedError("Lahar lacks this operator for complex numbers")

    def lowered(name: str) -> Any:
        parts = (_part(b, x, name) if place in places else x for place, x in enumerate(arguments))
        return LOWERINGS[b.node.target](b, *parts, **keywords)

    real, imag = lowered("real"), lowered("imag")
    if isinstance(real, Result):
        return Complex(real, imag)
    return [None if x is None else Complex(x, y) for x, y in zip(real, imag, strict=True)]


_LINEAR = {
    (0,): """alias clone detach lift_fresh lift_fresh_copy _unsafe_view squeeze unsqueeze permute transpose t expand
        repeat slice narrow_copy select split unsafe_split split_with_sizes unbind cat flip roll unfold diagonal tril
        triu index _unsafe_index index_select gather take embedding reflection_pad1d reflection_pad2d
        replication_pad1d replication_pad2d neg sum mean cumsum scalar_tensor""",
    (0, 1): "copy slice_scatter select_scatter diagonal_scatter full_like fill",
    (0, 2): "constant_pad_nd index_put _unsafe_index_put masked_fill new_full",
    (0, 3): "index_add index_copy scatter_add",
    (1,): "full",
    (1, 2): "where",
}
"""The operators that move or add elements, by the places of the arguments that those come from."""

for _places, _names in _LINEAR.items():
    lowers_complex(*(getattr(aten, name) for name in _names.split()))(partial(_for_each_part, _places))
lowers_complex(aten.view.default)(partial(_for_each_part, (0,)))


@lowers_complex(aten.zeros.default, aten.zeros_like, aten.new_zeros, aten.zero, aten.ones.default, aten.ones_like)
@lowers_complex(aten.new_ones, aten.eye, aten.empty.memory_format, aten.empty_like, aten.empty_strided, aten.new_empty)
def real_factory(b: AtenBuilder, *arguments: Any, **options: Any) -> Any:
    """These read no operand's contents."""
    real = LOWERINGS[b.node.target](b, *arguments, **options)
    return Complex(real, b.full(b.result.shape, 0, b.result.dtype)) if b.result.fake.is_complex() else real
