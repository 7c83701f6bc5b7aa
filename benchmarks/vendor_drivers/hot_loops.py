"""Reads the inner loops of the heavy kernels in AMD's machine code."""

import re
import tempfile
from itertools import islice
from typing import NamedTuple

from benchmarks.timing import report
from benchmarks.vendor_drivers import compiled, workloads
from lahar._cli.sample_graphs import attention, four_bits, matmul, noise, octets, sample

MULTIPLY = re.compile(r"v_(?:dual_|pk_)?(?:wmma|fma|mac|dot)")
SHARED_READ, GLOBAL_LOAD = re.compile(r"ds_(?:read|load)"), re.compile(r"(?:buffer|global)_load")
WAIT_FOR_ALL_LOADS = re.compile(r"vmcnt\(0\)|s_wait_loadcnt\S* 0")

GGML = {"rx7900": 2.0, "rx6800": 0.094}
"""Its shared-memory reads for each multiply instruction in the same matmul, through the same compiler."""


class Loop(NamedTuple):
    multiplies: int
    shared_reads: int
    global_loads: int
    overlapped: int
    """How many multiplies are issued while global loads are in flight."""


def cases():
    image = noise(8, 58, 58, 128)
    yield "matmul", matmul(2048, 2048)
    yield "convolution", sample(lambda b, x: b.Conv(b.Transpose(x, perm=[0, 3, 1, 2]), noise(128, 128, 3, 3)), image)
    yield "8-bit matmul", sample(lambda b, x: b.MatMulInteger(x, octets(2048, 2048).view("i1")), octets(2048, 2048))
    yield "attention", attention(2048, 2048, 64)
    yield "GEMV", matmul(1, 2048)
    yield "4-bit GEMV", four_bits(1, 2048)


def hot_loop(listing):
    """The loop with the most multiplies, outermost if there are several: from a label to a branch back to it.

    If the compiler has unrolled every loop, it is a whole kernel.
    """
    loops, shaders = [], listing.split("Compute Shader")
    for shader in shaders:
        for label in re.finditer(r"^(BB\d+):", shader, re.MULTILINE):
            if branches := list(re.finditer(rf"branch\S* {label[1]}\b", shader[label.end() :])):
                loops.append(shader[label.end() : label.end() + branches[-1].end()])
    body, in_flight, overlapped = max(loops or shaders, key=lambda text: len(MULTIPLY.findall(text))), False, 0
    for line in body.splitlines():
        in_flight = bool(GLOBAL_LOAD.search(line) or (in_flight and not WAIT_FOR_ALL_LOADS.search(line)))
        overlapped += in_flight * len(MULTIPLY.findall(line))
    return Loop(*(len(kind.findall(body)) for kind in (MULTIPLY, SHARED_READ, GLOBAL_LOAD)), overlapped)


def measure(gpu, count=None):
    print(f"{gpu}, fp16: the hot loops")
    for name, case in islice(cases(), count):
        with tempfile.TemporaryDirectory() as folder:
            workloads.write_sample(folder, name, case)
            loop = hot_loop(compiled(gpu, folder, "fp16", RADV_DEBUG="asm,cs,nocache").stderr)
        share = f"{loop.overlapped / loop.multiplies:.0%} of them with its {loop.global_loads} global loads in flight"
        print(f"  {name}: {loop.multiplies} multiply instructions, {share}")
        if loop.shared_reads:
            target = GGML[gpu] if name == "matmul" else None
            report("  shared-memory reads for each", loop.shared_reads / loop.multiplies, at_most=target, unit="")
