"""Reads a session's model, and fails with onnxruntime's errors."""

import os

from lahar.graphs.errors import FormatError
from lahar.graphs.formats.loading import read_model
from lahar.graphs.formats.model_file import ModelFile
from lahar.ort._errors import InvalidProtobuf, NoSuchFile
from lahar.ort._options import FOLDER_ENTRY, SessionOptions


def read_session_model(source: str | bytes, options: SessionOptions, allow_kernels: bool) -> ModelFile:
    """`source` is a path, an address on the hub, or the model's bytes."""
    operators = options._operators or None  # Even an empty mapping is checked, which imports the tracer.
    try:
        if options._external_initializers or options._external_files or FOLDER_ENTRY in options._entries:
            from lahar.ort._external_data import with_external_data  # It imports onnx.

            return read_model(with_external_data(source, options), operators, allow_kernels)
        return read_model(source, operators, allow_kernels)
    except (FormatError, OSError, ValueError) as error:
        absent = isinstance(source, str) and not os.path.exists(source)
        raise (NoSuchFile if absent else InvalidProtobuf)(str(error)) from error.__cause__
