"""What every soak has: a driver that fails now and then, the counts of outcomes, and samples of the memory in use."""

import ctypes
import math
import random
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest.mock import patch

import psutil

from lahar.workers.vulkan import vk
from tests.answers import VulkanCalls

FAILING = {"AllocateMemory", "CreateBuffer", "CreateDescriptorPool", "AllocateCommandBuffers", "QueueSubmit"}
"""The calls that may report that the driver is out of memory."""

SLACK = {
    "MiB resident": 1.05,
    "MiB in use by malloc": 1.05,
    "Python's blocks": 1.1,
    "threads": 1.5,
    "open files": 1.5,
    "Vulkan objects": 1.5,
}
"""How far a sample may rise from the second quarter to the last. The first quarter fills the caches."""


class Trial:
    """It is over after so many right answers, or once a client has failed. Any thread may use it."""

    def __init__(self, answers, fault_rate=0.002):
        self.counts, self._answers, self._fault_rate = Counter(), answers, fault_rate
        self._calls, self._random, self._lock = VulkanCalls(vk.call), random.Random(0), threading.Lock()
        self._samples, self._has_failed = [[], [], [], []], False

    @property
    def is_over(self):
        return self._has_failed or self.counts["right"] >= self._answers

    def count(self, outcome):
        with self._lock:
            self.counts[outcome] += 1
            if outcome == "right" and (right := self.counts[outcome]) % math.ceil(self._answers / 100) == 0:
                self._samples[min(4 * (right - 1) // self._answers, 3)].append(self._sample())

    def refuse(self, error):
        """For work that fits the budget alone. Only a fault of the driver's may end it."""
        assert "ERROR_OUT_OF_DEVICE_MEMORY" in str(error), error
        self.count("refused")

    @contextmanager
    def watching_the_driver(self):
        """Open and close the engine inside. It must leave no Vulkan object behind."""
        with patch.object(vk, "call", self._calls):
            yield
        assert self._calls.made["QueueSubmit"], "nothing ran on the device"
        assert self._calls.alive() == {}

    @contextmanager
    def faults(self):
        with patch.object(self._calls, "before", self._fail_now_and_then):
            yield

    def on_threads(self, act, clients):
        """Each client calls `act` until the trial is over, with its number and its own source of choices."""

        def client(number):
            choose = random.Random(number)
            try:
                while not self.is_over:
                    act(number, choose)
            except BaseException:
                self._has_failed = True
                raise

        with self.faults(), ThreadPoolExecutor(clients) as pool:
            list(pool.map(client, range(clients)))

    def highs(self):
        """The highest of each kind of sample, in each quarter."""
        return {what: [max(x[what] for x in quarter) for quarter in self._samples] for what in self._samples[0][0]}

    def growing(self):
        return [
            what for what, (_, second, _, last) in self.highs().items() if last > SLACK.get(what, math.inf) * second
        ]

    def _fail_now_and_then(self, name):
        if name in FAILING and self._random.random() < self._fault_rate:
            self.counts["injected"] += 1
            raise vk.failure(name, vk.ERROR_OUT_OF_DEVICE_MEMORY)

    def _sample(self):
        process = psutil.Process()
        return {
            "MiB resident": process.memory_info().rss >> 20,
            **_heap(),
            "Python's blocks": sys.getallocatedblocks(),
            "threads": threading.active_count(),
            "open files": process.num_handles() if psutil.WINDOWS else process.num_fds(),
            "Vulkan objects": sum(self._calls.alive().values()),
        }


class _Heap(ctypes.Structure):
    """glibc's `mallinfo2`."""

    _fields_ = tuple((name, ctypes.c_size_t) for name in [*"abcd", "mapped", *"ef", "used", "free", "g"])


def _heap():
    """Resident memory is what is in use and the gaps that glibc keeps, in a heap for each of several threads."""
    if not (ask := getattr(ctypes.CDLL(None), "mallinfo2", None)):
        return {}
    ask.restype = _Heap
    return {"MiB in use by malloc": (ask().used + ask().mapped) >> 20, "MiB in malloc's gaps": ask().free >> 20}
