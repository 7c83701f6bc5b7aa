"""Whatever a client sends, decoding gives a question or an `InputError`, in bounded time and memory."""

import json
import os
import random
import tracemalloc
from collections import Counter

import numpy as np
import pytest

import lahar
from lahar._server import protocol
from lahar.graphs.ir.layers import TensorType

pytestmark = [pytest.mark.no_device, pytest.mark.timeout(120)]

TYPES = {"x": TensorType(np.dtype("f4"), ("n", 2)), "k": TensorType(np.dtype("i1"), (2,))}
SIGNATURE = protocol.Signature(TYPES | {"past": TYPES["k"]}, TYPES, {"k": "past"})
GOOD = {
    "id": "a",
    "parameters": {"sequence_id": 1, "sequence_start": True, "binary_data_output": False},
    "inputs": [
        {"name": "x", "datatype": "FP32", "shape": [2, 2], "data": [[1, 2.5], [3, 4]]},
        {"name": "k", "datatype": "INT8", "shape": [2], "parameters": {"binary_data_size": 2}},
    ],
    "outputs": [{"name": "x", "parameters": {"binary_data": True}}],
}
ODD = [
    None,
    True,
    -1,
    0,
    2,
    2**63,
    10**400,
    1e308,
    "",
    "x",
    "\ud800",
    [],
    [[]],
    {},
    [0] * 33,
    [2**40] * 4,
    [0, 2**62],
    {"name": []},
]


def mutated(thing, choose):
    """With one part replaced, dropped or doubled."""
    if not isinstance(thing, list | dict) or not thing or choose.random() < 0.1:
        return choose.choice(ODD)
    key, changed = choose.choice(list(thing) if isinstance(thing, dict) else range(len(thing))), thing.copy()
    if (dice := choose.random()) < 0.1:
        del changed[key]
    elif dice < 0.2 and isinstance(thing, list):
        changed.append(thing[key])
    else:
        changed[key] = mutated(thing[key], choose)
    return changed


def test_a_mutated_body_is_a_question_or_an_input_error():
    choose, outcomes = random.Random(0), Counter()
    tracemalloc.start()
    try:
        for _ in range(int(os.environ.get("LAHAR_FILES", 5000))):
            request = mutated(GOOD, choose)
            text = bytearray(json.dumps(mutated(request, choose) if choose.random() < 0.3 else request).encode())
            if choose.random() < 0.2:
                text[choose.randrange(len(text))] = choose.randrange(256)
            length = choose.choice([str(len(text))] * 20 + [None, "0", "-1", "٣", "9" * 30, "7"])
            try:
                question = protocol.decode(text + bytes(choose.choice([2, 2, 2, 0, 9])), length, SIGNATURE, 1 << 20)
                protocol.encode("m", question, dict.fromkeys(TYPES, np.zeros(2)))
                outcomes["accepted"] += 1
            except lahar.InputError as error:
                outcomes["refused"] += 1
                assert len(str(error).encode()) < 1000
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()
    assert min(outcomes["accepted"], outcomes["refused"]) > outcomes.total() / 50
