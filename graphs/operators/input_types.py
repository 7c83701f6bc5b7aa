"""The element types that each operator takes. A layer with any other is refused before its operator is called.

An operator takes the types for which its arithmetic is right. With few exceptions, those include all that its newest
schema allows.
"""

from collections.abc import Sequence
from itertools import chain, cycle
from typing import Any

import numpy as np

from lahar.graphs.errors import GraphError
from lahar.graphs.ir.dtypes import BFLOAT16, DTYPES, E8M0, NARROW, DType, wide_type
from lahar.graphs.ir.layers import Layer
from lahar.graphs.operators.operands import is_known_tensor


def _named(*names: str) -> set[DType]:
    return set(map(np.dtype, names))


_ALL = _named(*DTYPES)
_FLOATS, _INTEGERS = ({dtype for dtype in _ALL if wide_type(dtype).kind in kinds} for kinds in ("f", "iu"))
CODES = NARROW.keys() - {BFLOAT16, E8M0} | _named("int8", "uint8", "int16", "uint16")
"""The types that a tensor can be quantised to."""

_CLASSES: dict[str, tuple[set[DType], str]] = {
    "any": (_ALL, "a tensor"),
    "pixel": (_ALL - (_INTEGERS & NARROW.keys()), "a float, bool, or an integer of 8 bits or more"),
    "number": (_FLOATS | _INTEGERS, "a float or an integer"),
    "signed": (_FLOATS | {x for x in _INTEGERS if wide_type(x).kind == "i"}, "a float or a signed integer"),
    "float": (_FLOATS, "a float"),
    "integer": (_INTEGERS, "an integer"),
    "size": (_INTEGERS - NARROW.keys(), "an integer of 8 bits or more"),
    "index": (_named("int32", "int64"), "int32 or int64"),
    "byte": (_named("int8", "uint8"), "int8 or uint8"),
    "word": (_named("uint8", "uint32"), "uint8 or uint32"),
    "code": (CODES, "an integer of at most 16 bits, or a float of at most 8"),
    "packed": (CODES & NARROW.keys() | _named("uint8"), "uint8, an integer of 2 or 4 bits, or a float of at most 8"),
    "cache": (_FLOATS | _named("int8", "uint8"), "a float, int8 or uint8"),
    "zero": (_FLOATS | _named("uint8"), "uint8 or a float"),
    **{name: (_named(name), name) for name in ("bool", "uint8", "float32")},
}

_QUANTIZED = "Byte float32 size"
"""A tensor of codes, with its scale and zero point."""

_OPERATORS = {
    "Any...": """ArgMax ArgMin BitCast BlocksToDepth Cast Concat DepthToBlocks DepthToSpace Equal EyeLike Flatten
        Identity Max Min MoveAxis NonZero Optional OptionalGetElement OptionalHasElement RandomNormalLike
        RandomUniformLike SequenceConstruct Shape Size SpaceToDepth Transpose Unique""",
    "any...": "CastLike ConcatFromSequence Kernel RandomNormal RandomUniform SequenceEmpty SequenceLength",
    "Number...": """Abs Add Clip Div Einsum Gemm GlobalMaxPool Greater GreaterOrEqual Hardmax IsNaN Less LessOrEqual
        MatMul MaxPool Mod Mul PRelu Range Relu Shrink Sign Sub Sum com.microsoft.FusedGemm""",
    "Float...": """Acos Acosh Asin Asinh Atan Atanh AveragePool Bernoulli Ceil Celu Conv ConvTranspose Cos Cosh Det Elu
        Erf Exp Expm1 Floor GeGLU Gelu GlobalAveragePool GlobalLpPool GlobalMomentsPool HardSigmoid HardSwish IsInf LRN
        LeakyRelu Log Log1p LogCumSumExp LogSoftmax LpNormalization LpPool Mean MeanVarianceNormalization Mish
        Multinomial Reciprocal Round Selu Sigmoid Sin Sinh Softmax Softplus Softsign Sqrt SwiGLU Swish Tan Tanh
        ThresholdedRelu CausalConvWithState DeformConv com.microsoft.BiasGelu com.microsoft.FastGelu
        com.microsoft.FusedConv com.microsoft.FusedMatMul com.microsoft.Gelu com.microsoft.QuickGelu
        com.microsoft.SkipLayerNormalization com.microsoft.SkipSimplifiedLayerNormalization""",
    "float...": """BatchNormalization GroupNormalization InstanceNormalization LayerNormalization PooledNormalization
        RMSNormalization SimplifiedLayerNormalization""",
    "Integer...": "BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor",
    "signed": "Neg",
    "bool...": "And Not Or Xor",
    "size...": "BlackmanWindow ConstantOfShape HammingWindow HannWindow",
    "number...": "Pow ScaleBias",
    "any size...": """CenterCropPad Expand ReduceMax ReduceMin Reshape ReverseSequence SequenceAt SequenceErase Slice
        Split SplitToSequence Squeeze SymmetricPad Tile Unsqueeze""",
    "number size...": """Col2Im CumProd CumSum ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMean ReduceProd
        ReduceSum ReduceSumSquare TopK""",
    "float size...": "AffineGrid DFT",
    "any index": "Gather GatherElements GatherND Trilu",
    "Any index Any": "Scatter ScatterElements ScatterND",
    "Any Any index": "TensorScatter",
    "Any size Any size": "Pad",
    "any any size": "SequenceInsert",
    "any bool": "Assert Compress",
    "bool Any Any": "Where",
    "number number any": "OneHot",
    "pixel number": "Upsample",
    "pixel number number size": "Resize",
    "any float": "GridSample",
    "number index size": "MaxUnpool",
    "float number index": "RoiAlign",
    "float float size number number": "NonMaxSuppression",
    "float number any": "Dropout",
    "float index float": "NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss",
    "Float Float index Float": "GroupedMatMul",
    "float size float size": "STFT",
    "size size size number number": "MelWeightMatrix",
    "Float Float Float Float index Float...": "GRU LSTM RNN",
    "Float Float float any Float float index": "Attention",
    "Float Float Float float Float Float": "LinearAttention com.microsoft.LinearAttention",
    "Float Float Float index float float float32 float32 float32 index index": "com.microsoft.GatedDeltaNet",
    "Float float32 float32 Float": "com.microsoft.LinearAttentionGate",
    "Float Float Float Float": "com.microsoft.CausalConvWithState com.microsoft.GatedAdd com.microsoft.GatedRMSNorm",
    "float float float index": "RotaryEmbedding",
    "number number code": "QuantizeLinear com.microsoft.QuantizeLinear",
    "number float number": "DequantizeLinear com.microsoft.DequantizeLinear",
    "float32": "DynamicQuantizeLinear",
    "byte byte size size": "ConvInteger MatMulInteger",
    "code float number code float number float code": "QLinearMatMul",
    "byte float32 size byte float32 size float32 byte index": "QLinearConv",
    "uint8": "DequantizePacked Pack",
    "word size": "Unpack",
    "Float Float Float index Float Float index": "com.microsoft.Attention",
    "Float Float Float Float index Float Float Float index index": "com.microsoft.MultiHeadAttention",
    "Float Float Float cache cache index index float float index float float float32 float32 float float any": (
        "com.microsoft.GroupQueryAttention"
    ),
    "Float Float Float Float index index Float": "com.microsoft.PackedMultiHeadAttention",
    "Float Float Float Float Float index index index float float any float float float any...": (
        "com.microsoft.PagedAttention"
    ),
    "Float Float Float Float Float index index index index float float": "com.microsoft.SparseAttention",
    "Float uint8 uint8 float32 float32 Float": "com.microsoft.MatMulBlockQuantizedFp4Weight",
    "Float float float32 float32 Float": "com.microsoft.MatMulBlockQuantizedFp8Weight",
    "float index float float": "com.microsoft.RotaryEmbedding com.microsoft.MRotaryEmbedding",
    "index index Float Float Float Float Float index index": "com.microsoft.EmbedLayerNormalization",
    "float uint8 float zero index float": "com.microsoft.MatMulNBits",
    "Float Float Float Float Float Float Float Float": "com.microsoft.MoE",
    f"Float Float {'packed float Float ' * 3}packed packed packed Float float32 float32 any...": "com.microsoft.QMoE",
    "Packed index float Packed": "com.microsoft.GatherBlockQuantized",
    f"{_QUANTIZED} float32 byte": """com.microsoft.QLinearAveragePool com.microsoft.QLinearGlobalAveragePool
        com.microsoft.QLinearLeakyRelu com.microsoft.QLinearSigmoid com.microsoft.QLinearSoftmax""",
    f"{_QUANTIZED} {_QUANTIZED} float32 byte": "com.microsoft.QLinearAdd com.microsoft.QLinearMul",
    f"bool {_QUANTIZED} {_QUANTIZED} float32 byte": "com.microsoft.QLinearWhere",
    f"float32 byte {_QUANTIZED}...3": "com.microsoft.QLinearConcat",
    "byte float32 size byte float32 size index float32 byte": "com.microsoft.QGemm",
    "byte byte Float Float size size Float": "com.microsoft.MatMulIntegerToFloat",
    "float32 byte float32 size float32": "com.microsoft.DynamicQuantizeMatMul",
    "byte byte Float Float Float index size size Float": "com.microsoft.QAttention",
    f"index index {'byte ' * 5}index {'float32 ' * 5}size...": "com.microsoft.QEmbedLayerNormalization",
    "float32 byte byte float32 index float32 float32 float32 float32 size...2": "com.microsoft.DynamicQuantizeLSTM",
}
"""Each key has a class of types for each input. Inputs whose class has a capital must all have the same type.

Dots repeat the last class for the remaining inputs, or so many last classes if a number follows them.
"""


def _spelt_out(signature: str) -> tuple[list[str], list[str]]:
    """The classes of the first inputs, and those that then repeat."""
    listed, dots, count = signature.partition("...")
    classes = listed.split()
    return classes, classes[-int(count or 1) :] if dots else []


SIGNATURES = {op: _spelt_out(signature) for signature, ops in _OPERATORS.items() for op in ops.split()}


def check_types(layer: Layer, inputs: Sequence[Any]) -> None:
    first, repeating = SIGNATURES.get(layer.full_op.removeprefix("lahar."), ((), ()))
    shared: DType | None = None
    for name, x, word in zip(layer.inputs, inputs, chain(first, cycle(repeating)), strict=False):
        if not is_known_tensor(x):
            continue
        allowed, description = _CLASSES[word.lower()]
        if x.dtype not in allowed:
            raise GraphError(f"it does not take {x.dtype}: its input {name!r} must be {description}")
        if word.istitle():
            shared = x.dtype if shared is None else shared
            if x.dtype != shared:
                raise GraphError(f"its inputs must have one type but have {shared} and {x.dtype}")
