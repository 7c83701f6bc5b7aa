"""Gets Mesa's software driver, lavapipe, to use all of AVX-512's width. Left alone, it uses half.

It reads the width from the environment as it starts, so the setting has to come before the first instance, and stay.
Mesa's cache on disk does not tell widths apart, and a process crashes on code that was cached at the other. So the
full width gets a cache of its own, which protects other programs as much as this one.
"""

import os
import sys
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import platformdirs

from lahar.workers.vulkan import vk

VARIABLE, CACHE = "LP_NATIVE_VECTOR_WIDTH", "MESA_SHADER_CACHE_DIR"

_tried = False


def widen() -> dict[str, str | None]:
    """Gives the variables that it set, as they were. A width of the user's, or a driver that has started, stays."""
    global _tried
    first, _tried = not _tried, True
    if not first or VARIABLE in os.environ or sys.platform != "linux":
        return {}
    found = np.show_config(mode="dicts")["SIMD Extensions"].get("found", ())
    if {"AVX512_SKX", "X86_V4"}.isdisjoint(found) or b"libvulkan_lvp" in Path("/proc/self/maps").read_bytes():
        return {}
    before = {name: os.environ.get(name) for name in (VARIABLE, CACHE)}
    os.environ[VARIABLE] = "512"
    os.environ[CACHE] = str(Path(before[CACHE] or platformdirs.user_cache_dir(), "mesa-512-bits"))
    return before


def narrow_again(instance: vk.Handle, before: Mapping[str, str | None]) -> bool:
    """Undoes `widen` unless lavapipe is there, from Mesa 26. Says whether the instance must then be made again.

    Before Mesa 26 the kernels rely on shuffles, which at that width are loops. ResNet-18 measured 1.5× as slow.
    """
    handles = vk.listing("EnumeratePhysicalDevices", "VkPhysicalDevice", instance)
    devices = [vk.output("GetPhysicalDeviceProperties", "VkPhysicalDeviceProperties", handle) for handle in handles]
    versions = [said.driverVersion >> 22 for said in devices if vk.text(said.deviceName).startswith("llvmpipe")]
    if min(versions, default=0) >= 26:
        return False
    for name, value in before.items():
        if value is None:
            del os.environ[name]
        else:
            os.environ[name] = value
    return bool(versions)
