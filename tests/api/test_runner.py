import asyncio
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import lahar
from tests.answers import assert_close, normal, printed_by
from tests.graphs.samples import chain, scaling

ENDLESS = """
    import os, signal, sys, threading, time, numpy, lahar
    from tests.graphs.samples import chain
    runner = lahar.Runner(chain(600, 256)[0], "vulkan")
    runner.run({"x": numpy.ones((3, 256), "f4")})
    endless = {"x": numpy.ones((10_000, 256), "f4")}  # 800 GFLOP
    runner.plan(endless)
"""


def test_threads_share_a_runner(load):
    runner, xs = load(scaling(), max_batch=8), [normal(1 + seed % 3, 4, seed=seed) for seed in range(200)]
    with ThreadPoolExecutor(8) as pool:
        for x, outputs in zip(xs, pool.map(lambda x: runner.run({"x": x}), xs), strict=True):
            assert_close(outputs["y"], 2 * x)


def test_asyncio_awaits_a_submitted_run_whose_arrays_are_reused(load):
    runner, buffer = load(scaling()), np.zeros((1, 1), "f4")

    async def main():
        return await asyncio.gather(*[asyncio.wrap_future(runner.submit({"x": buffer})) for buffer[0, 0] in range(30)])

    assert [outputs["y"].item() for outputs in asyncio.run(main())] == list(range(0, 60, 2))


def test_a_future_cancels_its_run(load):
    runner = load(scaling(), max_batch=2, max_delay=1e6)
    assert runner.submit({"x": [[1]]}).cancel()
    runner.memory()  # The engine has then withdrawn it. Until then it may take one of the others as its company.
    futures = [runner.submit({"x": [[n]]}) for n in (2, 3)]
    assert [future.result()["y"].item() for future in futures] == [4, 6]


def test_the_engine_ends_with_its_last_runner_and_results_outlive_it(device, vulkan):
    first = lahar.Runner(scaling(), device)
    second, thread = first.load(chain(2, 4)[0]), first._thread._thread
    kept, pending = first.run({"x": normal(3, 4)})["y"], first.submit({"x": normal(5, 4)})
    first.close()
    assert_close(pending.result(0)["y"], 2 * normal(5, 4))
    assert isinstance(first.submit({"x": kept}).exception(), lahar.DisposedError)
    assert_close(second.run({"x": kept})["y"], kept @ chain(2, 4)[1])
    second.close()
    second.close()
    gc.collect()
    assert (thread in threading.enumerate(), vulkan.alive()) == (False, {})
    assert_close(kept, 2 * normal(3, 4))


@pytest.mark.no_device
@pytest.mark.parametrize("option", ["workers", "memory_limit", "max_batch", "max_delay", "queues"])
def test_a_wrong_option_is_named(option):
    with pytest.raises(lahar.InputError, match=option):
        lahar.Runner(scaling(), "host", **{option: -1})


def test_a_process_exits_cleanly_with_runs_in_flight():
    script = """
    futures = [runner.submit(endless) for _ in range(3)]
    results = runner.stream(iter(lambda: {"x": numpy.ones((3, 256))}, None), max_batch=1)
    time.sleep(0.5)
    print(any(future.done() for future in futures))
    """
    assert printed_by(ENDLESS + script) == "False"


def test_ctrl_c_ends_a_blocking_run_and_the_runner_goes_on():
    script = """
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
    try:
        runner.run(endless)
    except KeyboardInterrupt:
        print(runner.run({"x": numpy.ones((3, 256), "f4")})["y"].shape, runner.memory().busy)
    """
    assert printed_by(ENDLESS + script) == "(3, 256) 262144"


def test_a_forked_child_gets_an_error_and_the_parent_goes_on(monkeypatch):
    monkeypatch.delenv("VK_INSTANCE_LAYERS", raising=False)  # The validation layer itself crashes as a child exits.
    script = """
        import os, sys, lahar
        from tests.graphs.samples import scaling
        with lahar.Runner(scaling(), "vulkan") as runner:
            runner.run({"x": [[1]]})
            if not os.fork():
                for use in (lambda: runner.run({"x": [[1]]}), lambda: lahar.Runner(scaling(), "vulkan")):
                    try:
                        use()
                    except lahar.DeviceError as error:
                        print("spawn" in str(error), flush=True)
                sys.exit()
            print(os.wait()[1], runner.run({"x": [[2]]})["y"])
    """
    assert printed_by(script).split() == ["True", "True", "0", "[[4.]]"]


@pytest.mark.no_device
def test_a_future_keeps_its_runner_open():
    future = lahar.Runner(scaling(), "host").submit({"x": [[2**70]]})
    gc.collect()
    assert future.result()["y"] == 2.0**71


def test_a_thread_can_compile_after_the_main_one_has_returned():
    script = """
        import threading, lahar
        from tests.graphs.samples import scaling
        runner = lahar.Runner(scaling(), "vulkan")
        threading.Thread(target=lambda: threading.main_thread().join() or print(runner.run({"x": [[1]]})["y"])).start()
    """
    assert printed_by(script) == "[[2.]]"


@pytest.mark.no_device
def test_a_runner_raises_if_trio_itself_cannot_start(monkeypatch):
    def refuse(*arguments):
        raise OSError("no more file descriptors")

    monkeypatch.setattr("trio.run", refuse)
    with pytest.raises(OSError, match="no more file"):
        lahar.Runner(scaling(), "host")
