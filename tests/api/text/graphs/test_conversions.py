"""A conversion is made once, is whole or absent, and follows its source."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import lahar.text._graphs
from lahar.graphs.cache import disk
from lahar.graphs.formats import lahar_file
from lahar.text._graphs import graph_of
from lahar.text._repository import find
from tests.api.text.tiny import tiny_decoder, write_json

pytestmark = pytest.mark.no_device


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.setenv("LAHAR_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/models"


@pytest.fixture
def folder(tmp_path):
    return tiny_decoder(tmp_path / "model", layers=6)  # Large enough to be mapped.


@pytest.fixture
def made(monkeypatch):
    """Grows by one for each conversion."""
    calls, convert = [], lahar.text._graphs.in_four_bits
    monkeypatch.setattr(lahar.text._graphs, "in_four_bits", lambda *arguments: calls.append(1) or convert(*arguments))
    return calls


def weights(folder):
    return b"".join(x.tobytes() for x in graph_of(find(folder), None).constants.values())


def test_it_is_made_once_and_only_a_change_of_the_model_replaces_it(folder, models, made):
    first = weights(folder)
    write_json(folder, {"generation_config.json": {"top_k": 3}, "notes.txt": ""})
    assert (weights(folder), len(made)) == (first, 1)
    tiny_decoder(folder, layers=6, seed=1)
    assert weights(folder) != first
    assert (len(made), len(list(models.iterdir()))) == (2, 1)


@pytest.mark.parametrize("damage", ["a flipped bit", "cut short", "empty"])
def test_a_damaged_one_is_made_again(folder, models, made, damage):
    first = weights(folder)
    (path,) = models.iterdir()
    data = bytearray(path.read_bytes())
    data[-3000] ^= 1
    path.write_bytes({"a flipped bit": data, "cut short": data[:-4000], "empty": b""}[damage])
    assert (weights(folder), len(made)) == (first, 2)


def test_an_interruption_leaves_nothing(folder, models, monkeypatch):
    def interrupted(graph):
        yield b"the start"
        raise KeyboardInterrupt

    monkeypatch.setattr(lahar_file, "_pieces", interrupted)
    with pytest.raises(KeyboardInterrupt):
        weights(folder)
    assert not list(models.iterdir())


def test_what_a_killed_process_left_goes_at_a_later_start(folder, models):
    weights(folder)
    abandoned, being_written = (models / f".{digit * 32}.partial" for digit in "01")
    abandoned.touch(), being_written.touch()
    os.utime(abandoned, (0, time.time() - disk.ABANDONED - 1))
    weights(folder)
    assert (abandoned.exists(), being_written.exists()) == (False, True)


def test_the_run_that_weighs_the_channels_leaves_nothing_in_the_cache(tmp_path, models):
    weights(tiny_decoder(tmp_path / "model", layers=12))  # Enough layers to be cached otherwise.
    assert not disk.entries("weights") and not disk.entries("programs")


def test_several_at_once_agree(folder, models):
    with ThreadPoolExecutor(3) as threads:
        assert len(set(threads.map(weights, [folder] * 3))) == 1
    assert len(list(models.iterdir())) == 1


def test_without_a_cache_it_still_loads_and_says_so(folder, monkeypatch):
    first = weights(folder)
    monkeypatch.setenv("LAHAR_CACHE", "off")
    with pytest.warns(UserWarning, match="converted again"):
        assert weights(folder) == first


def test_the_command_shows_and_clears_it(folder, models):
    weights(folder)
    size, command = next(models.iterdir()).stat().st_size, [sys.executable, "-m", "lahar", "cache"]
    rows = json.loads(subprocess.check_output([*command, "--json"]))["subfolders"]
    assert next(row["bytes"] for row in rows if row["subfolder"] == "models") == size
    assert sys.platform == "win32" or not models.stat().st_mode & 0o077
    subprocess.check_output([*command, "clear"])
    assert not list(models.iterdir())


SECOND_START = """
import sys
from lahar.graphs.formats import lahar_file
from lahar.text._graphs import graph_of
from lahar.text._repository import find

lahar_file.read = None  # It would read every weight, for the checksums.
graph_of(find(sys.argv[1]), None)
print(*{"huggingface_hub", "networkx", "onnx", "torch", "lahar.graphs.operators"} & sys.modules.keys())
"""


@pytest.mark.skipif(sys.platform == "win32", reason="files have no stamps there")
def test_a_second_start_reads_no_weights_and_imports_nothing_slow(folder, models):
    weights(folder)
    assert next(models.iterdir()).stat().st_size > 64 << 10
    assert subprocess.check_output([sys.executable, "-c", SECOND_START, folder], text=True).split() == []
