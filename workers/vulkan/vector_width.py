"""Gets Mesa's software driver, lavapipe, to use all of AVX-512's width. Left alone, it uses half.

It reads the width from the environment as it starts, so the setting has to come before the first instance, and stay.
"""

import os
import sys
from pathlib import Path

import numpy as np

from lahar.workers.vulkan import vk

VARIABLE = "LP_NATIVE_VECTOR_WIDTH"

_tried = False


def widen() -> bool:
    """Says whether it did. It leaves the user's own setting alone, and a driver that another library has started."""
    global _tried
    first, _tried = not _tried, True
    if not first or VARIABLE in os.environ or sys.platform != "linux":
        return False
    found = np.show_config(mode="dicts")["SIMD Extensions"].get("found", ())
    if {"AVX512_SKX", "X86_V4"}.isdisjoint(found) or b"libvulkan_lvp" in Path("/proc/self/maps").read_bytes():
        return False
    os.environ[VARIABLE] = "512"
    return True


def narrow_again(instance: vk.Handle) -> bool:
    """Before Mesa 26 the kernels rely on shuffles, which at that width are loops. ResNet-18 measured 1.5× as slow."""
    for handle in vk.listing("EnumeratePhysicalDevices", "VkPhysicalDevice", instance):
        said = vk.output("GetPhysicalDeviceProperties", "VkPhysicalDeviceProperties", handle)
        if vk.text(said.deviceName).startswith("llvmpipe") and said.driverVersion >> 22 < 26:
            del os.environ[VARIABLE]
            return True
    return False
