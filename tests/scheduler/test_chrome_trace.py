import errno
import io
import json
import tracemalloc
from itertools import pairwise

import pytest
import trio

import lahar
from lahar.scheduler.chrome_trace import ChromeTraces, TraceFile
from tests.answers import normal
from tests.graphs.samples import scaling


def read(path, phase, name=None):
    return [x for x in json.loads(path.read_text())["traceEvents"] if x["ph"] == phase and name in (None, x["name"])]


async def test_a_trace_shows_runs_batches_waits_workers_and_memory(device, tmp_path):
    path, limit = tmp_path / "trace.json", 6 << 20
    async with lahar.open_engine(device, workers=2, memory_limit=limit) as engine:
        plain, batched = await engine.load(scaling()), await engine.load(scaling(), max_batch=4, max_delay=60)
        await plain.plan({"x": (256, 1024)})
        with engine.trace(path):
            async with trio.open_nursery() as nursery:
                for _ in range(8):
                    nursery.start_soon(plain.run, {"x": normal(256, 1024)})
                    nursery.start_soon(batched.run, {"x": normal(1, 8)})
        memory = engine.memory()
        await plain.run({"x": normal(1, 1)})

    runs, ends = read(path, "b", "run"), {x["id"]: x["ts"] for x in read(path, "e")}
    assert sorted(x["args"]["shapes"]["x"] for x in runs) == [[4, 8]] * 2 + [[256, 1024]] * 8
    assert any(b["ts"] < ends[a["id"]] for a, b in pairwise(sorted(runs, key=lambda x: x["ts"]))), "runs overlap"
    assert [x["args"]["items"] for x in read(path, "b", "batching")] == [4, 4]
    assert read(path, "b", "waiting for memory")[0]["args"]["bytes"] >= 2 << 20
    assert len(read(path, "b", "compiling")) == 1

    tracks = {x["tid"]: x["args"]["name"] for x in read(path, "M", "thread_name")}
    assert len(work := sorted(read(path, "X"), key=lambda x: (x["tid"], x["ts"]))) == 10
    assert {tracks[x["tid"]] for x in work} <= {"worker 0", "worker 1"}
    assert all(a["ts"] + a["dur"] <= b["ts"] + 0.01 for a, b in pairwise(work) if a["tid"] == b["tid"])
    counts = [x["args"] for x in read(path, "C", "memory")]
    assert 2 << 20 <= max(x["busy"] + x["free"] for x in counts) <= limit
    assert counts[-1] == {"busy": memory.busy, "free": memory.free}


def test_a_runners_traces_nest_and_outlast_an_error_and_the_runner(tmp_path):
    runner = lahar.Runner(scaling(), "host")
    with pytest.raises(lahar.FormatError, match="cannot write"), runner.trace(tmp_path / "nowhere" / "t.json"):
        pass
    with pytest.raises(FileNotFoundError), runner.trace(tmp_path / "outer.json"):
        runner.run({"x": [[1]]})
        with runner.trace(tmp_path / "inner.json"):
            runner.run({"x": [[2]]})
        runner.close()
        raise FileNotFoundError
    assert {path.name: len(read(path, "b", "run")) for path in tmp_path.iterdir()} == {"outer.json": 2, "inner.json": 1}
    with pytest.raises(lahar.DisposedError):
        runner.trace(tmp_path / "late.json")


@pytest.mark.no_device
def test_a_long_trace_takes_no_memory(tmp_path):
    with (journal := ChromeTraces()).recording(tmp_path / "t.json", "host"):
        tracemalloc.start()
        for _ in range(5000):
            with journal.during("something"):
                pass
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert held < 100_000
    assert len(read(tmp_path / "t.json", "b")) == 5000


@pytest.mark.no_device
def test_a_full_disk_fails_the_trace_and_not_what_it_records():
    class Small(io.BytesIO):
        def write(self, data):
            if self.tell():
                raise OSError(errno.ENOSPC, "No space left")
            return super().write(data)

    trace = TraceFile(Small(), "host", origin=0)
    trace.span("run", 0, 1)
    with pytest.raises(OSError, match="No space"):
        trace.finish()
