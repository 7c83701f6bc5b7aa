"""Loads a graph from wherever it is, telling the format by its content."""

from __future__ import annotations

import mmap
import os
import re
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from lahar.graphs import lahar_file
from lahar.graphs.errors import FormatError
from lahar.graphs.graph import Graph

if TYPE_CHECKING:
    from onnx import ModelProto

LARGEST_ONNX = 1 << 31

_MISTAKES = {
    rb"\Z": "it is empty",
    rb"version https://git-lfs": "it is a Git LFS pointer, not the model. Run `git lfs pull`",
    rb"(\xef\xbb\xbf)?\s*<[!?a-zA-Z]": "it is an HTML page, not the model. Download the raw file",
    rb"PK\x03\x04|\x80[\x02-\x05]": "it is a zip archive or a pickle, such as a PyTorch checkpoint. Export it to ONNX",
    rb'.{4}\0{4}\{"': "it is a safetensors file, which has weights but no graph",
    rb"GGUF|\x89HDF|.{4}(TFL3|ORTM)": "it is a GGUF, Keras, TensorFlow Lite or ORT model. Convert it to ONNX",
    rb"\x1f\x8b": "it is compressed with gzip. Unpack it",
}


def load(source: str | os.PathLike[str] | bytes | ModelProto) -> Graph:
    """A graph from an ONNX or `.lahar` model: a path, its bytes, an `onnx.ModelProto`, or `hf://owner/repo/file`."""
    label = repr(os.fspath(source)) if isinstance(source, str | os.PathLike) else "the model"
    try:
        if isinstance(source, bytes | bytearray | memoryview):
            return _read(bytes(source), None)
        if isinstance(source, str) and source.startswith("hf://"):
            return _from_hub(source)
        if isinstance(source, str) and source.startswith(("http://", "https://")):
            raise FormatError("download it first or, if it is on Hugging Face, give it as hf://owner/repo/file")
        if isinstance(source, str | os.PathLike):
            return _from_file(Path(source), partial(_beside, Path(source)))
        from onnx import ModelProto

        from lahar.graphs.onnx_reader import read_onnx

        if not isinstance(source, ModelProto):
            raise FormatError(f"a {type(source).__name__} is not a path, bytes or an onnx.ModelProto")
        return read_onnx(source, None)
    except (FormatError, OSError, ValueError) as error:
        raise FormatError(f"cannot load {label}: {error}") from error.__cause__


def _from_file(path: Path, locate: Callable[[str], Path]) -> Graph:
    with path.open("rb") as file:
        empty = not os.fstat(file.fileno()).st_size
        return _read(b"" if empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), locate)


def _read(data: bytes | mmap.mmap, locate: Callable[[str], Path] | None) -> Graph:
    for pattern, cause in _MISTAKES.items():
        if re.match(pattern, data[:256], re.DOTALL):
            raise FormatError(cause)
    if lahar_file.resembles(data[:16]):
        return lahar_file.read(memoryview(data))
    if len(data) > LARGEST_ONNX:
        raise FormatError("it is no .lahar file, and past the 2 GiB that an ONNX file can have")
    from lahar.graphs.onnx_reader import read_onnx

    return read_onnx(data[:], locate)


def _beside(model: Path, location: str) -> Path:
    """A link must stay in the model's folder, or lead where the model's own link does, as in the hub's cache."""
    path = Path(os.path.realpath(model.parent / location))
    if not path.is_relative_to(model.parent.resolve()) and path.parent != model.resolve().parent:
        raise FormatError(f"its external data {location!r} is a link that leads outside the model's folder")
    return path


def _from_hub(address: str) -> Graph:
    if not (parts := re.fullmatch(r"hf://([^/]+/[^/@]+)(?:@([^/]+))?/(.+)", address)):
        raise FormatError("an address on the hub has the form hf://owner/repo/file or hf://owner/repo@revision/file")
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise FormatError("that needs Lahar's `hub` extra, or `pip install huggingface_hub`") from None
    repository, revision, name = parts.groups()

    @cache
    def fetch(location: str) -> Path:
        try:
            return Path(hf_hub_download(repository, str(PurePosixPath(name).parent / location), revision=revision))
        except Exception as error:  # Its errors come from several libraries, and differ between its versions.
            raise FormatError(f"the hub did not give {location!r}: {error.__cause__ or error}") from error

    return _from_file(fetch(PurePosixPath(name).name), fetch)
