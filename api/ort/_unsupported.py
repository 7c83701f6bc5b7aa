"""The parts of onnxruntime that Lahar lacks. Each can be imported and used in annotations, and raises when called."""

from collections.abc import Callable
from typing import NoReturn

from lahar.graphs.errors import UnsupportedError

NO_ADAPTERS = "Lahar has no LoRA adapters. Feed the adapter's weights as inputs, or merge them into the model."
NO_COMPILED_MODELS = "Lahar neither reads nor writes onnxruntime's compiled models and packages. Use the ONNX file."
NO_PROVIDERS = "Lahar has no execution providers to load, choose among or tune. Choose a device with lahar_device."
NO_SPARSE_TENSORS = "Lahar takes and gives only dense tensors."
NO_VALUE_VECTORS = "Lahar has no OrtValueVector. Use run_with_ort_values, which takes a dict and gives a list."


def unsupported(reason: str) -> Callable[..., NoReturn]:
    """Returns a function or method that raises UnsupportedError, whatever its arguments."""

    def refuse(*arguments: object, **options: object) -> NoReturn:
        raise UnsupportedError(reason)

    return refuse


class _UnsupportedClass(type):
    """The type of a class whose constructor and class methods all raise."""

    def __call__(cls, *arguments: object, **options: object) -> NoReturn:
        raise UnsupportedError(cls.__doc__)

    def __getattr__(cls, name: str) -> Callable[..., NoReturn]:
        if name.startswith("_"):
            raise AttributeError(name)
        return cls


STAND_INS: dict[str, type] = {
    name: _UnsupportedClass(name, (), {"__doc__": reason})
    for reason, names in {
        NO_ADAPTERS: "AdapterFormat LoraAdapter",
        NO_COMPILED_MODELS: "ModelCompiler ModelPackage ModelPackageComponentContext ModelPackageContext "
        "ModelPackageOptions ModelPackageWriteMode OrtCompileApiFlags OrtEpContextData OrtEpContextDataBuffer "
        "OrtExternalInitializerInfo",
        NO_PROVIDERS: "OrtEpAssignedNode OrtEpAssignedSubgraph OrtSyncStream register_execution_provider_library "
        "unregister_execution_provider_library",
        NO_SPARSE_TENSORS: "OrtSparseFormat SparseTensor",
        NO_VALUE_VECTORS: "OrtValueVector",
        "Lahar logs to Python's `lahar` logger. Add a handler to that.": "set_default_logger_callback",
    }.items()
    for name in names.split()
}
"""By their names in onnxruntime."""
