"""A GPU that Vulkan does not list, on machines that are made up in a folder."""

import warnings
from dataclasses import replace

import pytest

import lahar
from lahar.workers.vulkan import discovery, missing_driver
from tests.graphs.samples import scaling

pytestmark = pytest.mark.no_device

GEFORCE, TESLA = ("0x10de", "0x030000", "nouveau"), ("0x10de", "0x030200", "nvidia")
RADEON, IRIS = ("0x1002", "0x030000", "amdgpu"), ("0x8086", "0x030000", "i915")
ASPEED, ES1000 = ("0x1a03", "0x030000", "ast"), ("0x1002", "0x030000", "radeon")
ETHERNET, PASSED_THROUGH = ("0x8086", "0x020000", "igb"), ("0x10de", "0x030000", "vfio-pci")
NODE = "dev/dri/renderD128"


def machine(root, cards=(), files=()):
    for number, (vendor, kind, driver) in enumerate(cards):
        (device := root / f"sys/bus/pci/devices/0000:0{number}:00.0").mkdir(parents=True)
        (device / "vendor").write_text(f"{vendor}\n")
        (device / "class").write_text(f"{kind}\n")
        if driver:
            (device / "driver").symlink_to(f"../../drivers/{driver}")
    for name in files:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


@pytest.mark.parametrize(
    ("cards", "files", "words"),
    [
        ([ASPEED, TESLA], ["dev/nvidiactl", ".dockerenv"], "NVIDIA_DRIVER_CAPABILITIES=compute,utility,graphics"),
        ([], ["dev/nvidiactl", "run/.containerenv"], "`graphics` capability"),
        ([TESLA], ["dev/nvidiactl"], "libnvidia-gl-"),
        ([IRIS, GEFORCE], [NODE], "Install NVIDIA's driver"),
        ([RADEON], [NODE], "by AMD. Install Mesa's"),
        ([IRIS], [".dockerenv"], "by Intel. Start the container with `--device /dev/dri`"),
        ([(*RADEON[:2], None)], [], "firmware"),
        ([], ["dev/dxg"], "WSL"),
    ],
)
def test_each_cause_has_its_cure(tmp_path, cards, files, words):
    assert words in missing_driver.diagnosis(machine(tmp_path, cards, files), {})


@pytest.mark.parametrize(("files", "words"), [([NODE], "usermod -aG render"), ([NODE, ".dockerenv"], "--group-add")])
def test_a_device_file_that_may_not_be_opened_is_named(tmp_path, monkeypatch, files, words):
    monkeypatch.setattr("os.access", lambda path, mode: path != tmp_path / NODE)  # Root may open any.
    said = missing_driver.diagnosis(machine(tmp_path, [RADEON], files), {})
    assert f"may not open /{NODE}." in said and words in said


def test_a_gpu_on_no_bus_is_told_by_its_kernel_driver(tmp_path):
    (device := machine(tmp_path, files=[NODE]) / "sys/class/drm/renderD128/device").mkdir(parents=True)
    (device / "driver").symlink_to("../../bus/platform/drivers/asahi")
    assert "by Apple. Install Mesa's" in missing_driver.diagnosis(tmp_path, {})


@pytest.mark.parametrize("cards", [[], [ASPEED, ETHERNET], [ES1000], [PASSED_THROUGH]])
def test_a_machine_with_no_gpu_to_use_is_told_nothing(tmp_path, cards):
    assert missing_driver.diagnosis(machine(tmp_path, cards, ["dev/dri/card0"]), {}) is None


def test_a_user_who_has_picked_the_loaders_drivers_is_told_nothing(tmp_path):
    assert missing_driver.diagnosis(machine(tmp_path, [RADEON], [NODE]), {"VK_ICD_FILENAMES": "lvp.json"}) is None


@pytest.fixture
def warned(tmp_path, monkeypatch):
    """The warnings on a machine with a Radeon, whose Vulkan devices are all of a given kind."""

    def run(work, kind="software"):
        monkeypatch.setattr(discovery, "describe", lambda *handles: replace(describe(*handles), kind=kind))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            work()
        return [str(each.message) for each in caught if "software driver" in str(each.message)]

    describe, diagnosis, root = discovery.describe, missing_driver.diagnosis, machine(tmp_path, [RADEON], [NODE])
    monkeypatch.setattr(missing_driver, "diagnosis", lambda *_: diagnosis(root, {}))
    missing_driver.warn_once.cache_clear()
    return run


@pytest.mark.parametrize(("device", "count"), [("auto", 1), ("vulkan", 1), ("all", 1), (0, 0), ("host", 0)])
def test_it_is_said_once_and_only_if_the_choice_was_left_to_lahar(warned, device, count):
    said = warned(lambda: [lahar.Runner(scaling(), device).close() for _ in range(2)])
    assert len(said) == count and all("mesa-vulkan-drivers" in each for each in said)


@pytest.mark.parametrize(("kind", "count"), [("software", 1), ("discrete", 0)])
def test_the_list_of_devices_says_it_unless_there_is_a_gpu(warned, command_line, kind, count):
    assert len(warned(lambda: command_line("devices"), kind)) == count
