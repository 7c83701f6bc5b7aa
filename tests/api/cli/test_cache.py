import json
import os
from pathlib import Path

import pytest

from lahar.graphs.cache import disk

pytestmark = pytest.mark.no_device

ENTRY = f"{'0' * 32}.entry"


@pytest.fixture
def filled(cache):
    """A cache with an entry of each kind, and what a killed process left."""
    for number, subfolder in enumerate(disk.BOUNDS):
        disk.write(subfolder, "key", bytes(1000 + number))
    (cache / f"kernels/.{'a' * 32}.partial").write_bytes(bytes(7))
    return cache


def files(folder):
    return {path for path in folder.rglob("*") if path.is_file()}


def test_the_cache_shows_its_size_and_place(filled, command_line):
    shown = json.loads(command_line("cache", "--json").stdout)
    assert (shown["folder"], shown["bytes"]) == (str(filled), sum(path.stat().st_size for path in files(filled)))
    entries = {row["subfolder"]: row["entries"] for row in shown["subfolders"]}
    assert entries == dict.fromkeys(disk.BOUNDS, 1) | {"kernels": 2}
    assert f"{shown['bytes'] / 1024:.1f} KiB, in {filled}" in command_line("cache").stdout


def test_clearing_empties_the_cache_and_says_when_tuning_went_with_it(filled, command_line):
    assert "lahar tune" in command_line("cache", "clear").stdout
    assert files(filled) == set()
    disk.write("kernels", "key", b"")
    assert "lahar tune" not in command_line("cache", "clear").stdout


@pytest.mark.parametrize("words", ["cache clear --json", "cache --json clear"])
def test_clearing_reports_as_json(filled, command_line, words):
    sizes = [path.stat().st_size for path in files(filled)]
    expected = {"folder": str(filled), "entries": len(sizes), "bytes": sum(sizes), "tuning": True}
    assert json.loads(command_line(*words.split()).stdout) == expected


def test_clearing_spares_other_files_and_follows_no_link(cache, tmp_path_factory, command_line):
    outside = tmp_path_factory.mktemp("outside")
    (cache / "kernels" / ENTRY).mkdir(parents=True)
    others = ["notes.txt", ENTRY, "kernels/diary.entry", "kernels/.video.partial", f"kernels/{ENTRY}/{ENTRY}"]
    for path in [*(cache / name for name in others), outside / ENTRY]:
        path.write_text("mine")
    (cache / "weights").symlink_to(outside)
    (cache / f"kernels/{'1' * 32}.entry").symlink_to(outside / ENTRY)
    before = files(cache)
    disk.write("kernels", "key", b"")
    with pytest.warns(UserWarning, match="weights is a link"):
        assert command_line("cache", "clear").returncode == 0
    assert files(cache) == before and (outside / ENTRY).read_text() == "mine"


def test_an_entry_that_cannot_be_deleted_is_named_and_the_rest_go(filled, command_line, monkeypatch):
    (stuck,), unlink = disk.entries("programs"), Path.unlink

    def refuse(path, **options):
        if path == stuck:
            raise PermissionError(13, os.strerror(13))
        unlink(path, **options)

    monkeypatch.setattr(Path, "unlink", refuse)
    process = command_line("cache", "clear")
    assert process.returncode == 1 and f"{stuck.name}': Permission denied" in process.stderr
    assert files(filled) == {stuck}


@pytest.mark.parametrize("words", [["cache"], ["cache", "clear"]])
def test_a_cache_that_is_off_or_is_no_folder_is_said_to_be(words, command_line, monkeypatch, tmp_path):
    monkeypatch.setenv("LAHAR_CACHE", "off")
    assert "The cache is off" in command_line(*words).stdout
    assert json.loads(command_line(*words, "--json").stdout)["folder"] is None
    (tmp_path / "file").touch()
    monkeypatch.setenv("LAHAR_CACHE", str(tmp_path / "file"))
    assert "cannot read the cache" in command_line(*words).stderr
