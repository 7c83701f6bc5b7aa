"""The only module that touches the `vulkan` cffi binding. It gives Vulkan's constants, structs and raw calls.

The binding's wrappers measured about ten times slower than raw calls, and they drop what nested structs point to. It
also opens the loader only by a bare name, which misses Homebrew's. So the package itself is never imported: Lahar takes
the file that holds its C declarations, and opens the loader with those. That is why its version is pinned.
"""

import os
import re
import sys
from contextlib import suppress
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias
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
"""Keeps alive what each struct or array points to, which cffi does not do."""
_functions: dict[str, Any] = {}


class _Binding(NamedTuple):
    ffi: Any
    lib: Any


def loader_paths() -> list[str]:
    """Where the Vulkan loader may be. macOS searches neither Homebrew's folder nor, from version 14, the SDK's."""
    if sys.platform != "darwin":
        return ["vulkan-1.dll" if sys.platform == "win32" else "libvulkan.so.1"]
    named = [os.environ[name] for name in ("VULKAN_SDK", "HOMEBREW_PREFIX") if name in os.environ]
    kits = sorted(Path.home().glob("VulkanSDK/*/macOS"), reverse=True)
    prefixes = [*named, sys.prefix, "/opt/homebrew", "/usr/local", "/opt/local", *kits]
    return ["libvulkan.1.dylib", *(str(Path(prefix, "lib/libvulkan.1.dylib")) for prefix in prefixes)]


@cache
def _binding() -> _Binding:
    package = find_spec("vulkan")
    spec = package and PathFinder.find_spec("_vulkancache", package.submodule_search_locations)
    assert spec and spec.loader, "the vulkan package is a dependency"
    spec.loader.exec_module(declarations := module_from_spec(spec))
    for path in loader_paths():
        with suppress(OSError):
            return _Binding(declarations.ffi, declarations.ffi.dlopen(path))
    raise DeviceError(f"no Vulkan loader was found. {HOW_TO_GET_A_DRIVER}")


def __getattr__(name: str) -> Any:
    """Provides `vk.ffi`, and each Vulkan constant without its VK_ prefix, on first use."""
    if name != "ffi" and not name.isupper():
        raise AttributeError(name)
    globals()[name] = _binding().ffi if name == "ffi" else getattr(_binding().lib, f"VK_{name}")
    return globals()[name]


@cache
def _structure_type(name: str) -> dict[str, int]:
    """The sType field of Vk<name>, derived from its name, or nothing if the struct has none."""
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
    """Converts C data to Python values. A struct becomes one flat dict, with the fields of nested structs in it."""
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
    """Loads an extension's function, so that `call` can reach it.

    The loader exports none of these. It gives the same address for every instance, so one table is enough.
    """
    address = _binding().lib.vkGetInstanceProcAddr(instance, f"vk{name}".encode())
    _functions[name] = _binding().ffi.cast(f"PFN_vk{name}", address)


def call(name: str, *arguments: Any) -> Any:
    """Calls vk<name>, which releases the GIL, and raises if it fails."""
    result = (_functions.get(name) or _functions.setdefault(name, getattr(_binding().lib, f"vk{name}")))(*arguments)
    if result is not None and result < 0:
        raise failure(name, result)
    return result


def failure(name: str, result: int) -> Exception:
    """Returns the Lahar error for a VkResult that vk<name> failed with."""
    code = _binding().ffi.typeof("VkResult").elements.get(result, result)
    if code == "VK_ERROR_DEVICE_LOST":
        return DeviceLostError(f"the device was lost (in vk{name}). Close this engine and open a new one.")
    if code in ("VK_ERROR_OUT_OF_HOST_MEMORY", "VK_ERROR_OUT_OF_DEVICE_MEMORY"):
        return OutOfMemoryError(f"the driver is out of memory: vk{name} returned {code}. Try a lower memory_limit.")
    return DeviceError(f"vk{name} returned {code}.")


def output(name: str, kind: str, *arguments: Any) -> Any:
    """Calls a function whose last argument is an out-pointer to a `kind`, and returns what it wrote there."""
    result = _binding().ffi.new(f"{kind}*")
    call(name, *arguments, result)
    return result[0]


def listing(name: str, kind: str, *arguments: Any) -> Any:
    """Enumerates with Vulkan's two calls, first for the count and then for the items.

    The items point into the returned array, so keep it for as long as they are used.
    """
    count = _binding().ffi.new("uint32_t*")
    call(name, *arguments, count, _binding().ffi.NULL)
    items = array(kind, [_structure_type(kind[2:])] * count[0] if kind.endswith("KHR") else count[0])
    call(name, *arguments, count, items)
    return items
