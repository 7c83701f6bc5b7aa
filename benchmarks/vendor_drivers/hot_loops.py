"""Reads the inner loops of the heavy kernels in AMD's machine code, Lahar's and ggml's from the same compiler."""

import re
import subprocess
import sys
import tempfile
from itertools import islice
from typing import NamedTuple

from benchmarks import llama_cpp
from benchmarks.timing import Unavailable
from benchmarks.vendor_drivers import compiled, ggml, under, workloads
from lahar._cli.sample_graphs import attention, eight_bits, four_bits, matmul, noise, sample

GPUS = "rx7900", "rx6800"
"""One with cooperative matrices, and one without."""

LISTING = {"RADV_DEBUG": "asm,cs,nocache"}
INSTRUCTION, MULTIPLY = re.compile(r"^\t\w", re.MULTILINE), re.compile(r"v_(?:dual_|pk_)?(?:wmma|fma|mac|dot)")
SHARED_READ, GLOBAL_LOAD = re.compile(r"ds_(?:read|load)"), re.compile(r"(?:buffer|global)_load")
WAIT_FOR_ALL_LOADS = re.compile(r"vmcnt\(0\)|s_wait_loadcnt\S* 0")

HEADINGS = "instructions", "products", "for 100", "shared reads", "for 100", "global loads", "in flight"


class Loop(NamedTuple):
    """Counts of instructions as they are written, so both sides of a branch count."""

    multiplies: int
    shared_reads: int
    global_loads: int
    overlapped: int
    """How many multiplies are issued while global loads are in flight."""
    instructions: int
    products: int
    """How many terms of the matmul a lane adds up. Loops of different lengths are compared for each 100 of them."""

    def cells(self):
        instructions, reads = (f"{100 * count / self.products:.1f}" for count in (self.instructions, self.shared_reads))
        in_flight = f"{self.overlapped / self.multiplies:.0%}"
        return self.instructions, self.products, instructions, self.shared_reads, reads, self.global_loads, in_flight


def cases():
    """A case's name, up to any comma, is that of ggml's nearest operation in ggml.py."""
    side, image = ggml.SIDE, noise(8, 58, 58, 128)
    yield "matmul", matmul(side, side)
    yield "convolution", sample(lambda b, x: b.Conv(b.Transpose(x, perm=[0, 3, 1, 2]), noise(128, 128, 3, 3)), image)
    yield "4-bit prompt", four_bits(side, side)
    yield "4-bit prompt, level 4", four_bits(side, side, accuracy_level=4)
    yield "8-bit matmul", eight_bits(side, side)
    yield "attention", attention(side, side, 64)
    yield "GEMV", matmul(1, side)
    yield "4-bit GEMV", four_bits(1, side)
    yield "4-bit GEMV, level 4", four_bits(1, side, accuracy_level=4)
    # A shorter GEMV is unrolled, so only these show a loop in its steady state.
    yield "long 4-bit GEMV", four_bits(1, ggml.LONG_SIDE)
    yield "long 4-bit GEMV, level 4", four_bits(1, ggml.LONG_SIDE, accuracy_level=4)
    yield "long Q4_K GEMV", workloads.k_quants(1, ggml.LONG_SIDE)


def hot_loop(listing):
    """The loop with the most multiplies, outermost if there are several. A kernel with no such loop counts whole."""
    bodies = [body for shader in listing.split("Compute Shader") for body in _loops(shader) or [shader]]
    body, in_flight, overlapped = max(bodies, key=lambda text: len(MULTIPLY.findall(text))), False, 0
    for line in body.splitlines():
        in_flight = bool(GLOBAL_LOAD.search(line) or (in_flight and not WAIT_FOR_ALL_LOADS.search(line)))
        overlapped += in_flight * len(MULTIPLY.findall(line))
    counts = (len(kind.findall(body)) for kind in (MULTIPLY, SHARED_READ, GLOBAL_LOAD))
    return Loop(*counts, overlapped, len(INSTRUCTION.findall(body)), _products(body))


def _loops(shader):
    """Each stretch that multiplies, from a label to the last branch back to it."""
    loops = []
    for label in re.finditer(r"^(BB\d+):", shader, re.MULTILINE):
        if branches := list(re.finditer(rf"branch\S* {label[1]}\b", shader[label.end() :])):
            loops.append(shader[label.end() : label.end() + branches[-1].end()])
    return list(filter(MULTIPLY.search, loops))


def _products(body):
    """Only the widest kind of multiply counts, since the others beside it apply scales.

    On RDNA3, a matrix instruction adds 16 terms to each register of its result.
    """
    matrices = sum(16 * (int(last) - int(first) + 1) for first, last in re.findall(r"v_wmma\w+ v\[(\d+):(\d+)\]", body))
    dots = sum(map(int, re.findall(r"v_(?:dual_)?dot(\d)", body)))
    return matrices or dots or len(MULTIPLY.findall(body)) + body.count("v_pk_fma")


def of_lahar(gpu, case):
    with tempfile.TemporaryDirectory() as folder:
        workloads.write_sample(folder, "case", case)
        return hot_loop(compiled(gpu, folder, "fp16", **LISTING).stderr)


def of_ggml(gpu, name):
    command, environment = under(gpu, sys.executable, ggml.__file__, llama_cpp.vulkan_library(), name.split(",")[0])
    process = subprocess.run(command, env=environment | LISTING, capture_output=True, text=True)
    if process.returncode:
        raise Unavailable(f"ggml failed on {gpu}: {process.stderr.strip()[-200:]}")
    return hot_loop(process.stderr)


def measure(gpu, count=None, *, beside_ggml=True):
    print()
    _print_row(f"{gpu}, fp16: hot loops", "", HEADINGS)
    for name, case in islice(cases(), count):
        _print_row(f"  {name}", "Lahar", of_lahar(gpu, case).cells())
        if beside_ggml:
            _print_row("", "ggml", of_ggml(gpu, name).cells())


def _print_row(name, whose, cells):
    print(f"{name:<28}{whose:<6}{''.join(f'{cell:>14}' for cell in cells)}", flush=True)
