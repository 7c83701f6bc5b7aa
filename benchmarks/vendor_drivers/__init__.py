"""Mesa's real drivers for ten GPUs, run with no such hardware: `python -m benchmarks.vendor_drivers GPU PROGRAM…`.

Mesa's drm-shim stands in for the Linux kernel. The device's properties, the shader compiler and the path that a
submission takes on the host are the real ones. Submissions end at once and compute nothing. So every result is garbage,
and every second that is measured is the host's.
"""

import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.timing import TOOLS, Unavailable

ROOT = TOOLS / "vendor-drivers"
LIBRARIES = "usr/lib/x86_64-linux-gnu"
SUITES = "trixie", "trixie-backports"

GPUS = {
    # The Vulkan driver, the shim, and how the shim is told which chip to be.
    "rx7900": ("radeon", "amdgpu", {"AMDGPU_GPU_ID": "navi31"}),
    "rx9070": ("radeon", "amdgpu", {"AMDGPU_GPU_ID": "gfx1201"}),
    "rx6800": ("radeon", "amdgpu", {"AMDGPU_GPU_ID": "navi21"}),
    "rx580": ("radeon", "amdgpu", {"AMDGPU_GPU_ID": "polaris10"}),
    "radeon780m": ("radeon", "amdgpu", {"AMDGPU_GPU_ID": "phoenix"}),
    "ampere": ("nouveau", "nouveau", {"NOUVEAU_CHIPSET": "172"}),
    "turing": ("nouveau", "nouveau", {"NOUVEAU_CHIPSET": "164"}),
    "adreno750": ("freedreno", "freedreno", {"FD_GPU_ID": "750"}),
    "m1": ("asahi", "asahi", {}),
    "irisxe": ("intel", "intel", {"STUB_DEVICE": "9a49"}),
}


def under(gpu, program, *arguments):
    """The command and the environment that run a program on a GPU's driver. The drivers are fetched the first time."""
    if not ROOT.exists():
        _unpack()
    (driver, shim, chip), libraries, program = GPUS[gpu], ROOT / LIBRARIES, shutil.which(program) or program
    # These drivers need a newer C library than the system may have, so they come with their own and its loader.
    loader = [libraries / "ld-linux-x86-64.so.2", "--library-path", libraries]
    command = [*loader, "--preload", libraries / f"lib{shim}_noop_drm_shim.so", "--argv0", program, program, *arguments]
    manifest = ROOT / f"usr/share/vulkan/icd.d/{driver}_icd.json"
    return list(map(str, command)), os.environ | chip | {"VK_ICD_FILENAMES": str(manifest)}


def compiled(gpu, folder, *precisions, **variables):
    """The finished process that has compiled a folder of workloads there. The user's caches are left alone."""
    command, environment = under(gpu, sys.executable, "-m", f"{__name__}.compiling", folder, *precisions)
    environment |= {"LAHAR_CACHE": str(TOOLS / "vendor-cache"), "LAHAR_TARGET": "", **variables}
    if (process := subprocess.run(command, env=environment, capture_output=True, text=True)).returncode:
        raise SystemExit(f"compiling for {gpu} failed with status {process.returncode}:\n{process.stderr[-2000:]}")
    return process


def _unpack():
    """Mesa 26 from Debian's backports. Nothing is installed, so the system's own packages stay as they are."""
    if platform.machine() != "x86_64" or not all(map(shutil.which, ("apt-get", "dpkg-deb", "cc"))):
        raise Unavailable("the vendors' drivers need Debian on x86-64, and a C compiler")
    TOOLS.mkdir(exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(dir=TOOLS) as name:
            scratch, root = Path(name), Path(name, "root")
            for package in _download(scratch):
                subprocess.run(["dpkg-deb", "--extract", package, root], check=True)
            includes = f"-I{root}/usr/include/libdrm", "-idirafter", root / "usr/include"
            stub, shim = Path(__file__).with_name("i915_stub.c"), root / LIBRARIES / "libintel_noop_drm_shim.so"
            subprocess.run(["cc", "-shared", "-fPIC", "-w", *includes, stub, "-o", shim], check=True)
            root.rename(ROOT)
    except subprocess.CalledProcessError as error:
        raise Unavailable(f"the vendors' drivers could not be fetched: {error.cmd[0]} failed") from error


def _download(scratch):
    asking = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian"]
    if not (mirrors := subprocess.check_output(asking, text=True).split()):
        raise Unavailable("apt knows no Debian mirror to fetch the vendors' drivers from. Try `apt-get update`")
    for folder in ("lists/partial", "archives/partial"):
        (scratch / folder).mkdir(parents=True)
    key = "signed-by=/usr/share/keyrings/debian-archive-keyring.gpg"
    (scratch / "sources.list").write_text("".join(f"deb [{key}] {mirrors[0]} {suite} main\n" for suite in SUITES))
    (scratch / "status").touch()
    options = {
        "Dir::Etc::sourcelist": scratch / "sources.list",
        "Dir::Etc::sourceparts": "-",
        "Dir::State::lists": scratch / "lists",
        "Dir::State::status": scratch / "status",
        "Dir::Cache": scratch,
        "APT::Sandbox::User": "root",
    }
    apt = ["apt-get", "-qq", *(f"--option={name}={value}" for name, value in options.items())]
    subprocess.run([*apt, "update"], check=True)
    wanted = "-t", SUITES[-1], "mesa-vulkan-drivers", "mesa-drm-shim", "libdrm-dev"
    subprocess.run([*apt, "install", "--yes", "--download-only", "--no-install-recommends", *wanted], check=True)
    return (scratch / "archives").glob("*.deb")
