"""Sentences of mixed lengths through `embed`, beside sentence-transformers on the CPU."""

import random
import re
from functools import partial
from pydoc_data.topics import topics

import numpy as np

import lahar.text
from benchmarks.timing import in_turns, report, seconds

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
COUNT = 2000


def sentences(count=COUNT, seed=0):
    """Stretches of Python's own help texts. Most have 6 to 40 words, and a few have over a hundred."""
    words, chance = re.findall(r"[A-Za-z]+[,.]?", " ".join(topics.values())), random.Random(seed)
    lengths = [1 + int(chance.lognormvariate(2.7, 0.7)) for _ in range(count)]
    return [" ".join(words[(start := chance.randrange(len(words) - n)) : start + n]) for n in lengths]


def measure(device):
    from sentence_transformers import SentenceTransformer

    texts, peer = sentences(), SentenceTransformer(MODEL, device="cpu")
    print(f"{COUNT:,} sentences of mixed lengths through {MODEL}")
    with lahar.text.load(MODEL, device=device) as model:
        contenders = {"Lahar": partial(model.embed, texts), "sentence-transformers": partial(peer.encode, texts)}
        report("Lahar's first call, which also plans and compiles", seconds(contenders["Lahar"]), unit=" s")
        ours, theirs = (work().astype(np.float64) for work in contenders.values())
        times = in_turns(contenders, rounds=3)
    for name, time in times.items():
        report(name, time, unit=" s")
    report("Lahar's time over sentence-transformers'", times["Lahar"] / times["sentence-transformers"], at_most=1.3)
    cosines = (ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)
    report("1 less the worst cosine, in millionths", abs(1 - cosines.min()) * 1e6, at_most=100, unit="")
