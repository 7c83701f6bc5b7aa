"""Request counts and timings, for Triton's statistics routes and for Prometheus's `/metrics`."""

import time
from collections import defaultdict
from dataclasses import asdict, dataclass
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from lahar._server.protocol import VERSION
from lahar.scheduler.engine import Engine

MAX_BATCH_SIZES = 1024
"""How many distinct batch sizes get statistics. Clients choose the sizes, so the table needs a bound."""

_LATENCY_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_BATCH_BUCKETS = [1 << power for power in range(11)]
_PHASES = ("success", "fail", "queue", "compute_input", "compute_infer", "compute_output", "cache_hit", "cache_miss")


class Metrics:
    """The Prometheus metrics of one server, which all its models share."""

    def __init__(self, engine: Engine) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("lahar_requests", "Inference requests.", ["model", "status"], registry=registry)
        self.pending = Gauge("lahar_pending_requests", "Accepted and not yet answered.", ["model"], registry=registry)
        self.sequences = Gauge("lahar_sequences", "Started and not yet ended.", ["model"], registry=registry)
        self.seconds = Histogram(
            "lahar_request_duration_seconds",
            "Of successful requests.",
            ["model"],
            registry=registry,
            buckets=_LATENCY_BUCKETS,
        )
        self.rows = Histogram(
            "lahar_batch_rows", "The rows in each run.", ["model"], registry=registry, buckets=_BATCH_BUCKETS
        )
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
    """One model's counters in the form of Triton's statistics. It also updates that model's Prometheus metrics."""

    def __init__(self, name: str, metrics: Metrics) -> None:
        self._name, self._requests = name, metrics.requests
        self._seconds, self._rows = metrics.seconds.labels(name), metrics.rows.labels(name)
        self._last_inference = self._inferences = self._executions = 0
        self._phases = {phase: _Duration() for phase in _PHASES}
        self._batches: dict[int, _Duration] = defaultdict(_Duration)

    def answered(self, status: int, seconds: float) -> None:
        """Records a finished request, with its HTTP status and its total latency."""
        self._last_inference = time.time_ns() // 1_000_000
        self._requests.labels(self._name, status).inc()
        self._phases["success" if status == 200 else "fail"].add(seconds)
        if status == 200:
            self._seconds.observe(seconds)

    def spent(self, **seconds: float) -> None:
        """Records the seconds that a successful request spent in each named phase."""
        for phase, taken in seconds.items():
            self._phases[phase].add(taken)

    def executed(self, rows: int, seconds: float) -> None:
        """Records one run of the model on a batch of `rows`."""
        self._inferences += rows
        self._executions += 1
        self._rows.observe(rows)
        if rows in self._batches or len(self._batches) < MAX_BATCH_SIZES:
            self._batches[rows].add(seconds)

    def report(self) -> dict[str, Any]:
        """Returns the model's entry in `model_stats`.

        A batch's input and output times are zero, because its copies to and from the device are part of its run.
        """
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
