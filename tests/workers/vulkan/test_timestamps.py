import time

import pytest

import lahar
from lahar.workers.commands import Span
from lahar.workers.vulkan import timestamps
from lahar.workers.vulkan.timestamps import Clock
from tests.answers import normal
from tests.graphs.samples import graph_of

UNEVEN = graph_of(lambda b, x: {"small": -b.Slice(x, [0], [1]), "large": x @ normal(512, 512)}, x=("n", 512))


@pytest.mark.no_device
def test_stamps_are_followed_across_a_wrap_and_set_against_the_hosts_clock():
    seen = [Span(0, 100, 111), Span(1, 111, 114.5)]
    assert Clock(bits=8, tick=0.5).spans([[250, 254, 6], [10, 12]], seen) == [
        [Span(0, 105, 107), Span(0, 107, 111)],
        [Span(1, 113, 114)],
    ]


@pytest.mark.parametrize("has_clock", [True, False])
def test_time_goes_to_the_step_that_took_it_with_or_without_timestamps(has_clock, monkeypatch, vulkan):
    if not has_clock:
        monkeypatch.setattr(timestamps, "clocks", lambda device: {})
    with lahar.Runner(UNEVEN, "vulkan") as runner:
        runner.run(feeds := {"x": normal(1024, 512)})
        assert not [name for name in vulkan.made if "Query" in name or "Timestamp" in name], "a plain run pays nothing"
        start = time.perf_counter()
        profiles = [runner.profile(feeds) for _ in range(3)]
        elapsed = time.perf_counter() - start
    assert ("CmdWriteTimestamp" in vulkan.made) == has_clock
    assert vulkan.alive() == {}
    small, large = (min(x.seconds for p in profiles for x in p.steps if x.operator == op) for op in ("Neg", "MatMul"))
    assert 0 < small < large / 2
    assert elapsed / 1000 < sum(profile.seconds for profile in profiles) < elapsed
