"""Lavapipe's compute threads get cores of their own, and no other thread is touched."""

import os
import sys
import time
from unittest.mock import Mock

import pytest

from lahar.workers import pinning
from lahar.workers.vulkan.device import open_device
from lahar.workers.vulkan.vendors import is_lavapipe

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux's threads are pinned")


def test_the_compute_threads_share_out_the_cores():
    name, cores, before = pinning.OWN_NAME.read_text(), os.sched_getaffinity(0), set(os.listdir(pinning.TASKS))
    with open_device("vulkan") as device:
        if not is_lavapipe(device.adapter) or len(cores) < 2 or "LP_NUM_THREADS" in os.environ:
            pytest.skip("this driver has no threads to pin")
        new = [os.sched_getaffinity(int(thread)) for thread in set(os.listdir(pinning.TASKS)) - before]
    assert sorted(core for own in new if own != cores for core in own) == sorted(cores)
    assert (pinning.OWN_NAME.read_text(), os.sched_getaffinity(0)) == (name, cores)


def test_a_thread_that_the_program_starts_meanwhile_is_not_taken_for_the_drivers():
    names = [pinning.MARK, "llvmpipe-0", "python", "llvmpipe-1", "python", *[pinning.MARK] * 3]
    assert pinning.compute_threads(dict(enumerate(names))) == [5, 6]
    assert pinning.compute_threads({1: pinning.MARK}) == []


def test_a_thread_that_has_not_run_yet_is_given_time_to_name_itself(monkeypatch, tmp_path):
    (stat := tmp_path / "7" / "stat").parent.mkdir()
    stat.write_text(f"7 ({pinning.MARK}) R 1")
    monkeypatch.setattr(pinning, "TASKS", tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(pinning, "NAMING_TIMEOUT", 0)
        assert pinning._names_of_threads(set()) == {7: pinning.MARK}
    monkeypatch.setattr(pinning, "NAMING_TIMEOUT", 60)
    monkeypatch.setattr(
        pinning, "time", Mock(monotonic=time.monotonic, sleep=lambda _: stat.write_text("7 (a) b) S 1"))
    )
    assert pinning._names_of_threads(set()) == {7: "a) b"}


def test_a_failure_leaves_the_thread_its_name():
    name = pinning.OWN_NAME.read_text()
    with pytest.raises(KeyError), pinning.pinning_new_compute_threads():
        raise KeyError
    assert pinning.OWN_NAME.read_text() == name


def test_a_system_that_hides_its_threads_still_opens_a_device(monkeypatch, tmp_path):
    monkeypatch.setattr(pinning, "TASKS", tmp_path / "absent")
    with open_device("vulkan") as device:
        assert device.queues
