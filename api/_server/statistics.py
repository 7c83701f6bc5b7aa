"""What the server has done, as Triton's statistics and as Prometheus's metrics."""

import time
from collections import defaultdict
from dataclasses import asdict, dataclass
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from lahar._server.protocol import VERSION
from lahar.scheduler.engine import Engine

MOST_BATCH_SIZES = 1024
"""Clients choose the sizes, so not all can be kept."""

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_ROWS = [1 << power for power in range(11)]
_PHASES = ("success", "fail", "queue", "compute_input", "compute_infer", "compute_output", "cache_hit", "cache_miss")


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("lahar_requests", "Inference requests.", ["model", "status"], registry=registry)
        self.pending = Gauge("lahar_pending_requests", "Accepted and not yet answered.", ["model"], registry=registry)
        self.seconds = Histogram(
            "lahar_request_duration_seconds", "Of successful requests.", ["model"], registry=registry, buckets=_SECONDS
        )
        self.rows = Histogram("lahar_batch_rows", "The rows in each run.", ["model"], registry=registry, buckets=_ROWS)
        memory = Gauge("lahar_memory_bytes", "What the engine has allocated.", ["state"], registry=registry)
        memory.labels("busy").set_function(lambda: engine.memory().busy)
        memory.labels("free").set_function(lambda: engine.memory().free)


@dataclass
class _Duration:
    count: int = 0
    ns: int = 0

    def add(self, seconds: float) -> None:
        self.count += 1
        self.ns += round(seconds * 1e9)


class Statistics:
    """Of one model."""

    def __init__(self, name: str, metrics: Metrics) -> None:
        self._name, self._requests = name, metrics.requests
        self._seconds, self._rows = metrics.seconds.labels(name), metrics.rows.labels(name)
        self._last_inference = self._inferences = self._executions = 0
        self._phases = {phase: _Duration() for phase in _PHASES}
        self._batches: dict[int, _Duration] = defaultdict(_Duration)

    def answered(self, status: int, seconds: float) -> None:
        self._last_inference = time.time_ns() // 1_000_000
        self._requests.labels(self._name, status).inc()
        self._phases["success" if status == 200 else "fail"].add(seconds)
        if status == 200:
            self._seconds.observe(seconds)

    def spent(self, **seconds: float) -> None:
        """By a successful request, in each phase."""
        for phase, taken in seconds.items():
            self._phases[phase].add(taken)

    def executed(self, rows: int, seconds: float) -> None:
        self._inferences += rows
        self._executions += 1
        self._rows.observe(rows)
        if rows in self._batches or len(self._batches) < MOST_BATCH_SIZES:
            self._batches[rows].add(seconds)

    def report(self) -> dict[str, Any]:
        """A batch's copies to and from the device are part of its run, so they have no time of their own."""
        return {
            "name": self._name,
            "version": VERSION,
            "last_inference": self._last_inference,
            "inference_count": self._inferences,
            "execution_count": self._executions,
            "inference_stats": {phase: asdict(duration) for phase, duration in self._phases.items()},
            "batch_stats": [
                {"batch_size": rows, "compute_infer": asdict(duration)}
                | dict.fromkeys(["compute_input", "compute_output"], asdict(_Duration(duration.count)))
                for rows, duration in sorted(self._batches.items())
            ],
        }
