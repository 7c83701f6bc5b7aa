"""Mutations that keep the syntax of a file or a message, and the caps on what reading one may cost."""

import json
import os
import resource
import signal
import tracemalloc
from contextlib import contextmanager
from typing import NamedTuple

import msgpack
import psutil

MOST_SECONDS = 5
"""Of the processor's time, for one input. Tracing allocations makes the largest inputs take about one."""
SPARE_BYTES, BYTES_FOR_A_BYTE = 16 << 20, 200
"""An empty list takes one byte of msgpack, and about a hundred as a traced object of Python's."""


class Raw(NamedTuple):
    """A value that no encoder would write, in each syntax."""

    json: str
    msgpack: bytes


ODD = [
    *(None, True, -1, 0, 2, 2**31, 2**63, -(2**63), 1e308, float("nan"), "", "x", "\ud800", "\0"),
    *([], [[]], {}, [0] * 33, [2**40] * 4, [0, 2**62], {"name": []}, Raw("1" + "0" * 400, b"\xc4\x01\xff")),
]
VAST = [
    "x" * 100_000,
    [0] * 20_000,
    *(Raw("[" * depth + "]" * depth, b"\x91" * depth + b"\x90") for depth in (30, 400, 900, 100_000)),
    *(Raw('{"a":' * depth + "0" + "}" * depth, b"\x81\xa1a" * depth + b"\0") for depth in (30, 400, 900)),
    Raw("9" * 100_000, b"\xdb\xff\xff\xff\xff"),
    Raw("1e999999999", b"\xdd\x7f\xff\xff\xff" * 500),
    Raw("[" + "[]," * 20_000 + "0]", b"\xdd\0\0\x40\0" * 1000 + bytes(1 << 14)),
]
"""Long, deep, or declaring far more than is there."""


def inputs(default):
    """Counts the inputs of one test. LAHAR_FILES asks for more."""
    return range(int(os.environ.get("LAHAR_FILES", default)))


def mutated(thing, choose):
    """Returns a copy of some lists and dicts, with one to three parts changed."""
    for _ in range(choose.choice([1, 1, 1, 2, 3])):
        thing = _changed(thing, thing, choose)
    return thing


def _changed(thing, whole, choose):
    """Replaces, drops or repeats one part. Its replacement may be another part of the whole."""
    if not _has_parts(thing) or choose.random() < 0.05:
        if (dice := choose.random()) < 0.3:
            while _has_parts(whole) and choose.random() < 0.9:
                whole = whole[_key(whole, choose)]
            return whole
        if dice < 0.4 and type(thing) is int and abs(thing) < 2**63:
            return thing + choose.choice([-1, 1])
        return choose.choice(ODD if dice < 0.95 else VAST)
    key, changed = _key(thing, choose), thing.copy()
    if (dice := choose.random()) < 0.07:
        del changed[key]
    elif dice < 0.14 and isinstance(thing, list):
        changed[key:key] = [thing[key]] * (2000 if dice < 0.075 and len(repr(thing[key])) < 300 else 1)
    else:
        changed[key] = _changed(thing[key], whole, choose)
    return changed


def _has_parts(thing):
    return isinstance(thing, list | dict) and bool(thing)


def _key(thing, choose):
    return choose.choice(list(thing) if isinstance(thing, dict) else range(len(thing)))


def as_json(thing):
    match thing:
        case Raw():
            return thing.json
        case list():
            return f"[{','.join(map(as_json, thing))}]"
        case dict():
            return "{" + ",".join(f"{json.dumps(key)}:{as_json(value)}" for key, value in thing.items()) + "}"
    return json.dumps(thing)


def as_msgpack(thing):
    match thing:
        case Raw():
            return thing.msgpack
        case list():
            return msgpack.Packer().pack_array_header(len(thing)) + b"".join(map(as_msgpack, thing))
        case dict():
            pairs = (as_msgpack(key) + as_msgpack(value) for key, value in thing.items())
            return msgpack.Packer().pack_map_header(len(thing)) + b"".join(pairs)
    return msgpack.packb(thing, unicode_errors="surrogatepass")


def with_a_byte_changed(data, choose):
    place = choose.randrange(len(data))
    return data[:place] + bytes([choose.randrange(256)]) + data[place + 1 :]


class TooSlow(BaseException):
    """It is no Exception, so that the code under test cannot take it for a fault of its input."""


@contextmanager
def capped(data):
    """Fails if the block takes more time or memory than this input warrants. It cannot take a further GiB at all."""

    def stop(*_):
        raise TooSlow(repr(data[:1000]))

    limits, handler = resource.getrlimit(resource.RLIMIT_AS), signal.signal(signal.SIGPROF, stop)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (1 << 30), limits[1]))
    signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)
    tracemalloc.start()
    try:
        yield
    finally:
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
        resource.setrlimit(resource.RLIMIT_AS, limits)
        assert peak < SPARE_BYTES + BYTES_FOR_A_BYTE * len(data), f"{peak:,} bytes for {data[:1000]!r}"
