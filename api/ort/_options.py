"""The options of a session and of a run."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, TypeVar

from lahar.graphs.errors import UnsupportedError
from lahar.ort._devices import OrtEpDevice, OrtExecutionProviderDevicePolicy
from lahar.ort._errors import InputRuntimeError, InputTypeError, InputValueError
from lahar.ort._providers import OWN_OPTIONS
from lahar.ort._unsupported import NO_ADAPTERS, NO_COMPILED_MODELS, NO_PROVIDERS, unsupported
from lahar.ort._values import OrtValue

FOLDER_ENTRY = "session.model_external_initializers_file_folder_path"

T = TypeVar("T")

_WRITING_ENTRIES = "ep.context_enable", "session.enable_profiling", "session.optimized_model_filepath"


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True)
class SessionOptions:
    """The fields tune onnxruntime's own threads, arenas, passes and logs, so a session accepts them and needs none."""

    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    intra_op_num_threads: int = 0
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    optimized_model_filepath: str = ""
    profile_file_prefix: str = "onnxruntime_profile_"
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)
    _sizes: dict[str, int] = field(default_factory=dict, init=False, repr=False)
    _denoted_sizes: dict[str, int] = field(default_factory=dict, init=False, repr=False)
    _initializers: dict[str, OrtValue] = field(default_factory=dict, init=False, repr=False)
    _external_initializers: dict[str, OrtValue] = field(default_factory=dict, init=False, repr=False)
    _external_files: dict[str, memoryview] = field(default_factory=dict, init=False, repr=False)
    _operators: dict[str, Callable[..., Any]] = field(default_factory=dict, init=False, repr=False)
    _providers: list[tuple[str, Mapping[str, Any]]] = field(default_factory=list, init=False, repr=False)
    _policy: OrtExecutionProviderDevicePolicy | None = field(default=None, init=False, repr=False)
    _cancelled: bool = field(default=False, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Most entries tune onnxruntime's speed, or allow it to approximate. The others are honoured or refused."""
        if key == "session.gqa_value_layout" and value != "BNSH":
            raise UnsupportedError(f"Lahar keeps a value cache in the model's own layout, so {key} must be 'BNSH'")
        if (key, value) == ("session.set_denormal_as_zero", "1"):
            warnings.warn("in Lahar, it is the device that decides whether denormals become zero", stacklevel=2)
        self._entries[_onnxruntimes(key)] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._sizes[name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self._denoted_sizes[denotation.lower()] = size

    def add_initializer(self, name: str, value: OrtValue) -> None:
        """A session copies the value when it is made, in place of the model's weight of that name."""
        self._initializers[name] = _as_own(value)

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        """As `add_initializer`, for weights that the model must have and whose files need not exist."""
        if len(names) != len(values):
            raise InputRuntimeError(f"there are {len(names)} names for {len(values)} values")
        for name, value in zip(names, values, strict=True):
            self._external_initializers[name] = _as_own(value)

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        """Supplies the contents of the model's files of external data, by the names that the model has for them."""
        if not len(names) == len(buffers) == len(lengths):
            raise InputRuntimeError(f"there are {len(names)} names, {len(buffers)} buffers and {len(lengths)} lengths")
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            self._external_files[os.path.normpath(name)] = memoryview(buffer).cast("B")[:length]

    def add_provider(self, provider_name: str, provider_options: Mapping[str, Any]) -> None:
        self._providers.append((provider_name, dict(provider_options)))

    def add_provider_for_devices(self, ep_devices: Sequence[OrtEpDevice], provider_options: Mapping[str, Any]) -> None:
        for device in ep_devices:
            self.add_provider(device.ep_name, provider_options)

    def set_provider_selection_policy(self, policy: OrtExecutionProviderDevicePolicy) -> None:
        """There is one provider, so every policy selects it."""
        self._policy = policy

    def has_providers(self) -> bool:
        return bool(self._providers) or self._policy is not None

    def set_load_cancellation_flag(self, value: bool) -> None:
        """While it is set, a session that has read its model with these options raises ModelLoadCanceled."""
        self._cancelled = value

    set_provider_selection_policy_delegate = unsupported(NO_PROVIDERS)
    set_ep_context_data_read_func = clear_ep_context_data_read_func = unsupported(NO_COMPILED_MODELS)

    def register_operators(self, operators: Mapping[str, Callable[..., Any]]) -> None:
        """Lahar's own addition. It takes what `lahar.load` does as `operators`."""
        self._operators.update(operators)

    def register_custom_ops_library(self, path: str) -> None:
        raise UnsupportedError("Lahar cannot run onnxruntime's native operators. Define them with register_operators.")

    @property
    def _asks_for_files(self) -> bool:
        by_entry = any(self._entries.get(key, "") not in ("", "0") for key in _WRITING_ENTRIES)
        return by_entry or self.enable_profiling or bool(self.optimized_model_filepath)


class RunOptions:
    """Setting `terminate` ends the runs that have these options, and fails later ones until it is cleared."""

    __slots__ = (
        "_entries",
        "_runs",
        "_terminate",
        "log_severity_level",
        "log_verbosity_level",
        "logid",
        "only_execute_path_to_fetches",
    )

    def __init__(self) -> None:
        self.log_severity_level, self.log_verbosity_level, self.logid = -1, 0, ""
        self.only_execute_path_to_fetches = False
        self._entries: dict[str, str] = {}
        self._terminate, self._runs = False, set[Future[Any]]()

    @property
    def terminate(self) -> bool:
        return self._terminate

    @terminate.setter
    def terminate(self, terminate: bool) -> None:
        self._terminate = terminate
        for run in self._runs.copy() if terminate else ():
            run.cancel()

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[_onnxruntimes(key)] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    add_active_adapter = unsupported(NO_ADAPTERS)

    def _watch(self, run: Future[Any]) -> None:
        self._runs.add(run)
        run.add_done_callback(self._runs.discard)
        if self._terminate:
            run.cancel()


def own_options(options: object, kind: type[T]) -> T | None:
    """Checks that options are `lahar.ort`'s. onnxruntime's own cannot be asked for their initializers or entries."""
    if options is None or isinstance(options, kind):
        return options
    raise InputTypeError(
        f"Lahar cannot read the settings in a {type(options).__module__}.{type(options).__name__}. "
        f"Use lahar.ort.{kind.__name__}, or call lahar.ort.install() before anything imports onnxruntime."
    )


def _as_own(value: OrtValue) -> OrtValue:
    """onnxruntime's own OrtValue can be read as an array."""
    return value if isinstance(value, OrtValue) else OrtValue.ortvalue_from_numpy(value)


def _onnxruntimes(key: str) -> str:
    if key.lower().startswith("lahar"):
        raise InputValueError(f"{key!r} is no config entry. Give {' and '.join(OWN_OPTIONS)} as provider options.")
    return key


def _entry(entries: Mapping[str, str], key: str) -> str:
    if key not in entries:
        raise InputRuntimeError(f"the options have no entry {key!r}")
    return entries[key]
