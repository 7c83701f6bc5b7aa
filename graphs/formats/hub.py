"""Downloads a model, and its external data, from an `hf://` address."""

from pathlib import Path, PurePosixPath

from lahar.graphs.errors import FormatError


def download(address: str, sibling: str | None = None) -> Path:
    """Returns the cached copy of the file at an address, or of another file with a path relative to that one."""
    try:
        from huggingface_hub import hf_hub_download, parse_hf_uri
    except ImportError:
        raise FormatError("that needs Lahar's `hub` extra, or `pip install --upgrade huggingface_hub`") from None
    uri = parse_hf_uri(address)
    if uri.type == "bucket" or not uri.path_in_repo:
        raise FormatError("an address on the hub has the form hf://[models/]owner/repo[@revision]/file")
    file = uri.path_in_repo if sibling is None else str(PurePosixPath(uri.path_in_repo).parent / sibling)
    try:
        return Path(hf_hub_download(uri.id, file, repo_type=uri.type, revision=uri.revision))
    except Exception as error:  # Its errors come from several libraries, and differ between its versions.
        raise FormatError(f"the hub did not give {file!r}: {error.__cause__ or error}") from error
