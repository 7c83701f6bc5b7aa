"""A sliding cache at ten times its window, in the forms of onnxruntime-genai's builder and of `torch.onnx.export`.

The layers are attention alone and all of them slide, so that nothing hides a cost that grows.
"""

import numpy as np
import onnx

import lahar
from benchmarks import peers
from benchmarks.drafting import Draft
from benchmarks.timing import check, in_turns, report

WINDOW, LAYERS, HEADS, HEAD, TOKENS = 256, 4, 4, 64, 16
WIDTH, PASTS = HEADS * HEAD, [f"past.{layer}.{kind}" for layer in range(LAYERS) for kind in ("key", "value")]


def grouped(d, qkv, pasts, mask):
    lengths, total = d.Cast(d.Sub(d.ReduceSum(mask, [1], keepdims=0), 1), to=6), d.Cast(d.Shape(mask, start=1), to=6)
    return d.GroupQueryAttention(
        *qkv, *pasts, lengths, total, num_heads=HEADS, kv_num_heads=HEADS, local_window_size=WINDOW,
        sliding_window_cache=1, outputs=3, domain="com.microsoft",
    )  # fmt: skip


def cropped(d, qkv, pasts, mask):
    """For tokens alone, which need no mask."""
    q, *news = (d.Transpose(d.Reshape(x, [0, 0, HEADS, HEAD]), perm=[0, 2, 1, 3]) for x in qkv)
    k, v = (d.Slice(d.Concat(*pair, axis=2), [-WINDOW], [2**63 - 1], [2]) for pair in zip(pasts, news, strict=True))
    shares = d.Softmax(d.Mul(d.MatMul(q, d.Transpose(k, perm=[0, 1, 3, 2])), HEAD**-0.5))
    return d.Reshape(d.Transpose(d.MatMul(shares, v), perm=[0, 2, 1, 3]), [0, 0, WIDTH]), k, v


def decoder(attention):
    d, random, presents = Draft(21), np.random.default_rng(0), []
    x, mask = d.input("x", "float32", ("batch", "new", WIDTH)), d.input("mask", "int64", ("batch", "total"))
    pasts = [d.input(name, "float32", ("batch", HEADS, "window", HEAD)) for name in PASTS]
    for pair in zip(pasts[::2], pasts[1::2], strict=True):
        qkv = [d.MatMul(x, w) for w in random.standard_normal((3, WIDTH, WIDTH), np.float32) / np.float32(WIDTH**0.5)]
        attended, *present = attention(d, qkv, pair, mask)
        x, presents = d.Add(x, attended), presents + present
    model = d.model(y=x, **{name.replace("past", "present"): y for name, y in zip(PASTS, presents, strict=True)})
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return model


class Conversation:
    """`run` takes a token's feeds, and gives its result."""

    INPUTS = np.random.default_rng(1).standard_normal((101, 1, 1, WIDTH), np.float32)

    def __init__(self, run):
        self._run, self._length = run, 0

    def tokens(self, count=TOKENS):
        for _ in range(count):
            self._length += 1
            x, mask = self.INPUTS[self._length % len(self.INPUTS)], np.ones((1, self._length), np.int64)
            y = self._run({"x": x, "mask": mask})
        return y


def in_lahar(runner):
    state = runner.state()
    return Conversation(lambda feeds: runner.run(feeds, state=state)["y"])


def in_onnxruntime(model, rows):
    session = peers.cpu_session(model.SerializeToString())
    cache = dict.fromkeys(PASTS, np.zeros((1, HEADS, rows, HEAD), np.float32))

    def run(feeds):
        y, *presents = session.run(None, feeds | cache)
        cache.update(zip(PASTS, presents, strict=True))
        return y

    return Conversation(run)


def measure(device):
    for title, attention, rows in [("GroupQueryAttention", grouped, WINDOW), ("Concat and Slice", cropped, 0)]:
        print(f"a sliding cache of {WINDOW} tokens, by {title}", flush=True)
        with lahar.Runner(lahar.load(model := decoder(attention)), device) as runner:
            _compare(runner, in_onnxruntime(model, rows))


def _compare(runner, native):
    long, memory = in_lahar(runner), []
    for count in (WINDOW + TOKENS, 9 * WINDOW - TOKENS):
        check("a token", long.tokens(count), native.tokens(count), 1e-4)
        memory.append(runner.memory().used)
    (short := in_lahar(runner)).tokens(WINDOW + TOKENS)
    times = in_turns({"short": short.tokens, "long": long.tokens, "onnxruntime": native.tokens}, 11)
    report("memory at ten times the window, over that at one", memory[1] / memory[0], at_most=1.05)
    report("a token at ten times the window", times["long"] / TOKENS * 1e3, unit=" ms")
    report("that over a token just past the window", times["long"] / times["short"], at_most=1.1)
    report("that over onnxruntime's", times["long"] / times["onnxruntime"])
