"""The launch of a user's own kernel, once it is known to ask nothing of the device that Lahar has not enabled."""

import math
import struct

from lahar.graphs.errors import InputError, UnsupportedError
from lahar.graphs.ir.bucket import Bucket
from lahar.graphs.ir.primitives import Custom
from lahar.graphs.ir.reflection import Interface, reflect
from lahar.graphs.ir.sizes import Size
from lahar.graphs.ir.steps import Step
from lahar.graphs.ir.target import Target
from lahar.shaders.kernel import Access, Kernel, Launch, NeedsExactSizes, Slot

_BY_WIDTH = {"float64": 10, "int64": 11, "float16": 4433, "int8": 4448}
"""SPIR-V's capabilities Float64, Int64, StorageBuffer16BitAccess and StorageBuffer8BitAccess."""

_MATRIX, _SHADER, _ELECT = 0, 1, 61
_SUBGROUPS = range(62, 67)
"""Votes, arithmetic, ballots and the two kinds of shuffle."""

_EXTENSIONS = {"SPV_KHR_storage_buffer_storage_class", "SPV_KHR_16bit_storage", "SPV_KHR_8bit_storage"}


def custom_launches(step: Step, custom: Custom, bucket: Bucket, target: Target) -> list[Launch]:
    """Returns the launch of a user's kernel. Its sizes are recorded with it, so each set of sizes has its own plan."""

    def exact(size: Size) -> int:
        if not isinstance(settled := bucket.simplified(size), int):
            raise NeedsExactSizes
        return settled

    interface, layer = reflect(custom.spirv), f"layer {step.result.layer!r}"
    tensors = [*map(step.tensors.index, (*step.result.inputs, *step.results))]
    lengths = {n: max(-(-exact(x.count) * x.dtype.itemsize // 4) * 4, 4) for n, x in enumerate(step.tensors)}
    x, y, z = map(exact, custom.groups)
    for what, needed, most in [
        ("bindings", len(tensors), target.bindings),
        ("push constants", len(custom.constants), target.push_words),
        ("invocations in a workgroup", math.prod(interface.workgroup), target.lanes),
        ("invocations along a workgroup's z", interface.workgroup[2], 64),
        ("bytes of shared memory", interface.shared_bytes, target.shared_bytes),
        ("workgroups along one axis", max(x, y, z), target.groups),
        ("bytes in one binding", max(lengths.values()), target.binding_bytes),
    ]:
        if needed > most:
            raise UnsupportedError(f"{layer} needs {needed:,} {what}, but the device has {most:,}")
    if lacking := _lacking(interface, target):
        raise UnsupportedError(f"{layer} needs SPIR-V's {' and '.join(lacking)}, which this device has not enabled")

    numbers = [word if isinstance(word, float) else exact(word) for word in custom.constants]
    try:
        words = tuple(_word(number, interface.constants.get(place)) for place, number in enumerate(numbers))
    except (struct.error, OverflowError):
        raise InputError(f"the constants of {layer}, {numbers}, do not all fit in 32 bits") from None
    slots = tuple(Slot(tensor, Access.BUFFER) for tensor in tensors)
    lanes, pushed = math.prod(interface.workgroup), tuple(f"constant{place}" for place in range(len(words)))
    kernel = Kernel("custom", custom.spirv, slots, pushed, (), x, lanes, entry=interface.entry, first_binding=0)
    has_work = x * y * z and any(exact(result.count) for result in step.results)
    return [Launch(kernel, x, words, (), (), {}, lengths, (y, z))] if has_work else []


def _word(number: float, kind: str | None) -> int:
    code = "f" if kind == "f" or isinstance(number, float) else "i" if number < 0 else "I"
    return int.from_bytes(struct.pack(f"<{code}", number), "little")


def _lacking(interface: Interface, target: Target) -> list[str]:
    enabled = {_MATRIX, _SHADER, _ELECT, *(_BY_WIDTH[width] for width in target.widths)}
    enabled.update(_SUBGROUPS if target.subgroup > 1 else ())
    capabilities = [f"capability {number}" for number in sorted(interface.capabilities - enabled)]
    return capabilities + [f"extension {name}" for name in sorted(interface.extensions - _EXTENSIONS)]
