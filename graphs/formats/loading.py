"""Loads a graph from wherever it is."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from lahar.graphs.cache import versioned
from lahar.graphs.cache.fingerprints import from_files
from lahar.graphs.collector import collecting_seldom
from lahar.graphs.errors import FormatError, UnsupportedError
from lahar.graphs.formats import hub, lahar_file
from lahar.graphs.formats.external_data import ExternalData, Locate, beside
from lahar.graphs.formats.model_file import ModelFile
from lahar.graphs.formats.onnx_cache import OnnxEntry
from lahar.graphs.ir.layers import first_kernel
from lahar.graphs.ir.storage.mapped_file import MappedFile, bytes_of, file_contents
from lahar.graphs.model.graph import Graph

if TYPE_CHECKING:
    from onnx import ModelProto
    from torch.export import ExportedProgram

    from lahar.graphs.model.expansion import Operators

    Source: TypeAlias = str | os.PathLike[str] | bytes | ModelProto | ExportedProgram

LARGEST_ONNX = 1 << 31

_MISTAKES = {
    rb"\Z": "it is empty",
    rb"version https://git-lfs": "it is a Git LFS pointer, not the model. Run `git lfs pull`",
    rb"(\xef\xbb\xbf)?\s*<(?!\w+\s*:)[!?a-zA-Z]": "it is an HTML page, not the model. Download the raw file",
    rb"PK\x03\x04|\x80[\x02-\x05]": "it is a zip archive or a pickle, such as a PyTorch checkpoint. Export it to ONNX "
    "or, for a .pt2 file that you trust, give torch.export.load(path)",
    rb'.{4}\0{4}\{"': "it is a safetensors file, which has weights but no graph",
    rb"GGUF|\x89HDF|.{4}TFL3": "it is a GGUF, Keras or TensorFlow Lite model. Convert it to ONNX",
    rb".{4}ORTM": "it is in onnxruntime's own .ort format. Use the .onnx file that it was converted from or, to save "
    "an optimized one, give optimized_model_filepath a name that ends in .onnx",
    rb"\x1f\x8b": "it is compressed with gzip. Unpack it",
}


def load(
    source: Source,
    *,
    operators: Operators | None = None,
    allow_kernels: bool = False,
) -> Graph:
    """A graph from an ONNX or `.lahar` model: a path, its bytes, an `onnx.ModelProto`, or `hf://owner/repo/file`.

    It also takes what `torch.export.export` returns.
    `operators` maps names such as "com.example.Rotate" to functions that build those layers with a `GraphBuilder`.
    A SPIR-V kernel is code, so a file that holds one loads only with `allow_kernels`.
    """
    return read_model(source, operators, allow_kernels).graph


@collecting_seldom()
def read_model(source: Source, operators: Operators | None = None, allow_kernels: bool = False) -> ModelFile:
    """As `load`, with what else the file says."""
    if operators is not None:
        from lahar.graphs.model import expansion

        operators = expansion.checked_operators(operators)
    model = _from_source(source, operators or ())
    if not allow_kernels and (layer := first_kernel(model.graph)):
        raise UnsupportedError(
            f"{layer} holds a SPIR-V kernel, which is code that would run on your device. "
            "If you trust the file, load it with allow_kernels=True, or --allow-kernels."
        )
    if operators:
        model = replace(model, graph=expansion.expand(model.graph, operators))
    if model.files:
        from_files.add(model.graph)
    return model


def _from_source(source: Source, replaced: Collection[str]) -> ModelFile:
    label = repr(os.fspath(source)) if isinstance(source, str | os.PathLike) else "the model"
    try:
        if isinstance(source, bytes | bytearray | memoryview):
            return _read(memoryview(bytes(source)), "", None, replaced)
        if isinstance(source, str) and source.startswith("hf://"):
            return _from_file(hub.download(source), partial(hub.download, source), replaced)
        if isinstance(source, str) and source.startswith(("http://", "https://")):
            raise FormatError("download it first or, if it is on Hugging Face, give it as hf://owner/repo/file")
        if isinstance(source, str) and re.fullmatch(r"[\w-]+/[\w-]+", source) and not Path(source).parent.exists():
            raise FormatError(f"there is no such file. For one in a repository on the hub, give hf://{source}/FILE")
        if isinstance(source, str | os.PathLike):
            return _from_file(Path(source), partial(beside, Path(source)), replaced)
        if (torch := sys.modules.get("torch")) and isinstance(source, torch.nn.Module):
            raise FormatError("it is a PyTorch module. Give torch.export.export(module, example_inputs) instead")
        if torch and isinstance(source, torch.export.ExportedProgram):
            from lahar.graphs.formats.aten.exported import read_exported

            return ModelFile(graph := read_exported(source), tuple(graph.outputs))
        from onnx import ModelProto

        from lahar.graphs.formats.onnx_reader import read_onnx

        if not isinstance(source, ModelProto):
            raise FormatError(
                f"a {type(source).__name__} is not a path, bytes, an onnx.ModelProto or an ExportedProgram"
            )
        return read_onnx(source, {}, ExternalData(None), replaced)
    except (FormatError, OSError, ValueError) as error:
        raise FormatError(f"cannot load {label}: {error}") from error.__cause__


def _from_file(path: Path, locate: Locate, replaced: Collection[str]) -> ModelFile:
    files = [path]

    def locate_and_note(location: str) -> Path:
        files.append(locate(location))
        return files[-1]

    model = _read(file_contents(path), path.suffix, locate_and_note, replaced)
    return replace(model, files=tuple(files))


def _read(data: memoryview, suffix: str, locate: Locate | None, replaced: Collection[str]) -> ModelFile:
    start = bytes_of(data[:256])
    for pattern, cause in _MISTAKES.items():
        if re.match(pattern, start, re.DOTALL):
            raise FormatError(cause)
    if lahar_file.resembles(start):
        graph = lahar_file.read(data)
        return ModelFile(graph, tuple(graph.outputs))
    if len(data) > LARGEST_ONNX:
        raise FormatError("it is no .lahar file, and past the 2 GiB that an ONNX file can have")
    if isinstance(data.obj, MappedFile):  # Exporters overwrite a file in place, so the graph gets a copy.
        data = data.obj.read_whole()
    external = ExternalData(locate)
    entry = OnnxEntry(data, suffix, external, replaced) if locate and versioned.is_on() else None
    if entry and (model := entry.read()):
        return model
    from lahar.graphs.formats.onnx_parsing import parse_model
    from lahar.graphs.formats.onnx_reader import read_onnx

    model = read_onnx(*parse_model(data, suffix), external, replaced)
    if entry:
        entry.keep(model)
    return model
