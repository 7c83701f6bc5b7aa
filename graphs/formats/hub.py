"""Downloads a model, and its external data, from an `hf://` address."""

import re
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote

from lahar.graphs.errors import FormatError

_ADDRESS = re.compile(
    r"""hf://(?!buckets/)
    (?:(?P<kind>model|dataset|space|kernel)s/)?+
    (?P<repository>[^/@]+/[^/@]+)
    (?:@(?P<revision>(?>refs/pr/\d+|refs/convert/[\w.-]+|[^/]+)))?
    /(?P<file>.+)""",
    re.VERBOSE,
)


class HubFile(NamedTuple):
    kind: str
    repository: str
    revision: str | None
    file: str

    @classmethod
    def parse(cls, address: str) -> "HubFile":
        """Follows huggingface_hub's `parse_hf_uri`, which its older releases lack."""
        if not (parts := _ADDRESS.fullmatch(address)):
            raise FormatError("an address on the hub has the form hf://[models/]owner/repo[@revision]/file")
        revision = parts["revision"] and unquote(parts["revision"])
        return cls(parts["kind"] or "model", parts["repository"], revision, parts["file"])

    def download(self, sibling: str | None = None) -> Path:
        """The cached copy of this file, or of another with a path relative to it."""
        try:
            from huggingface_hub import hf_hub_download
        except ImportError:
            raise FormatError("that needs Lahar's `hub` extra, or `pip install huggingface_hub`") from None
        file = self.file if sibling is None else str(PurePosixPath(self.file).parent / sibling)
        try:
            return Path(hf_hub_download(self.repository, file, repo_type=self.kind, revision=self.revision))
        except Exception as error:  # Its errors come from several libraries, and differ between its versions.
            raise FormatError(f"the hub did not give {file!r}: {error.__cause__ or error}") from error
