"""Tells a user who gets a software driver that the machine has a GPU, and what would let Vulkan reach it.

It only reads what Linux shows under /dev and /sys. On other systems it finds nothing, and says nothing.
"""

import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

MAKERS = {"0x10de": "NVIDIA", "0x1002": "AMD", "0x8086": "Intel"}
"""GPU makers by PCI vendor id. The display-only adapters of servers are by others, such as ASPEED and Matrox."""

WITHOUT_VULKAN = ("radeon", "gma500", "vfio-pci")
"""Kernel drivers for chips that are too old, and for a GPU that is set aside for a virtual machine."""

ON_CHIP = {"asahi": "Apple", "msm": "Qualcomm", "panthor": "Arm", "v3d": "Broadcom"}
"""The kernel drivers of GPUs that are on no PCI bus."""

CHOICES = ("VK_DRIVER_FILES", "VK_ICD_FILENAMES", "VK_LOADER_DRIVERS_SELECT", "VK_LOADER_DRIVERS_DISABLE")
"""The variables with which a user picks the loader's drivers."""


@cache
def warn_once() -> None:
    with suppress(OSError):
        if problem := diagnosis(Path("/"), os.environ):
            warnings.warn(
                f"Vulkan offers only a software driver, which runs on the CPU, although {problem} "
                "To choose the software driver, name it as the device.",
                RuntimeWarning,
                stacklevel=1,
            )


def diagnosis(root: Path, environment: Mapping[str, str]) -> str | None:
    """Says why Vulkan lists no GPU, and what to do. Returns None with no GPU, or if the user picked the drivers."""
    if any(map(environment.get, CHOICES)):
        return None
    if (root / "dev/dxg").exists():
        return (
            "WSL has a GPU. Vulkan reaches that only through Mesa's `dzn` driver, which most distributions lack. "
            "Install that, or run Lahar in Windows's own Python."
        )
    makers, marks = list(_makers(root)), (".dockerenv", "run/.containerenv")
    contained = "KUBERNETES_SERVICE_HOST" in environment or any((root / mark).exists() for mark in marks)
    if not makers:
        return None
    maker = min(makers, key=[*MAKERS.values(), *ON_CHIP.values()].index)
    return f"this machine has a GPU by {maker}. {_remedy(root, maker, contained=contained)}"


def _makers(root: Path) -> Iterator[str]:
    if (root / "dev/nvidiactl").exists():  # A sandbox may show no PCI bus.
        yield "NVIDIA"
    for device in root.glob("sys/bus/pci/devices/*"):
        maker = MAKERS.get((device / "vendor").read_text().strip())
        if maker and (device / "class").read_text().startswith("0x03") and _driver(device) not in WITHOUT_VULKAN:
            yield maker
    yield from filter(None, (ON_CHIP.get(_driver(device)) for device in root.glob("sys/class/drm/renderD*/device")))


def _driver(device: Path) -> str:
    return (device / "driver").resolve().name


def _remedy(root: Path, maker: str, *, contained: bool) -> str:
    """Returns the first advice that applies, checking from the kernel's device files up to the Vulkan driver."""
    if maker == "NVIDIA" and contained:
        return (
            "A container needs its `graphics` capability for Vulkan. Start it with `--gpus all -e "
            "NVIDIA_DRIVER_CAPABILITIES=compute,utility,graphics`, and install `libegl1` and `libxext6` in it."
        )
    if maker == "NVIDIA" and (root / "dev/nvidiactl").exists():
        return (
            "Its driver lacks the Vulkan part, or that is of another version. "
            "Install `libnvidia-gl-VERSION` on Ubuntu, or `nvidia-vulkan-icd` on Debian."
        )
    if maker == "NVIDIA":
        return "Install NVIDIA's driver, and restart."
    if not (nodes := sorted(root.glob("dev/dri/renderD*"))) and contained:
        return "Start the container with `--device /dev/dri`."
    if not nodes:
        return "There is no /dev/dri/renderD*, so the kernel does not drive it. Install its firmware or a newer kernel."
    if denied := [node for node in nodes if not os.access(node, os.R_OK | os.W_OK)]:
        how = "with `--group-add`" if contained else "with `sudo usermod -aG render $USER`, and log in again"
        return f"You may not open /{denied[0].relative_to(root)}. Join its group {how}."
    return (
        "Install Mesa's driver for it: `mesa-vulkan-drivers`, or on Arch `vulkan-radeon` or `vulkan-intel`. "
        "If that is there, the GPU needs a newer Mesa, or is too old for Vulkan 1.2."
    )
