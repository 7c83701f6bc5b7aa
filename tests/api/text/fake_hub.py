"""A stand-in for huggingface_hub's calls, which serves folders and records what is asked of it."""

import shutil
from fnmatch import fnmatch
from types import SimpleNamespace

import huggingface_hub

SHA = "c0ffee" * 6 + "0000"


class FakeHub:
    """The repository owner/NAME is the folder NAME under `served`."""

    def __init__(self, root, monkeypatch):
        self.served, self.cache, self.downloads, self.requests, self.is_up = root / "served", root / "hf", [], 0, True
        monkeypatch.setenv("LAHAR_CACHE", str(root / "lahar"))
        for name in ("model_info", "snapshot_download", "hf_hub_download", "try_to_load_from_cache"):
            monkeypatch.setattr(huggingface_hub, name, getattr(self, name))

    def model_info(self, repo, revision=None):
        return SimpleNamespace(siblings=[SimpleNamespace(rfilename=file) for file in self._files(repo)])

    def snapshot_download(self, repo, revision, allow_patterns):
        for file in self._files(repo):
            if any(fnmatch(file, pattern) for pattern in allow_patterns):
                self.hf_hub_download(repo, file)
        return str(self.snapshot(repo))

    def hf_hub_download(self, repo, file, **where):
        if not (path := self.snapshot(repo) / file).exists():
            assert file in self._files(repo)
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(self.served / repo.partition("/")[2] / file, path)
            self.downloads.append(file)
        return str(path)

    def try_to_load_from_cache(self, repo, file, revision):
        return str(path) if (path := self.snapshot(repo) / file).exists() else None

    def snapshot(self, repo):
        return self.cache / repo.replace("/", "--") / "snapshots" / SHA

    def _files(self, repo):
        self.requests += 1
        if not self.is_up or not (folder := self.served / repo.partition("/")[2]).is_dir():
            raise OSError("404" if self.is_up else "no route to host")
        return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
