"""Parses an ONNX model's bytes. As in `onnx.load`, they are binary unless the file's suffix names a text format."""

import onnx
import onnx.parser
from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError

from lahar.graphs.errors import FormatError
from lahar.graphs.formats.onnx_weights import split_weights

IR_VERSION_TAG = b"\x08"
"""A binary model starts with this byte, whatever its file is called."""


def parse_model(data: memoryview, suffix: str) -> tuple[onnx.ModelProto, dict[int, memoryview]]:
    """Returns the model, and the raw data that was left out of it, by the initializers' places."""
    form = onnx.serialization.registry.get_format_from_file_extension(suffix.lower()) or "protobuf"
    try:
        if form != "protobuf" and data[:1] != IR_VERSION_TAG:
            return onnx.load_model_from_string(str(data, "utf-8-sig"), form), {}
        rest, weights = split_weights(data)
        return onnx.ModelProto.FromString(rest), weights
    except DecodeError:
        raise FormatError(
            "it is cut short, damaged, or neither an ONNX nor a .lahar file; or its subgraphs nest over 30 deep. "
            "ONNX as text must be in a file that is named .json, .textproto or .onnxtxt"
        ) from None
    except (json_format.ParseError, text_format.ParseError, onnx.parser.ParseError, RuntimeError) as error:
        raise FormatError(f"it is text, but not an ONNX model: {str(error).splitlines()[0][:200]}") from None


def text(field: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8. Escaping the odd ones keeps different names different."""
    return field if isinstance(field, str) else field.decode(errors="backslashreplace")
