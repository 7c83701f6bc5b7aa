"""Puts into a model the external data that a session's options supply in place of files."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message

from lahar.graphs.errors import FormatError, InputError
from lahar.graphs.formats import lahar_file
from lahar.graphs.formats.external_data import beside
from lahar.ort._layout import as_dtype, size_in_bytes
from lahar.ort._options import FOLDER_ENTRY, SessionOptions


def with_external_data(source: str | bytes, options: SessionOptions) -> onnx.ModelProto | str | bytes:
    """Returns the ONNX model with all its external data inside it. A `.lahar` file has none."""
    if isinstance(source, str) and source.startswith("hf://"):
        if options._external_files or FOLDER_ENTRY in options._entries:
            raise InputError("a model on the hub takes its external data from there. Download it to supply your own.")
        return source
    data = source if isinstance(source, bytes) else Path(source).read_bytes()
    if lahar_file.resembles(data[:16]):
        return source
    try:
        model, unused = onnx.ModelProto.FromString(data), set(options._external_files)
    except DecodeError as error:
        raise FormatError(str(error)) from None
    for tensor in filter(onnx.external_data_helper.uses_external_data, _tensors(model)):
        info = onnx.external_data_helper.ExternalDataInfo(tensor)
        size, start = size_in_bytes(tensor.dims, as_dtype(tensor.data_type)), info.offset or 0
        if tensor.name in options._external_initializers:
            tensor.raw_data = bytes(size)  # The options' value takes its place later, once its type has been checked.
        else:
            tensor.raw_data = bytes(_file(info.location, source, options)[start : start + (info.length or size)][:size])
        tensor.data_location = onnx.TensorProto.DEFAULT
        unused.discard(os.path.normpath(info.location))
    if unused:
        raise InputError(f"the model keeps no external data in a file {min(unused)!r}")
    return model


def _file(location: str, source: str | bytes, options: SessionOptions) -> memoryview:
    if (supplied := options._external_files.get(os.path.normpath(location))) is not None:
        return supplied
    folder = options._entries.get(FOLDER_ENTRY)
    if not folder and isinstance(source, bytes):
        raise FormatError(f"the model needs the file {location!r}, so load it by its path")
    path = beside(Path(folder, "model.onnx") if folder else Path(os.fsdecode(source)), location)
    return np.memmap(path, mode="r").data if path.stat().st_size else memoryview(b"")


def _tensors(message: Message) -> Iterator[onnx.TensorProto]:
    """Yields every tensor in a message, at any depth."""
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for part in [value] if isinstance(value, Message) else value:
                yield from _tensors(part)
