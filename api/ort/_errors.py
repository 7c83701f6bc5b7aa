"""The errors that callers of onnxruntime catch by a class that Lahar does not otherwise have."""

from lahar.graphs.errors import FormatError, InputError, LaharError


class InputValueError(InputError, ValueError):
    """Bad input for which onnxruntime raises ValueError."""


class InputTypeError(InputError, TypeError):
    """Bad input for which onnxruntime raises TypeError."""


class InputRuntimeError(InputError, RuntimeError):
    """Bad input for which onnxruntime raises RuntimeError."""


class NoSuchFile(FormatError):
    """The model's path leads to no file."""


class InvalidProtobuf(FormatError):
    """The file is damaged, or no model."""


class ModelLoadCanceled(LaharError):
    """The session's options had their cancellation flag set."""
