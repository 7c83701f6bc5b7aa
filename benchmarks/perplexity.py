"""What 4 bits cost SmolLM2-135M-Instruct in perplexity, beside what llama.cpp's Q4_0 costs the same checkpoint.

The text is the start of Python's language reference, which the standard library has for `help`. It is scored as
llama-perplexity scores it: in separate stretches, of which only the second half counts.
"""

import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import lahar
from benchmarks import exports, llama_cpp
from benchmarks.conversations import Conversation
from benchmarks.timing import check, report
from lahar.text._graphs import graph_of
from lahar.text._repository import find
from lahar.text._tokenizer import Tokenizer

CONTEXT, CHARACTERS = 512, 50_000


def measure(device):
    repository, text = find(exports.SMOLLM2), " ".join(" ".join(topics.values()).split())[:CHARACTERS].strip()
    tokens = Tokenizer(repository).encode(text)
    stretches = np.reshape(tokens[: len(tokens) // CONTEXT * CONTEXT], (-1, CONTEXT))
    print(f"Perplexity of SmolLM2-135M-Instruct on {stretches.size:,} tokens of Python's reference", flush=True)
    graphs = [graph_of(repository, quantize) for quantize in ("none", "int4")]
    exact, rounded = (perplexity(graph, stretches, device) for graph in graphs)
    report("unquantised", exact, unit="")
    report("in 4 bits, over that", rounded / exact)

    files = llama_cpp.unquantised_real_model(), llama_cpp.real_model()
    with tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch, "text.txt")).write_text(text, encoding="utf-8")
        their_exact, their_rounded = (llama_cpp.perplexity(file, path, CONTEXT) for file in files)
    check("llama.cpp's unquantised perplexity", their_exact, np.array(exact), tolerance=0.01)
    report("llama.cpp's Q4_0, over its unquantised", their_rounded / their_exact)
    report("Lahar's ratio over llama.cpp's", rounded / exact / (their_rounded / their_exact), at_most=1)
    report("Lahar's weights over Q4_0's file", graphs[1].constant_bytes / files[1].stat().st_size)


def perplexity(graph, stretches, device):
    losses = []
    with lahar.Runner(graph, device) as runner:
        conversation = Conversation(runner)
        for stretch in stretches:
            conversation.reset()
            logits = conversation.run(stretch.tolist())[0, CONTEXT // 2 : -1]
            logits = logits - logits.max(1, keepdims=True)
            chosen = np.take_along_axis(logits, stretch[CONTEXT // 2 + 1 :, None], 1)[:, 0]
            losses.append(np.log(np.exp(logits).sum(1)) - chosen)
    return float(np.exp(np.mean(losses, dtype=np.float64)))
