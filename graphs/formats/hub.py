"""Downloads from the Hugging Face Hub: a file by its `hf://` address, or a repository's small files."""

import glob
import logging
import re
import warnings
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import NamedTuple

from lahar.graphs.errors import FormatError

logger = logging.getLogger("lahar.progress")


class Commit(NamedTuple):
    """One version of a model's repository, with the paths of its files."""

    repo: str
    sha: str
    files: tuple[str, ...]

    def address(self, file: str) -> str:
        return f"hf://{self.repo}@{self.sha}/{file}"


def download(address: str, sibling: str | None = None) -> Path:
    """Returns the cached copy of the file at an address, or of another file with a path relative to that one."""
    hub = _client()
    uri = hub.parse_hf_uri(address)
    if uri.type == "bucket" or not uri.path_in_repo:
        raise FormatError("an address on the hub has the form hf://[models/]owner/repo[@revision]/file")
    file = uri.path_in_repo if sibling is None else str(PurePosixPath(uri.path_in_repo).parent / sibling)
    try:
        return Path(hub.hf_hub_download(uri.id, file, repo_type=uri.type, revision=uri.revision))
    except Exception as error:  # Its errors come from several libraries, and differ between its versions.
        raise FormatError(f"the hub did not give {file!r}: {error.__cause__ or error}") from error


def snapshot(repo: str, revision: str | None, wanted: re.Pattern[str]) -> tuple[Commit, Path, bool]:
    """Downloads the wanted files of a repository. Returns its commit, its folder, and whether the hub answered.

    If the hub does not answer, the commit is the one that was last downloaded, and lists only the files at hand.
    """
    hub = _client()
    logger.info("%s: asking the hub", repo)
    try:
        try:
            files = tuple(file.rfilename for file in hub.model_info(repo, revision=revision).siblings)
        except Exception as error:  # As in `download`.
            if not isinstance(config := hub.try_to_load_from_cache(repo, "config.json", revision=revision), str):
                raise
            problem = f"the hub did not answer, so {repo!r} has only the files downloaded before: {error}"
            warnings.warn(problem, stacklevel=1)
            folder = Path(config).parent
            at_hand = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
            return Commit(repo, folder.name, tuple(at_hand)), folder, False
        patterns = [glob.escape(file) for file in files if wanted.fullmatch(file)]
        folder = Path(hub.snapshot_download(repo, revision=revision, allow_patterns=patterns))
    except Exception as error:
        raise FormatError(f"the hub did not give it: {error}") from error
    return Commit(repo, folder.name, files), folder, True


def _client() -> ModuleType:
    try:
        import huggingface_hub
        from huggingface_hub import parse_hf_uri  # noqa: F401  An old version lacks it.
    except ImportError:
        raise FormatError("the hub needs Lahar's `hub` extra, or `pip install --upgrade huggingface_hub`") from None
    return huggingface_hub
