"""The real-GPU kernels on paper: built for made-up devices, and held against what one core of each has.

`python -m benchmarks.paper` prints the table in docs/gpus.md. Nothing here is measured.
"""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import numpy as np

import lahar
from lahar.graphs.program import compile_program
from lahar.graphs.stages import Stage
from lahar.graphs.trace import trace
from lahar.scheduler import costs
from lahar.shaders.choice import candidates
from lahar.shaders.launch import Kernels
from lahar.workers import vk
from lahar.workers.adapter import Adapter
from lahar.workers.vendors import MATRIX_FEATURES, WIDTHS, target_of

GIB = 1 << 30
CARD = ((0x0, 32 * GIB), (0x1, 12 * GIB), (0x6, 32 * GIB), (0xE, 32 * GIB), (0x7, GIB // 4), (0xC7, GIB // 4))
UNIFIED, PHONE = ((0x1, 16 * GIB), (0xF, 16 * GIB)), ((0x7, 8 * GIB), (0xB, 8 * GIB), (0x11, 8 * GIB))


class Core(NamedTuple):
    """Roughly what one multiprocessor or compute unit holds."""

    registers: int
    registers_a_lane: int
    shared_bytes: int
    lanes: int


def adapter(name, vendor, driver, subgroups, memory, matrices=(), lacking=(), **properties):
    features = {*WIDTHS.values(), "computeFullSubgroups", "subgroupSizeControl", *(MATRIX_FEATURES if matrices else ())}
    said = {
        "vendorID": vendor,
        "driverID": getattr(vk, f"DRIVER_ID_{driver}"),
        "driverVersion": 1,
        "subgroupSize": subgroups[1],
        "minSubgroupSize": subgroups[0],
        "maxSubgroupSize": subgroups[1],
        "maxComputeWorkgroupSubgroups": 16,
        "requiredSubgroupSizeStages": vk.SHADER_STAGE_COMPUTE_BIT * (subgroups[0] < subgroups[1]),
        "subgroupSupportedOperations": 0xFF,
        "maxMemoryAllocationSize": 2 * GIB,
        "maxStorageBufferRange": 2 * GIB,
        "maxTexelBufferElements": 65536,
        "minStorageBufferOffsetAlignment": 16,
        "minTexelBufferOffsetAlignment": 16,
        "maxPerStageDescriptorStorageBuffers": 31,
        "maxPushConstantsSize": 128,
        "maxComputeWorkGroupCount": [65535] * 3,
        "maxComputeWorkGroupSize": [1024] * 3,
        "maxComputeWorkGroupInvocations": 1024,
        "maxComputeSharedMemorySize": 32768,
        "shaderSignedZeroInfNanPreserveFloat32": 1,
        "shaderDenormPreserveFloat16": 1,
        "denormBehaviorIndependence": vk.SHADER_FLOAT_CONTROLS_INDEPENDENCE_ALL,
    }
    made = Adapter(
        handle=None,
        name=name,
        kind="discrete" if memory is CARD else "integrated",
        driver=driver,
        uuid=name.encode().hex()[:32],
        pci="",
        memory_bytes=memory[1][1],
        budget=memory[1][1] // 2,
        queue_families={0: 1},
        memory_types=memory,
        extensions=frozenset(),
        features=frozenset(features.difference(lacking)),
        properties=said | properties,
        matrices=tuple(matrices),
    )
    return replace(made, target=target_of(made))


def devices():
    rtx, units = [(16, 8, 8), (16, 8, 16), (16, 16, 16)], {"shaderEngineCount": 3, "shaderArraysPerEngineCount": 2}
    units["computeUnitsPerShaderArray"], no_doubles = 10, ["shaderFloat64"]
    return {
        "NVIDIA": (
            adapter("RTX 4070", 0x10DE, "NVIDIA_PROPRIETARY", (32, 32), CARD, rtx, shaderSMCount=46),
            Core(65536, 255, 100 << 10, 1536),
        ),
        "AMD": (
            adapter("Radeon RX 7800 XT", 0x1002, "AMD_PROPRIETARY", (32, 64), CARD, rtx[2:], **units),
            Core(65536, 256, 64 << 10, 1024),
        ),
        "Intel": (
            adapter("Arc B580", 0x8086, "INTEL_OPEN_SOURCE_MESA", (16, 32), CARD, [(8, 16, 16)]),
            Core(131072, 128, 128 << 10, 1024),
        ),
        "Apple": (
            adapter("Apple M2", 0x106B, "MOLTENVK", (4, 32), UNIFIED, lacking=no_doubles, requiredSubgroupSizeStages=0),
            Core(53248, 128, 60 << 10, 1024),
        ),
        "Mali": (
            adapter("Mali-G610", 0x13B5, "ARM_PROPRIETARY", (16, 16), PHONE, lacking=no_doubles),
            Core(65536, 64, 32 << 10, 2048),
        ),
        "Adreno": (
            adapter("Adreno 740", 0x5143, "QUALCOMM_PROPRIETARY", (64, 128), PHONE, lacking=no_doubles),
            Core(65536, 128, 32 << 10, 2048),
        ),
    }


def workloads():
    """A graph for each heavy kernel. The first axis is free, and these are its sizes."""

    def graph(function, *shape):
        b = lahar.GraphBuilder()
        return b.build({"y": function(b, b.input("x", "float32", ("n", *shape)))})

    def weights(*shape):
        return np.ones(shape, np.float32)

    return [
        (graph(lambda b, x: x @ weights(1024, 1024), 1024), [1, 4096]),
        (graph(lambda b, x: b.Softmax(x @ b.Transpose(x, perm=[0, 2, 1])) @ x, 512, 64), [12]),
        (graph(lambda b, x: b.Conv(x, weights(64, 1, 3, 3), group=64), 64, 58, 58), [32]),
        (graph(lambda b, x: b.LayerNormalization(x, weights(1024)), 1024), [4096]),
    ]


class Figures(NamedTuple):
    kernel: object
    registers: int
    operations_a_byte: float

    def resident_groups(self, core):
        lanes, shared = self.kernel.lanes, self.kernel.shared_bytes
        return min(core.registers // (self.registers * lanes), core.shared_bytes // max(shared, 1), core.lanes // lanes)


def figures(target):
    """Of every candidate for the workloads' heavy steps."""
    for graph, counts in workloads():
        for count in counts:
            shapes = {"x": (count, *graph.inputs["x"].shape[1:])}
            program = compile_program(trace(Stage.of(graph), shapes, {}, {}, target), target)
            kernels, sizes = Kernels(program.layouts, target), program.bind(shapes, {})
            for step in (step for step in program.steps if step.core):
                intensity = sum(sizes(costs.operations(x)) for x in step.members) / costs.traffic(step, sizes)
                for design in candidates(step, target, sizes):
                    kernel = kernels.launches(step, sizes, design, 1)[0].kernel
                    yield _estimated(kernel, design.options, 2 if target.precision == "fp16" else 4, intensity)


def _estimated(kernel, options, itemsize, intensity):
    """A lane holds its sums, what it is multiplying, its share of the next slab, and some 16 indices."""
    name, height = kernel.name.split()[0], options[0]
    if name in ("shared_tile", "cooperative_tile"):
        _, width, depth, *rest = options
        lefts = 4 * height * rest[1] // kernel.lanes if name == "shared_tile" else 32
        held = (height * width + (height + width) * depth * itemsize // 4) // kernel.lanes + lefts
        return Figures(kernel, held + 16, 2 * height * width / (height + width) / itemsize)
    if name == "attention":  # For each query of a lane's: 8 sums, 4 scores, 4 factors, the highest and the total.
        return Figures(kernel, 18 * 8 * height // kernel.lanes + 24, 2 * height / itemsize / (1 + height / 64))
    if name == "matrix_vector":  # For each row, its sums and four factors; and four steps of weights.
        return Figures(kernel, 16 // itemsize * (height + 4) + 4 * height + 16, intensity)
    across, along, windows = options  # Its sums, and one line of a 3×3 window's inputs and weights or its run of a row.
    return Figures(
        kernel,
        across.each * windows
        + (across.each * (windows + 5) * itemsize // 4 if along.lanes == 1 else 3 * along.each)
        + 16,
        intensity,
    )


def table():
    rows, vendors = defaultdict(dict), devices()
    for vendor, (device, core) in vendors.items():
        for precision in ("fp32", "fp16") if device.target.matrices else ("fp32",):
            for each in figures(replace(device.target, precision=precision)):
                if precision == "fp32" or each.kernel.name.startswith("cooperative"):
                    rows[each.kernel.name][vendor] = each, each.resident_groups(core) * each.kernel.lanes / core.lanes
    headings = ["Kernel", "Lanes", "Shared KiB", "Registers", "Operations a byte", *vendors]
    lines = [headings, ["---"] * len(headings)]
    for name, row in sorted(rows.items()):
        kernel, registers, intensity = next(iter(row.values()))[0]
        shares = [f"{row[vendor][1]:.0%}" if vendor in row else "" for vendor in vendors]
        lines.append(
            [f"`{name}`", kernel.lanes, f"{kernel.shared_bytes / 1024:.3g}", registers, f"{intensity:.2g}", *shares]
        )
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


if __name__ == "__main__":
    print(table(), end="")
