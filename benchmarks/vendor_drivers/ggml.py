"""Runs on one vendor's driver. It has ggml's Vulkan back end, from llama.cpp's build, compute one case of hot_loops.py.

ggml compiles only the shaders that a graph needs. It picks them as it does for llama.cpp, by the device and the sizes.
"""

import sys
from ctypes import CDLL, Structure, c_bool, c_float, c_int64, c_size_t, c_void_p

F32, F16, Q4_0, Q8_0, Q4_K = 0, 1, 2, 8, 12
SUMS_IN_FP32 = 10
SIDE, LONG_SIDE = 2048, 8192


class Settings(Structure):
    _fields_ = ("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool)


class Ggml:
    """A context. Each method that is not defined here adds the operation of that name, and returns its result."""

    def __init__(self, library):
        self._library = CDLL(library)
        self._context = self._pointer_from("init", Settings(1 << 24, None, True))

    def __getattr__(self, name):
        return lambda *arguments: self._pointer_from(name, self._context, *arguments)

    def tensor(self, kind, *extents):
        """The contiguous axis comes first."""
        return self.new_tensor(kind, len(extents), (c_int64 * len(extents))(*extents))

    def matmul(self, kind, rows, side=SIDE):
        return self.mul_mat(self.tensor(kind, side, side), self.tensor(F32, side, rows))

    def convolution(self):
        return self.conv_2d_direct(self.tensor(F16, 3, 3, 128, 128), self.tensor(F32, 58, 58, 128, 8), 1, 1, 0, 0, 1, 1)

    def attention(self):
        q, k, v = (self.tensor(kind, 64, SIDE, 8) for kind in (F32, F16, F16))
        result = self.flash_attn_ext(q, k, v, None, c_float(1 / 8), c_float(0), c_float(0))
        self._library.ggml_flash_attn_ext_set_prec(result, SUMS_IN_FP32)  # As llama.cpp asks.
        return result

    def compute(self, result):
        backend, graph = self._pointer_from("backend_vk_init", c_size_t(0)), self.new_graph()
        self._library.ggml_build_forward_expand(graph, result)
        self.backend_alloc_ctx_tensors(backend)
        if status := self._library.ggml_backend_graph_compute(backend, graph):
            sys.exit(f"ggml failed with status {status}")

    def _pointer_from(self, name, *arguments):
        function = self._library[f"ggml_{name}"]
        function.restype = c_void_p
        if not (address := function(*arguments)):
            sys.exit(f"ggml_{name} failed")
        return c_void_p(address)


CASES = {
    "matmul": lambda g: g.matmul(F16, SIDE),
    "convolution": Ggml.convolution,
    "4-bit prompt": lambda g: g.matmul(Q4_0, SIDE),
    "8-bit matmul": lambda g: g.matmul(Q8_0, SIDE),
    "attention": Ggml.attention,
    "GEMV": lambda g: g.matmul(F16, 1),
    "4-bit GEMV": lambda g: g.matmul(Q4_0, 1),
    "long 4-bit GEMV": lambda g: g.matmul(Q4_0, 1, LONG_SIDE),
    "long Q4_K GEMV": lambda g: g.matmul(Q4_K, 1, LONG_SIDE),
}

if __name__ == "__main__":
    library, case = sys.argv[1:]
    (ggml := Ggml(library)).compute(CASES[case](ggml))
