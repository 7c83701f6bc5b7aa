"""What a long prompt's attention costs under a mask, over what it costs with none."""

from contextlib import ExitStack
from functools import partial

import numpy as np

import lahar
from benchmarks.timing import check, in_turns, report

LENGTH, HEADS, KV_HEADS, SIZE, WINDOW = 2048, 8, 4, 64, 256
AHEAD = np.arange(LENGTH) - np.arange(LENGTH)[:, None]
CAUSAL, SLIDING = AHEAD <= 0, (AHEAD <= 0) & (AHEAD > -WINDOW)


def onnx_attention(b, q, k, v, *mask, **options):
    return b.Attention(q, k, v, *mask, q_num_heads=HEADS, kv_num_heads=KV_HEADS, **options)


def group_query_attention(b, q, k, v, **options):
    lengths = np.int32([LENGTH - 1]), np.int32(LENGTH)
    return b.GroupQueryAttention(q, k, v, None, None, *lengths, num_heads=HEADS, kv_num_heads=KV_HEADS, **options)


CASES = {
    # The layers, which keys each query sees, and the mask that is fed.
    "no mask": (onnx_attention, True, None),
    "Attention with is_causal": (partial(onnx_attention, is_causal=1), CAUSAL, None),
    "GroupQueryAttention": (group_query_attention, CAUSAL, None),
    f"the same with a window of {WINDOW}": (partial(group_query_attention, local_window_size=WINDOW), SLIDING, None),
    "a causal mask that is fed as booleans": (onnx_attention, CAUSAL, CAUSAL),
    "the same as floats, with the lowest float": (onnx_attention, CAUSAL, np.finfo("f4").min * ~CAUSAL),
}


def graph_of(layers, feeds):
    b = lahar.GraphBuilder()
    shapes = {name: ["length" if size == LENGTH else size for size in x.shape] for name, x in feeds.items()}
    return b.build({"y": layers(b, *(b.input(name, x.dtype, shapes[name]) for name, x in feeds.items()))})


def first_head(q, k, v, visible):
    q, k, v = (x[0, :, :SIZE].astype(float) for x in (q, k, v))
    powers = np.exp(q @ k.T / SIZE**0.5) * visible
    return powers / powers.sum(1, keepdims=True) @ v


def measure(device, precision="fp32"):
    print(f"Attention over a prompt of {LENGTH:,}, with {HEADS} heads of {SIZE}", flush=True)
    draw = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    inputs = {name: draw((1, LENGTH, n * SIZE)) for name, n in zip("qkv", (HEADS, KV_HEADS, KV_HEADS), strict=True)}
    contenders = {}
    with ExitStack() as stack:
        for name, (layers, visible, mask) in CASES.items():
            feeds = inputs if mask is None else inputs | {"mask": mask}
            runner = stack.enter_context(lahar.Runner(graph_of(layers, feeds), device, precision=precision))
            check(name, runner.run(feeds)["y"][0, :, :SIZE], first_head(*inputs.values(), visible), 3e-3)
            contenders[name] = partial(runner.run, feeds)
        times = in_turns(contenders, 7)
    report("no mask", (unmasked := times.pop("no mask")) * 1e3, unit=" ms")
    for name, seconds in times.items():
        is_fed = CASES[name][2] is not None  # Reading such a mask costs time, even where it hides nothing.
        report(f"{name}, over that", seconds / unmasked, at_most=None if is_fed else 0.6)
