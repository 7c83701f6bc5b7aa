"""States of a fixed size beside a growing KV cache, as onnxruntime-genai's builder writes them for Qwen3.5 and LFM2."""

import numpy as np
import pytest

import lahar
from tests.answers import as_onnx, assert_close, normal, onnxruntime_outputs
from tests.graphs.samples import graph_of, only_on
from tests.scheduler.state.test_decoding import batches  # noqa: F401

CACHE = "batch", 2, "past", "head"
PASTS = {
    "past.0.conv": ("batch", 32, 3),
    "past.0.recurrent": ("batch", 2, 16, 16),
    "past_key_values.1.key": CACHE,
    "past_key_values.1.value": CACHE,
}


def layers(b, x, mask, conv, recurrent, *cache):
    own, heads = {"domain": "com.microsoft", "outputs": 2}, {"kv_num_heads": 2}
    x, conv = b.CausalConvWithState(b.Transpose(x, perm=[0, 2, 1]), normal(32, 1, 4) / 4, None, conv, **own)
    x = b.Transpose(x, perm=[0, 2, 1])
    x, recurrent = b.LinearAttention(x, x, x, recurrent, q_num_heads=2, update_rule="linear", **heads, **own)
    lengths, total = b.Cast(b.ReduceSum(mask, [1], keepdims=0) - 1, to=6), b.Cast(b.Gather(b.Shape(mask), 1), to=6)
    y, *cache = b.GroupQueryAttention(x, x, x, *cache, lengths, total, num_heads=2, outputs=3, **heads)
    names = [name.replace("_key_values", "").replace("past", "present") for name in PASTS]
    return {"y": y, **dict(zip(names, (conv, recurrent, *cache), strict=True))}


@only_on("vulkan", pytest.param("discrete", marks=pytest.mark.slow), "host")
def test_they_start_as_zeros_share_batches_and_fork_but_cannot_go_back(load, batches):  # noqa: F811
    graph = graph_of(layers, x=("batch", "new", 32), mask=(np.int64, "batch", "total"), **PASTS)
    runner, x = load(graph, max_batch=3, max_delay=0.2), normal(1, 12, 32)
    sizes = {"batch": 1, "past": 0, "head": 16}
    zeros = {name: np.zeros([sizes.get(n, n) for n in shape], np.float32) for name, shape in PASTS.items()}

    def feeds(start, end):
        return {"x": x[:, start:end], "mask": np.ones((1, end), np.int64)}

    expected, states = onnxruntime_outputs(as_onnx(graph), feeds(0, 12) | zeros)["y"], [runner.state()]
    for start in (0, 3, 6):
        assert_close(runner.run(feeds(start, start + 3), state=states[-1])["y"], expected[:, start : start + 3], 1e-4)
        states += [states[-1].fork()] * (start < 6)
    for places in ([3, 6, 9], [4, 7, 10]):
        futures = [runner.submit(feeds(n, n + 1), state=state) for n, state in zip(places, states, strict=True)]
        for future, n in zip(futures, places, strict=True):
            assert_close(future.result()["y"], expected[:, n : n + 1], 1e-4)
    assert load.kind == "host" or batches[-1] == 3
    with pytest.raises(lahar.InputError, match="cannot go back"):
        states[0].truncate(4)
    assert [state.length for state in states] == [5, 8, 11]
