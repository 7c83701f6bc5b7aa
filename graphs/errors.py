"""The errors that reach Lahar's callers."""


class LaharError(Exception):
    """The base of every error that Lahar raises."""


class GraphError(LaharError):
    """The graph is wrong: a cycle, a value that nothing computes, or layers that do not fit together."""


class UnsupportedError(LaharError):
    """The graph is valid, but Lahar or this device cannot run it."""


class InputError(LaharError):
    """A feed or an option is missing, unknown or unfit."""


class FormatError(LaharError):
    """A file is absent, damaged or not a model."""


class OutOfMemoryError(LaharError):
    """The work cannot fit in the memory that it may use."""


class DeviceError(LaharError):
    """There is no such device, or its driver refused a call."""


class DeviceLostError(DeviceError):
    """The device has stopped. Its engine is of no more use, but a new engine may be opened."""


class DisposedError(LaharError):
    """The engine, model or tensor has been closed."""
