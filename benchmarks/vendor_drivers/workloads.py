"""What the vendors' compilers are given: the arguments of each trace that the real models or the kernel tests make.

It is also a pytest plugin, which notes the traces of the tests that it runs with.
"""

import hashlib
import os
import pickle
import subprocess
import sys
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from unittest.mock import patch

import numpy as np

import lahar
from benchmarks import experts, models, recurrences, smollm2
from benchmarks.conversations import Conversation
from benchmarks.timing import TOOLS
from lahar._cli import sample_graphs
from lahar.graphs.tracing.stages import Stage
from lahar.scheduler.programs import building
from lahar.scheduler.programs.program_cache import ProgramCache

MODELS = "resnet18", "resnet18-int8", "resnet50", "minilm", "minilm-int8", "detector", "piper"
TESTS = "tests/shaders/kernels"


def write(folder, name, stage, shapes, feeds={}, dtypes={}):  # noqa: B006
    contents = pickle.dumps((stage, shapes, feeds, dtypes))
    Path(folder, f"{name} {hashlib.md5(contents).hexdigest()}").write_bytes(contents)


def write_sample(folder, name, sample):
    write(folder, name, Stage.of(sample.graph), {name: x.shape for name, x in sample.feeds.items()})


def k_quants(rows, size):
    """A matmul through GGUF's Q4_K, which holds 256 weights in 144 bytes.

    A block starts with two fp16 scales. Random ones would put the weights past the range of cooperative matrices.
    """
    blocks = sample_graphs.octets(size * size // 256, 144)
    blocks[:, :4] = (sample_graphs.noise(len(blocks), 2) * 1e-4).astype(np.float16).view(np.uint8)

    def layers(b, x):
        weights = b.DequantizePacked(b.constant(blocks.ravel()), format="gguf:q4_k", shape=[size, size])
        return b.Gemm(x, weights, transB=1)

    return sample_graphs.sample(layers, sample_graphs.noise(rows, size))


def masked_attention(tokens, head, dtype, *, fed):
    """The mask is causal, or is fed as floats."""
    operands = [np.zeros((1, 8, tokens, head), dtype)] * 3 + [np.zeros((1, 1, tokens, tokens), dtype)] * fed
    return sample_graphs.sample(lambda b, *inputs: b.Attention(*inputs, is_causal=int(not fed)), *operands)


def write_samples(folder):
    """Those of `lahar bench`, the same at the sizes that get the largest kernels, recurrences and experts."""
    large = {
        "large matmul": sample_graphs.matmul(2048, 2048),
        "large 4-bit GEMV": sample_graphs.four_bits(1, 2048),
        "large 4-bit matmul": sample_graphs.four_bits(2048, 2048),
        **{f"{n} rows at level 4": sample_graphs.four_bits(n, 2048, accuracy_level=4) for n in (1, 8, 2048)},
        "Q4_K GEMV": k_quants(1, 2048),
        **{f"long attention of {head}": sample_graphs.attention(2048, 2048, head) for head in (64, 128)},
    }
    for name, sample in [*sample_graphs.samples(), *large.items()]:
        write_sample(folder, name, sample)
    layers = {
        "linear attention of a token": recurrences.linear_attention(1),
        "linear attention of a prompt": recurrences.linear_attention(64),
        "LSTM": recurrences.recurrent("LSTM", 256, 1),
        "GRU of many sequences": recurrences.recurrent("GRU", 128, 512, steps=20),
        "large LSTM of many sequences": recurrences.recurrent("LSTM", 640, 512, steps=2),
        **{
            f"{tokens} tokens through experts": (experts.mixture(4, quantized=True), experts.feeds_of(tokens, 4))
            for tokens in (1, 8, 512)
        },
    }
    for name, (model, feeds) in layers.items():
        write(folder, name, Stage.of(lahar.load(model)), {name: x.shape for name, x in feeds.items()})


def write_prompts(folder):
    """Attention that skips hidden keys, and cooperative matrices. The kernel tests have these only at small sizes."""
    for head, dtype in product((64, 128), ("float32", "float16")):
        write_sample(folder, f"causal attention of {head} in {dtype}", masked_attention(2048, head, dtype, fed=False))
        write_sample(folder, f"masked attention of {head} in {dtype}", masked_attention(2048, head, dtype, fed=True))
    write_sample(folder, "large fp16 matmul", sample_graphs.matmul(2048, 2048, np.float16))
    write_sample(folder, "Q4_K prompt", k_quants(2048, 2048))


@contextmanager
def noting_traces(folder, name):
    trace = building.trace

    def noted(*arguments):
        write(folder, name, *arguments[:4])
        return trace(*arguments)

    with patch.object(building, "trace", noted), patch.object(ProgramCache, "program", lambda *_: None):
        yield


def write_models(folder):
    """They run on the host, since a later stage is traced only once the one before it has run."""
    for name in filter(lambda name: models.source_of(name) or name.startswith("resnet"), MODELS):
        with noting_traces(folder, name), lahar.Runner(lahar.load(models.model(name)), "host") as runner:
            runner.run(models.feeds(name))
    if (TOOLS / "smollm2/int4").exists():  # The decoding benchmark exports it.
        with noting_traces(folder, "smollm2"), lahar.Runner(lahar.load(smollm2.exported("int4")), "host") as runner:
            conversation = Conversation(runner)
            for tokens in ([1] * 100, [1]):
                conversation.run(tokens)


def write_tests(folder):
    command = sys.executable, "-m", "pytest", "-n2", "-p", __name__, "--kinds=discrete", TESTS
    subprocess.run(command, env=os.environ | {"WORKLOADS": str(folder)}, stdout=subprocess.DEVNULL, check=True)


def pytest_configure(config):
    (noting := noting_traces(os.environ["WORKLOADS"], "tests")).__enter__()
    config.add_cleanup(lambda: noting.__exit__(None, None, None))
