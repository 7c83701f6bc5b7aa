"""Records what an engine does, in Chrome's trace format. Times are on the clock of `time.perf_counter`."""

import json
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import BinaryIO

from lahar.graphs.cache.atomic import replacing


class TraceFile:
    """One trace that is being written. Any thread may write to it or finish it.

    Events go straight to the file, so a long trace takes no memory.
    """

    def __init__(self, file: BinaryIO, device: str, origin: float) -> None:
        self._file: BinaryIO | None = file
        self._origin, self._lock, self._ids = origin, threading.Lock(), count()
        self._tracks: dict[str, int] = {}
        self._failure: OSError | None = None
        title = {"ph": "M", "name": "process_name", "pid": 1, "tid": 0, "args": {"name": f"Lahar on {device}"}}
        file.write(f'{{"displayTimeUnit": "ms", "traceEvents": [\n{json.dumps(title)}'.encode())

    def work(self, track: str, name: str, start: float, end: float, **details: object) -> None:
        """Writes a slice on a worker's track. The slices of one track must not overlap."""
        if track not in self._tracks:
            self._tracks[track] = len(self._tracks) + 1
            self._write(ph="M", name="thread_name", tid=self._tracks[track], args={"name": track})
        start, end = self._microseconds(start), self._microseconds(end)
        self._write(ph="X", name=name, tid=self._tracks[track], ts=start, dur=round(end - start, 3), args=details)

    def span(self, name: str, start: float, end: float, **details: object) -> None:
        """Writes an interval that may overlap others of the same name."""
        number = next(self._ids)
        self._write(ph="b", name=name, cat="lahar", id=number, ts=self._microseconds(start), args=details)
        self._write(ph="e", name=name, cat="lahar", id=number, ts=self._microseconds(end))

    def counter(self, name: str, moment: float, **values: int) -> None:
        self._write(ph="C", name=name, ts=self._microseconds(moment), args=values)

    def finish(self) -> None:
        with self._lock:
            file, self._file = self._file, None
        if self._failure:
            raise self._failure
        assert file
        file.write(b"\n]}\n")

    def _microseconds(self, moment: float) -> float:
        return round(max(moment - self._origin, 0) * 1e6, 3)

    def _write(self, **event: object) -> None:
        with self._lock:
            try:
                if self._file:
                    self._file.write(f",\n{json.dumps({'pid': 1, 'tid': 0} | event)}".encode())
            except OSError as error:  # A full disk is for whoever asked for the trace to hear of, not for a run.
                self._file, self._failure = None, error


class ChromeTraces:
    """The traces that one engine is recording."""

    def __init__(self) -> None:
        self.files: tuple[TraceFile, ...] = ()
        """One for each open `recording` block. Usually there is none."""
        self._lock = threading.Lock()

    @contextmanager
    def recording(self, path: str | os.PathLike[str], device: str) -> Iterator[None]:
        """Records to a file inside the block. The file is kept if the block raises, since it is then most wanted."""
        failure = None
        with replacing(path) as file:
            trace = TraceFile(file, device, time.perf_counter())
            with self._lock:
                self.files += (trace,)
            try:
                yield
            except BaseException as error:  # Carried past `replacing`, which would take it for its own.
                failure = error
            with self._lock:
                self.files = tuple(other for other in self.files if other is not trace)
            trace.finish()
        if failure:
            raise failure

    @contextmanager
    def during(self, name: str, **details: object) -> Iterator[None]:
        """Writes the block as a span in every open trace."""
        start = time.perf_counter()
        try:
            yield
        finally:
            for file in self.files:
                file.span(name, start, time.perf_counter(), **details)
