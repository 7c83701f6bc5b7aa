import os
import subprocess
import sys
from unittest.mock import patch

import numpy as np
import pytest

from lahar.workers.vulkan import discovery, vector_width
from lahar.workers.vulkan.vector_width import CACHE, VARIABLE

FETCHES_TEXELS = """
from dataclasses import replace
import numpy as np
import lahar
from lahar.workers.vulkan import discovery
from tests.graphs.samples import scaling

discovery._override_target = lambda target: replace(target, uniform_pointers=False)
x = np.arange(4096, dtype=np.float32)[None]
with lahar.Runner(scaling(), "vulkan") as runner:
    assert np.array_equal(runner.run({"x": x})["y"], 2 * x)
"""


@pytest.fixture
def _new_process_with_avx512(monkeypatch):
    with discovery.instance():
        pass  # So that the real driver has read its width already.
    monkeypatch.setattr(vector_width, "_tried", False)
    monkeypatch.setattr(vector_width.Path, "read_bytes", lambda path: b"")
    monkeypatch.setattr(np, "show_config", lambda mode: {"SIMD Extensions": {"found": ["X86_V4"]}})
    monkeypatch.setattr(sys, "platform", "linux")
    with patch.dict(os.environ, {CACHE: "theirs"}):
        os.environ.pop(VARIABLE, None)
        yield


@pytest.mark.usefixtures("_new_process_with_avx512")
def test_the_full_width_has_a_cache_of_its_own_and_both_are_undone_without_lavapipe(monkeypatch):
    before = vector_width.widen()
    assert (os.environ[VARIABLE], os.environ[CACHE]) == ("512", os.path.join("theirs", "mesa-512-bits"))
    monkeypatch.setattr(vector_width.vk, "listing", lambda *arguments: [])
    assert not vector_width.narrow_again(None, before)
    assert (os.environ.get(VARIABLE), os.environ[CACHE]) == (None, "theirs")


@pytest.mark.usefixtures("_new_process_with_avx512")
def test_a_width_of_the_users_stays():
    os.environ[VARIABLE] = "256"
    assert not vector_width.widen()
    assert (os.environ[VARIABLE], os.environ[CACHE]) == ("256", "theirs")


@pytest.mark.validation
def test_processes_of_two_widths_can_follow_one_another(tmp_path):
    """With AVX-512 and Mesa 26, the second would load the first one's code for fetching texels, and crash."""
    shared = {name: value for name, value in os.environ.items() if name != VARIABLE} | {CACHE: str(tmp_path)}
    for width in ({VARIABLE: "256"}, {}):
        subprocess.run([sys.executable, "-c", FETCHES_TEXELS], env=shared | width, check=True)
