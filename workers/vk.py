"""The one door to the `vulkan` binding: its constants, structs and raw calls.

The binding's wrappers are ten times slower than its raw calls, and drop what nested structs point to, so only
`lib` and `ffi` are used. It is imported late, because importing it needs a Vulkan loader.
"""

import re
from functools import cache
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

from lahar.graphs.errors import DeviceError, DeviceLostError, OutOfMemoryError

Handle: TypeAlias = Any

# The binding lacks these, or has them wrong.
API_VERSION_1_2 = 1 << 22 | 2 << 12
WHOLE_SIZE = FOREVER = (1 << 64) - 1

HOW_TO_GET_A_DRIVER = (
    "Install your GPU's driver; or on Debian and Ubuntu, `apt install libvulkan1 mesa-vulkan-drivers`; "
    "or on macOS, `brew install vulkan-loader molten-vk`."
)

_pointees: WeakKeyDictionary[Any, object] = WeakKeyDictionary()
_found: dict[str, Any] = {}


@cache
def _binding() -> Any:
    try:
        import vulkan
    except OSError as error:
        raise DeviceError(f"no Vulkan loader was found. {HOW_TO_GET_A_DRIVER}") from error
    return vulkan


def __getattr__(name: str) -> Any:
    """`ffi`, and each constant without its VK_ prefix."""
    if name != "ffi" and not name.isupper():
        raise AttributeError(name)
    globals()[name] = _binding().ffi if name == "ffi" else getattr(_binding().lib, f"VK_{name}")
    return globals()[name]


@cache
def _structure_type(name: str) -> dict[str, int]:
    if _binding().ffi.typeof(f"Vk{name}").fields[0][0] != "sType":
        return {}
    words = re.sub(r"(?<=[a-z\d])(?=[A-Z\d])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name)
    return {"sType": getattr(_binding().lib, f"VK_STRUCTURE_TYPE_{words.upper()}")}


def struct(name: str, **fields: Any) -> Any:
    """A pointer to a new Vk<name>, with its sType set. It keeps alive what it points to."""
    pointer = _binding().ffi.new(f"Vk{name}*", _structure_type(name) | fields)
    _pointees[pointer] = fields
    return pointer


def array(kind: str, items: Any) -> Any:
    """A C array, from its length or its items. It keeps alive what they point to."""
    pointer = _binding().ffi.new(f"{kind}[]", items)
    _pointees[pointer] = items
    return pointer


def strings(names: list[str]) -> Any:
    return array("char*", [array("char", name.encode()) for name in names])


def text(characters: Any) -> str:
    return str(_binding().ffi.string(characters), errors="replace")


def plain(data: Any) -> Any:
    """C data as Python's. A struct becomes a dict, which takes in the fields of the structs inside it."""
    ffi = _binding().ffi
    if not isinstance(data, ffi.CData):
        return data
    if (kind := ffi.typeof(data)).kind == "array":
        return text(data) if kind.item.cname == "char" else [plain(item) for item in data]
    fields = {}
    for name, _ in kind.fields:
        if name not in ("sType", "pNext"):
            value = plain(getattr(data, name))
            fields.update(value if isinstance(value, dict) else {name: value})
    return fields


def find(instance: Handle, name: str) -> None:
    """Makes an extension's function callable. The loader exports none, and serves all instances with one address."""
    address = _binding().lib.vkGetInstanceProcAddr(instance, f"vk{name}".encode())
    _found[name] = _binding().ffi.cast(f"PFN_vk{name}", address)


def call(name: str, *arguments: Any) -> Any:
    """Calls vk<name>, which releases the GIL, and raises if it fails."""
    result = (_found.get(name) or _found.setdefault(name, getattr(_binding().lib, f"vk{name}")))(*arguments)
    if result is not None and result < 0:
        raise failure(name, result)
    return result


def failure(name: str, result: int) -> Exception:
    code = _binding().ffi.typeof("VkResult").elements.get(result, result)
    if code == "VK_ERROR_DEVICE_LOST":
        return DeviceLostError(f"the device was lost (in vk{name}). Close this engine and open a new one.")
    if code in ("VK_ERROR_OUT_OF_HOST_MEMORY", "VK_ERROR_OUT_OF_DEVICE_MEMORY"):
        return OutOfMemoryError(f"the driver is out of memory: vk{name} returned {code}. Try a lower memory_limit.")
    return DeviceError(f"vk{name} returned {code}.")


def output(name: str, kind: str, *arguments: Any) -> Any:
    """Calls a function whose last argument receives its result."""
    result = _binding().ffi.new(f"{kind}*")
    call(name, *arguments, result)
    return result[0]


def listing(name: str, kind: str, *arguments: Any) -> Any:
    """Calls a function that is asked twice, first for a count and then for that many items. Keep the array."""
    count = _binding().ffi.new("uint32_t*")
    call(name, *arguments, count, _binding().ffi.NULL)
    items = array(kind, [_structure_type(kind[2:])] * count[0] if kind.endswith("KHR") else count[0])
    call(name, *arguments, count, items)
    return items
