"""The primitives that every operator is written over. `base.py` says what each must answer."""

from lahar.graphs.ir.primitives.base import ELEMENT_OPERATIONS, Batch, Node, Primitive, Role
from lahar.graphs.ir.primitives.custom import Custom
from lahar.graphs.ir.primitives.detection import RoiPool, Suppress
from lahar.graphs.ir.primitives.elementwise import FUNCTIONS, RELABELLING, Map
from lahar.graphs.ir.primitives.linear_attention import LinearAttention
from lahar.graphs.ir.primitives.matmul import Attention, Convolution, MatMul, QuantizingMatMul
from lahar.graphs.ir.primitives.movement import (
    Bits,
    Concat,
    Copy,
    Corner,
    FoldBarrier,
    Gather,
    IndexedWeights,
    Movement,
    OutputShard,
    Pad,
    PoolRows,
    Reshape,
    View,
    Walk,
    Words,
    broadcasts,
    row_major,
    slides,
)
from lahar.graphs.ir.primitives.parameter import Epoch, Parameter, ParameterRead
from lahar.graphs.ir.primitives.reductions import Reduce, Scan, Softmax, identity_of
from lahar.graphs.ir.primitives.scatter import Scatter
from lahar.graphs.ir.primitives.sort import ArgSort, Merge
from lahar.graphs.ir.primitives.sources import Constant, Input, InputShard, Iota, SizeData, hiding_parameters
from lahar.graphs.ir.primitives.winograd import Winograd, WinogradInput, WinogradOutput

__all__ = [
    "ELEMENT_OPERATIONS",
    "FUNCTIONS",
    "RELABELLING",
    "ArgSort",
    "Attention",
    "Batch",
    "Bits",
    "Concat",
    "Constant",
    "Convolution",
    "Copy",
    "Corner",
    "Custom",
    "Epoch",
    "FoldBarrier",
    "Gather",
    "IndexedWeights",
    "Input",
    "InputShard",
    "Iota",
    "LinearAttention",
    "Map",
    "MatMul",
    "Merge",
    "Movement",
    "Node",
    "OutputShard",
    "Pad",
    "Parameter",
    "ParameterRead",
    "PoolRows",
    "Primitive",
    "QuantizingMatMul",
    "Reduce",
    "Reshape",
    "RoiPool",
    "Role",
    "Scan",
    "Scatter",
    "SizeData",
    "Softmax",
    "Suppress",
    "View",
    "Walk",
    "Winograd",
    "WinogradInput",
    "WinogradOutput",
    "Words",
    "broadcasts",
    "hiding_parameters",
    "identity_of",
    "row_major",
    "slides",
]
