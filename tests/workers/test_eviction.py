import platform
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from lahar.workers.eviction import EVICTIONS_PER_TRIM, victims

pytestmark = pytest.mark.no_device


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc keeps a heap for each thread")
def test_a_cache_that_keeps_evicting_gives_back_the_pages_that_other_threads_filled():
    with ThreadPoolExecutor(1) as pool:
        entries = pool.submit(lambda: [b"x" * (32 << 10) + bytes([n % 256]) for n in range(2048)]).result()
    entries = entries[::32]  # The survivors are spread out, so the heap cannot shrink from its end.
    before = psutil.Process().memory_info().rss
    for _ in range(EVICTIONS_PER_TRIM):
        assert len(victims(entries, len(entries) - 1)) == 1
    assert psutil.Process().memory_info().rss < before - (48 << 20)
