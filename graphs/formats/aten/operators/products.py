"""Matrix products and convolutions."""

from collections.abc import Sequence
from typing import Any

from torch.nn import functional

from lahar.graphs.errors import UnsupportedError
from lahar.graphs.formats.aten.builder import AtenBuilder, Tensor
from lahar.graphs.formats.aten.registry import aten, decomposes, lowers
from lahar.graphs.formats.aten.types import Number, is_symbolic


@lowers(aten.mm.default, aten.bmm.default, aten.mv.default, aten.dot.default, aten.vdot.default, aten._int_mm.default)
def matmul(b: AtenBuilder, x: Tensor, y: Tensor) -> Any:
    return b.cast(x, b.result.dtype) @ b.cast(y, b.result.dtype)


@lowers(aten.addmm.default, aten.baddbmm.default, aten.addmv.default)
def add_matmul(b: AtenBuilder, bias: Tensor, x: Tensor, y: Tensor, *, beta: Number = 1, alpha: Number = 1) -> Any:
    """With a `beta` of 0 the bias is not read, so a NaN in it does not spread."""
    if alpha == beta == 1 and y.rank == 2:
        return b.Gemm(x, y, bias)
    product = b.widened(x) @ b.widened(y)
    product = product if alpha == 1 else product * b.widened(alpha)
    return product if beta == 0 else product + (b.widened(bias) if beta == 1 else b.widened(bias) * b.widened(beta))


@lowers(aten.convolution.default)
def convolution(
    b: AtenBuilder,
    x: Tensor,
    filters: Tensor,
    bias: Tensor | None,
    stride: Sequence[Number],
    padding: Sequence[Number],
    dilation: Sequence[Number],
    transposed: bool,
    output_padding: Sequence[Number],
    groups: Number,
) -> Any:
    if any(map(is_symbolic, (*stride, *padding, *dilation, *output_padding, groups))):
        raise UnsupportedError("its stride, padding, dilation or groups depend on a size")

    def for_each_axis(numbers: Sequence[int]) -> list[int]:
        return list(numbers) * (x.rank - 2 if len(numbers) == 1 else 1)

    window = {
        "strides": for_each_axis(stride),
        "dilations": for_each_axis(dilation),
        "pads": 2 * for_each_axis(padding),
    }
    if transposed:
        return b.ConvTranspose(x, filters, bias, group=groups, output_padding=for_each_axis(output_padding), **window)
    return b.Conv(x, filters, bias, group=groups, **window)


@decomposes(aten.addbmm.default)
def add_sum_of_matmuls(bias: Any, x: Any, y: Any, *, beta: Number = 1, alpha: Number = 1) -> Any:
    return aten.addmm(bias, x.transpose(0, 1).flatten(1), y.flatten(0, 1), beta=beta, alpha=alpha)


@decomposes(aten._trilinear.default)
def trilinear(x: Any, weight: Any, y: Any, *axes: Any) -> Any:
    """Of all its uses, only `nn.Bilinear`'s."""
    if [list(each) for each in axes[:4]] != [[1, 3], [0], [1, 2], [2, 3]]:
        return NotImplemented
    return (x @ weight * y).sum(2).t().contiguous()


@decomposes(aten.convolution.default)
def integer_convolution(x: Any, filters: Any, bias: Any, *options: Any) -> Any:
    """ONNX convolves only floats, so integers take a matmul of their windows."""
    if x.is_floating_point():
        return NotImplemented
    *window, transposed, output_padding, groups = options
    axes = range(2, x.ndim)
    window = [list(numbers) * (len(axes) // len(numbers)) for numbers in (*window, output_padding)]
    if transposed:
        filters = filters.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(list(axes))
    for axis, stride, padding, dilation, extra in zip(axes, *window, strict=True):
        reach, x = (filters.shape[axis] - 1) * dilation, x.movedim(axis, -1)
        if transposed:  # It is the plain convolution of an input that has zeros between its elements.
            x = functional.pad(x[..., None], (0, stride - 1)).flatten(-2)
            x = functional.pad(x, (reach - padding, reach - padding + extra + 1 - stride))
        else:
            x = functional.pad(x, (padding, padding))
        x = x.movedim(-1, axis).unfold(axis, reach + 1, 1 if transposed else stride)[..., ::dilation]
    windows = x.unflatten(1, (groups, -1)).flatten(-len(axes)).movedim(2, -2).flatten(-2).flatten(2, -2)
    y = (filters.flatten(1).unflatten(0, (groups, -1)) @ windows.mT).flatten(1, 2)
    return (y if bias is None else y + bias[:, None]).unflatten(2, x.shape[2 : 2 + len(axes)])


@lowers(aten._grouped_mm.default)
def grouped_matmul(
    b: AtenBuilder, x: Tensor, matrices: Tensor, ends: Tensor | None = None, bias: None = None, dtype: Any = None
) -> Any:
    """A mixture of experts: each run of rows has a matrix of its own. Rows after the last run have no set result."""
    if ends is None or (x.rank, matrices.rank, bias) != (2, 3, None):
        raise UnsupportedError("only the rows of its first operand can be grouped")
    earlier = b.Unsqueeze(b.arange(x.shape[0]), [1]) >= b.cast(b.Slice(ends, [0], [-1]), "int64")
    return b.Squeeze(b.GroupedMatMul(x, matrices, b.ReduceSum(b.cast(earlier, "int64"), [1])), [1])


@lowers("transformers.grouped_mm_fallback.default")
def transformers_grouped_matmul(b: AtenBuilder, x: Tensor, matrices: Tensor, ends: Tensor) -> Any:
    """Transformers' mixtures of experts call this for any type but bfloat16. Rows after the last run give zeros."""
    is_in_a_run = b.arange(x.shape[0], trailing=1) < b.cast(b.Gather(ends, -1), "int64")
    return b.Where(is_in_a_run, grouped_matmul(b, x, matrices, ends), 0)
