"""Parses ONNX's four encodings, told apart by content: binary protobuf, JSON, text protobuf and ONNX's own syntax."""

import re

import onnx
import onnx.parser
from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError

from lahar.graphs.errors import FormatError
from lahar.graphs.formats.onnx_weights import split_weights

_BLANK = rb"(?:\xef\xbb\xbf)?(?:\s|#[^\n]*+)*+"
"""A byte-order mark, white space and comments."""

_FIELDS = "|".join(field.name for field in onnx.ModelProto.DESCRIPTOR.fields).encode()


def parse_model(data: memoryview) -> tuple[onnx.ModelProto, dict[int, memoryview]]:
    """The model, and the raw data that was left out of it, by the initializers' places."""
    try:
        if re.match(_BLANK + rb"\{", data):
            return json_format.Parse(str(data, "utf-8-sig"), onnx.ModelProto()), {}
        if re.match(_BLANK + rb"(?:%s)\s*[:{<]" % _FIELDS, data):
            return text_format.Parse(str(data, "utf-8-sig"), onnx.ModelProto()), {}
        if re.match(_BLANK + rb"<\s*\w+\s*:", data):
            return onnx.parser.parse_model(str(data, "utf-8-sig")), {}
        rest, weights = split_weights(data)
        return onnx.ModelProto.FromString(rest), weights
    except DecodeError:
        raise FormatError(
            "it is cut short, damaged, or neither an ONNX nor a .lahar file; or its subgraphs nest over 30 deep"
        ) from None
    except (json_format.ParseError, text_format.ParseError, onnx.parser.ParseError, RuntimeError) as error:
        raise FormatError(f"it is text, but not an ONNX model: {str(error).splitlines()[0][:200]}") from None


def text(field: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8. Latin-1 is the usual cause, and decodes any bytes."""
    return field if isinstance(field, str) else field.decode("latin-1")
