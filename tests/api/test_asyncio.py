"""A runner under asyncio, and the arrays of other libraries."""

import asyncio
import json
from contextlib import aclosing
from itertools import count

import numpy as np
import pytest
import trio

import lahar
from lahar.scheduler.runtime.run import Run
from tests.graphs.samples import scaling

pytestmark = pytest.mark.no_device


@pytest.fixture
def runner():
    with lahar.Runner(scaling(), "host") as runner:
        yield runner


async def numbers(asked, end=None):
    try:
        for number in count() if end is None else range(end):
            await asyncio.sleep(0)
            asked.append(number)
            yield {"x": [[number]]}
    finally:
        asked.append("closed")


def test_runs_are_awaited_together_and_raise_their_own_errors(runner):
    async def main():
        runs = [runner.run_async({"x": [[n]]}) for n in range(20)] + [runner.run_async({})]
        return await asyncio.gather(*runs, return_exceptions=True)

    *outputs, error = asyncio.run(main())
    assert [x["y"].item() for x in outputs] == list(range(0, 40, 2))
    assert isinstance(error, lahar.InputError)


def test_cancelling_the_task_cancels_the_run(runner, monkeypatch):
    events = []

    async def endless(*_):
        try:
            events.append("began")
            await trio.sleep_forever()
        finally:
            events.append("cancelled")

    async def until(event):
        while event not in events:  # noqa: ASYNC110
            await asyncio.sleep(0.001)

    async def main():
        task = asyncio.create_task(runner.run_async({"x": [[1]]}))
        await until("began")
        task.cancel()
        await asyncio.wait_for(until("cancelled"), 60)
        return task.cancelled()

    monkeypatch.setattr(Run, "attempt", endless)
    assert asyncio.run(main())


@pytest.mark.parametrize("items", [lambda: numbers([], 100), lambda: [{"x": [[n]]} for n in range(100)]], ids="al")
def test_a_stream_keeps_its_order(runner, items):
    async def main():
        return [outputs["y"].item() async for outputs in runner.stream_async(items())]

    assert asyncio.run(main()) == list(range(0, 200, 2))


def test_a_stream_reads_only_a_little_ahead_and_stops_when_it_is_closed(runner):
    async def main():
        async with aclosing(runner.stream_async(numbers(asked), max_batch=4)) as results:
            await anext(results)
            await asyncio.sleep(0.2)

    asked = []
    asyncio.run(main())
    assert asked[-1] == "closed"
    assert 4 <= len(asked) <= 2 * 3 * 4 + 2


def test_a_source_that_waits_is_cancelled_with_the_task_and_its_error_follows_its_results(runner):
    async def stalling():
        yield {"x": [[1]]}
        try:
            await asyncio.Event().wait()
        finally:
            ended.set()

    async def failing():
        yield {"x": [[2]]}
        raise KeyError("the source's own")

    async def collect(source):
        async for outputs in runner.stream_async(source):
            seen.append(outputs["y"].item())

    async def main():
        task = asyncio.create_task(collect(stalling()))
        while not seen:  # noqa: ASYNC110
            await asyncio.sleep(0.001)
        task.cancel()
        await asyncio.wait_for(ended.wait(), 60)
        await collect(failing())

    seen, ended = [], asyncio.Event()
    with pytest.raises(KeyError, match="own"):
        asyncio.run(main())
    assert seen == [2, 4]


def test_a_source_keeps_its_timeout_and_its_context_from_item_to_item(runner):
    async def source():
        with runner.scope():
            async with asyncio.timeout(0.2):
                yield {"x": [[1]]}
                await asyncio.sleep(30)

    async def main():
        async for outputs in runner.stream_async(source()):
            seen.append(outputs["y"].item())

    seen = []
    with pytest.raises(TimeoutError):
        asyncio.run(main())
    assert seen == [2]


def test_a_closed_stream_takes_no_more_from_its_source(runner):
    async def source(queue):
        while True:
            yield await queue.get()

    async def main():
        (queue := asyncio.Queue()).put_nowait({"x": [[1]]})
        async with aclosing(items := source(queue)), aclosing(runner.stream_async(items)) as results:
            await anext(results)
        queue.put_nowait({"x": [[2]]})
        await asyncio.sleep(0.05)
        return queue.qsize()

    assert asyncio.run(main()) == 1


def test_the_wrong_calls_error_names_the_right_one(runner):
    async def opening():
        async with lahar.open_engine("host"):
            pass

    async def sleeping():
        yield await asyncio.sleep(0.001, {"x": [[1]]})

    with pytest.raises(lahar.InputError, match="run_async"):
        asyncio.run(opening())
    for source in (sleeping(), numbers([], 3)):
        with pytest.raises(lahar.InputError, match="stream_async"):
            list(runner.stream(source))
    with pytest.raises(lahar.InputError, match="open_engine"):
        trio.run(runner.run_async, {"x": [[1]]})


def test_numpy_downloads_a_runners_tensor_and_names_download_for_an_engines(runner):
    async def main():
        async with lahar.open_engine("host") as engine:
            np.asarray(await engine.upload([1.0]))

    assert np.asarray(runner.upload(np.int32([1, 2])), float).tolist() == [1.0, 2.0]
    with pytest.raises(lahar.InputError, match=r"await engine\.download"):
        trio.run(main)


def test_a_feed_may_have_nothing_but_dlpack(runner):
    class Foreign:
        array = np.float32([[1, 2, 3, 4]])[:, ::2]
        __dlpack__, __dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    assert runner.run({"x": Foreign()})["y"].tolist() == [[2, 6]]
    assert runner.download(runner.upload(Foreign())).tolist() == [[1, 3]]


def test_the_devices_and_the_version_are_those_of_the_command_line(command_line):
    assert lahar.devices() == json.loads(command_line("devices", "--json").stdout) != []
    assert command_line("--version").stdout.strip() == lahar.__version__
