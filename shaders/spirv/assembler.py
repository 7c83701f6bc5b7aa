"""Assembles a SPIR-V 1.5 module with one compute entry point. The numbers are the specification's."""

import struct
from collections.abc import Collection
from enum import IntEnum

import numpy as np

from lahar.graphs.ir.dtypes import DType, Scalar
from lahar.shaders.kernel import SIZES_BINDING

BOOL, I32, U32, U64, F16, F32 = map(np.dtype, ("bool", "int32", "uint32", "uint64", "float16", "float32"))


class Op(IntEnum):
    """The SPIR-V opcodes that Lahar emits, without their `Op` prefix."""

    Extension = 10
    ExtInstImport = 11
    ExtInst = 12
    MemoryModel = 14
    EntryPoint = 15
    ExecutionMode = 16
    Capability = 17
    TypeVoid = 19
    TypeBool = 20
    TypeInt = 21
    TypeFloat = 22
    TypeVector = 23
    TypeImage = 25
    TypeArray = 28
    TypeRuntimeArray = 29
    TypeStruct = 30
    TypePointer = 32
    TypeFunction = 33
    ConstantTrue = 41
    ConstantFalse = 42
    Constant = 43
    ConstantComposite = 44
    Function = 54
    FunctionEnd = 56
    Variable = 59
    Load = 61
    Store = 62
    AccessChain = 65
    Decorate = 71
    MemberDecorate = 72
    CompositeConstruct = 80
    CompositeExtract = 81
    ImageFetch = 95
    ConvertFToU = 109
    ConvertFToS = 110
    ConvertSToF = 111
    ConvertUToF = 112
    UConvert = 113
    SConvert = 114
    FConvert = 115
    ConvertUToPtr = 120
    Bitcast = 124
    SNegate = 126
    FNegate = 127
    IAdd = 128
    FAdd = 129
    ISub = 130
    FSub = 131
    IMul = 132
    FMul = 133
    UDiv = 134
    SDiv = 135
    FDiv = 136
    UMulExtended = 151
    IsNan = 156
    LogicalEqual = 164
    LogicalNotEqual = 165
    LogicalOr = 166
    LogicalAnd = 167
    LogicalNot = 168
    Select = 169
    IEqual = 170
    ULessThan = 176
    SLessThan = 177
    ULessThanEqual = 178
    SLessThanEqual = 179
    FOrdEqual = 180
    FOrdLessThan = 184
    FOrdLessThanEqual = 188
    ShiftRightLogical = 194
    ShiftRightArithmetic = 195
    ShiftLeftLogical = 196
    BitwiseOr = 197
    BitwiseXor = 198
    BitwiseAnd = 199
    ControlBarrier = 224
    AtomicAnd = 240
    AtomicOr = 241
    LoopMerge = 246
    SelectionMerge = 247
    Label = 248
    Branch = 249
    BranchConditional = 250
    Return = 253
    GroupNonUniformBroadcast = 337
    GroupNonUniformShuffle = 345
    GroupNonUniformShuffleXor = 346
    SDot = 4450
    TypeCooperativeMatrix = 4456
    CooperativeMatrixLoad = 4457
    CooperativeMatrixStore = 4458
    CooperativeMatrixMulAdd = 4459


class Glsl(IntEnum):
    """The GLSL.std.450 extended instructions."""

    RoundEven = 2
    Trunc = 3
    FAbs = 4
    Floor = 8
    Ceil = 9
    Exp = 27
    Sqrt = 31
    UMin = 38
    SMin = 39
    SMax = 42
    Fma = 50
    PackHalf2x16 = 58
    UnpackHalf2x16 = 62
    FindILsb = 73


class Capability(IntEnum):
    Shader = 1
    Float16 = 9
    Float64 = 10
    Int64 = 11
    SampledBuffer = 46
    GroupNonUniform = 61
    GroupNonUniformBallot = 64
    GroupNonUniformShuffle = 65
    StorageBuffer16BitAccess = 4433
    StorageBuffer8BitAccess = 4448
    DenormPreserve = 4464
    SignedZeroInfNanPreserve = 4466
    VulkanMemoryModel = 5345
    VulkanMemoryModelDeviceScope = 5346
    PhysicalStorageBufferAddresses = 5347
    DotProductInput4x8BitPacked = 6018
    DotProduct = 6019
    CooperativeMatrix = 6022


class Storage(IntEnum):
    """SPIR-V's storage classes. `Workgroup` is shared memory, and `Function` an invocation's own variables."""

    UniformConstant = 0
    Input = 1
    Uniform = 2
    Workgroup = 4
    Function = 7
    PushConstant = 9
    StorageBuffer = 12
    PhysicalStorageBuffer = 5349


class Decoration(IntEnum):
    Block = 2
    ArrayStride = 6
    BuiltIn = 11
    Aliased = 20
    NonWritable = 24
    Binding = 33
    DescriptorSet = 34
    Offset = 35
    NoContraction = 42


class BuiltIn(IntEnum):
    WorkgroupId = 26
    LocalInvocationId = 27
    SubgroupId = 40
    SubgroupLocalInvocationId = 41


class Scope(IntEnum):
    Device = 1
    Workgroup = 2
    Subgroup = 3


MAGIC, VERSION = 0x07230203, 0x00010500
ADDRESSING_LOGICAL, ADDRESSING_PHYSICAL, MEMORY_MODEL_GLSL, MEMORY_MODEL_VULKAN, MODEL_COMPUTE = 0, 5348, 1, 3, 5
MODE_LOCAL_SIZE, MODE_PRESERVE_DENORMALS, MODE_PRESERVE_NAN = 17, 4459, 4461
DIMENSION_BUFFER, ACCESS_ALIGNED, ACCESS_NON_PRIVATE, CONTROL_NONE, CONTROL_DONT_UNROLL = 5, 2, 0x20, 0, 2
RELAXED, ACQUIRE_RELEASE_WORKGROUP_MEMORY, MAKE_AVAILABLE_AND_VISIBLE = 0, 0x108, 0x6000
ROW_MAJOR, COLUMN_MAJOR, MATRIX_A, MATRIX_B, MATRIX_ACCUMULATOR, PACKED_4X8 = 0, 1, 0, 1, 2, 0

_EXTENSIONS = {
    Capability.CooperativeMatrix: b"SPV_KHR_cooperative_matrix\0",
    Capability.DotProduct: b"SPV_KHR_integer_dot_product\0",
}
_NARROW_STORAGE = {1: Capability.StorageBuffer8BitAccess, 2: Capability.StorageBuffer16BitAccess}


def instruction(op: Op, *operands: int) -> tuple[int, ...]:
    """Encodes one instruction. Its first word holds its length and its opcode."""
    return ((len(operands) + 1) << 16 | op, *operands)


def _words(data: bytes) -> tuple[int, ...]:
    data += bytes(-len(data) % 4)
    return struct.unpack(f"<{len(data) // 4}I", data)


class Module:
    """A SPIR-V module under construction. Its methods return SPIR-V ids, and `body` takes the instructions of `main`.

    Types and constants are declared once each. Integer types carry no sign: the instructions do.
    """

    def __init__(self, widths: Collection[str]) -> None:
        """`widths` names the optional types that the device has. A 64-bit type that it lacks is two 32-bit words."""
        self._widths = widths
        self.capabilities = {Capability.Shader}
        self.body: list[int] = []
        self.ids = 0
        self.exact: set[int] = set()
        """The results that are marked `NoContraction`."""
        self._decorations: list[int] = []
        self._declarations: list[int] = []
        self._locals: list[int] = []
        self._interface: list[int] = []
        self._declared: dict[object, int] = {}
        self._words: dict[int, int] = {}
        self.glsl = self.new_id()
        self.uniforms, self.uniform_words = self.new_id(), 0
        """The variable of the uniform buffer, and its length. It is declared last, when that is known."""

    def new_id(self) -> int:
        self.ids += 1
        return self.ids

    def decorate(self, target: int, decoration: Decoration, *operands: int) -> None:
        self._decorations += instruction(Op.Decorate, target, decoration, *operands)

    def type(self, op: Op, *operands: int) -> int:
        if not (result := self._declared.get((op, operands))):
            result = self._declared[op, operands] = self.new_id()
            self._declarations += instruction(op, result, *operands)
        return result

    def is_emulated(self, dtype: DType) -> bool:
        """Whether this is a 64-bit type that the device lacks, and so is held as a vector of two 32-bit words."""
        return dtype.itemsize == 8 and ("float64" if dtype.kind == "f" else "int64") not in self._widths

    def scalar(self, dtype: DType) -> int:
        """Declares the type of `dtype`, and any capability that it needs."""
        if dtype not in self._declared:
            if dtype.kind == "b":
                return self.type(Op.TypeBool)
            if self.is_emulated(dtype):
                return self.vector(U32, 2)
            if dtype.itemsize == 8:
                self.capabilities.add(Capability.Float64 if dtype.kind == "f" else Capability.Int64)
            elif dtype.itemsize < 4:
                self.capabilities.add(_NARROW_STORAGE[dtype.itemsize])
            bits = dtype.itemsize * 8
            self._declared[dtype] = (
                self.type(Op.TypeFloat, bits) if dtype.kind == "f" else self.type(Op.TypeInt, bits, 0)
            )
        return self._declared[dtype]

    def vector(self, dtype: DType, width: int) -> int:
        return self.scalar(dtype) if width == 1 else self.type(Op.TypeVector, self.scalar(dtype), width)

    def pointer(self, storage: Storage, pointee: int) -> int:
        return self.type(Op.TypePointer, storage, pointee)

    def block(self, element: int, stride: int, length: int | None = None) -> int:
        """Declares a buffer's type: a struct that holds one array, whose length is set at run time if it is None."""
        key = ("block", element, length)
        if key not in self._declared:
            if length is None:
                array = self.type(Op.TypeRuntimeArray, element)
            else:
                # It is declared apart, since an array of the same length in shared memory may not have a stride.
                count, array = self.word(length), self.new_id()
                self._declarations += instruction(Op.TypeArray, array, element, count)
            self._declared[key] = self.type(Op.TypeStruct, array)
            self.decorate(array, Decoration.ArrayStride, stride)
            self.decorate(self._declared[key], Decoration.Block)
            self._decorations += instruction(Op.MemberDecorate, self._declared[key], 0, Decoration.Offset, 0)
        return self._declared[key]

    def constant(self, number: Scalar, dtype: DType) -> int:
        kind = self.scalar(dtype)
        if dtype.kind == "b":
            op, data = Op.ConstantTrue if number else Op.ConstantFalse, b""
        elif dtype.kind == "f":
            op, data = Op.Constant, np.array(number, dtype.newbyteorder("<")).tobytes()
        else:
            op, data = Op.Constant, (int(number) % 256**dtype.itemsize).to_bytes(dtype.itemsize, "little")
        if self.is_emulated(dtype):
            op, data = Op.ConstantComposite, struct.pack("<2I", *map(self.word, _words(data)))
        if (op, kind, data) not in self._declared:
            self._declared[op, kind, data] = self.new_id()
            self._declarations += instruction(op, kind, self._declared[op, kind, data], *_words(data))
        return self._declared[op, kind, data]

    def word(self, number: int) -> int:
        """Declares a uint32 constant."""
        return self._words.get(number) or self._words.setdefault(number, self.constant(number, U32))

    def variable(self, storage: Storage, pointee: int, result: int | None = None) -> int:
        result = result or self.new_id()
        declaration = instruction(Op.Variable, self.pointer(storage, pointee), result, storage)
        if storage is Storage.Function:
            self._locals += declaration
        else:
            self._declarations += declaration
            self._interface.append(result)
        return result

    def assemble(self, invocations: int) -> bytes:
        """Returns the finished binary, for workgroups of this many invocations."""
        if self.uniform_words:
            self._declare_uniforms()
        for result in sorted(self.exact):
            self.decorate(result, Decoration.NoContraction)
        void = self.type(Op.TypeVoid)
        signature, main, entry = self.type(Op.TypeFunction, void), self.new_id(), self.new_id()
        physical = Capability.PhysicalStorageBufferAddresses in self.capabilities
        preserve_nan = Capability.SignedZeroInfNanPreserve in self.capabilities
        denormals = Capability.DenormPreserve in self.capabilities
        cooperative = Capability.CooperativeMatrix in self.capabilities
        memory_model = MEMORY_MODEL_VULKAN if cooperative else MEMORY_MODEL_GLSL
        extensions = [name for needed, name in _EXTENSIONS.items() if needed in self.capabilities]
        words = [
            *(MAGIC, VERSION, 0, self.ids + 1, 0),
            *(word for needed in sorted(self.capabilities) for word in instruction(Op.Capability, needed)),
            *(word for name in extensions for word in instruction(Op.Extension, *_words(name))),
            *instruction(Op.ExtInstImport, self.glsl, *_words(b"GLSL.std.450\0")),
            *instruction(Op.MemoryModel, ADDRESSING_PHYSICAL if physical else ADDRESSING_LOGICAL, memory_model),
            *instruction(Op.EntryPoint, MODEL_COMPUTE, main, *_words(b"main\0"), *self._interface),
            *instruction(Op.ExecutionMode, main, MODE_LOCAL_SIZE, invocations, 1, 1),
            *(instruction(Op.ExecutionMode, main, MODE_PRESERVE_NAN, 32) if preserve_nan else ()),
            *(instruction(Op.ExecutionMode, main, MODE_PRESERVE_DENORMALS, 16) if denormals else ()),
            *self._decorations,
            *self._declarations,
            *instruction(Op.Function, void, main, CONTROL_NONE, signature),
            *instruction(Op.Label, entry),
            *self._locals,
            *self.body,
            *instruction(Op.Return),
            *instruction(Op.FunctionEnd),
        ]
        return struct.pack(f"={len(words)}I", *words)

    def _declare_uniforms(self) -> None:
        """Declares the uniform buffer as a struct of words, since an array's elements would lie 16 bytes apart."""
        word, block = self.scalar(U32), self.new_id()
        self._declarations += instruction(Op.TypeStruct, block, *[word] * self.uniform_words)
        self.decorate(block, Decoration.Block)
        for member in range(self.uniform_words):
            self._decorations += instruction(Op.MemberDecorate, block, member, Decoration.Offset, 4 * member)
        self.variable(Storage.Uniform, block, self.uniforms)
        self.decorate(self.uniforms, Decoration.DescriptorSet, 0)
        self.decorate(self.uniforms, Decoration.Binding, SIZES_BINDING)
