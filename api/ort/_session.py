"""`InferenceSession`: a runner behind onnxruntime's methods."""

import os
import threading
import warnings
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import CancelledError, Future
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from lahar._runner import Runner
from lahar._signature import output_types
from lahar.graphs.errors import InputError, LaharError
from lahar.graphs.ir.layers import OptionalType, TensorType, container_of
from lahar.graphs.model.graph import Graph
from lahar.ort._binding import Binding, IOBinding
from lahar.ort._devices import PROVIDER, OrtAllocatorType, OrtEpDevice, OrtMemoryInfo, OrtMemType
from lahar.ort._errors import InputRuntimeError, InputTypeError, InputValueError, ModelLoadCanceled
from lahar.ort._loading import read_session_model
from lahar.ort._options import RunOptions, SessionOptions, own_options
from lahar.ort._overrides import overridden, with_fed
from lahar.ort._providers import ProviderOptions, Providers, options_in_effect
from lahar.ort._unsupported import NO_PROVIDERS, NO_VALUE_VECTORS, unsupported
from lahar.ort._values import OrtValue, type_name
from lahar.scheduler.runtime.feeds import Outputs

VARIANTS = 4
"""A session keeps a runner for each of so many sets of initializers that are overridden."""

_KEYWORDS = {"allow_kernels", "disabled_optimizers", "enable_fallback", "read_config_from_model"}
"""Lahar's own, and three that tune onnxruntime."""

_TERMINATED = "the run was ended, since `terminate` is set in its options"

_runners: weakref.WeakKeyDictionary[Runner, str] = weakref.WeakKeyDictionary()
"""Those of the live sessions, and the devices that they asked for. An engine ends with the last of its runners."""
_opening = threading.Lock()


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class InferenceSession:
    """A model on the best device. Any number of threads may run it, and it is freed when Python collects it."""

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: SessionOptions | None = None,
        providers: Providers = None,
        provider_options: ProviderOptions = None,
        **options: object,
    ) -> None:
        if not isinstance(path_or_bytes, str | os.PathLike | bytes):
            raise InputTypeError(f"a session needs a path or bytes, but this is a {type(path_or_bytes).__name__}")
        if unknown := options.keys() - _KEYWORDS:
            warnings.warn(
                f"a session has no option {min(unknown)!r}. Lahar's device and precision are provider options.",
                stacklevel=2,
            )
        self._sess_options = settings = own_options(sess_options, SessionOptions) or SessionOptions()
        if settings._asks_for_files:
            warnings.warn("Lahar writes neither onnxruntime's profile nor its optimized model", stacklevel=2)
        source = path_or_bytes if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        self._model_path = None if isinstance(source, bytes) else source
        self._model_bytes = source if isinstance(source, bytes) else None
        file = read_session_model(source, settings, bool(options.get("allow_kernels")))
        if settings._cancelled:
            raise ModelLoadCanceled("the load was cancelled by the flag in its options")
        self._graph = overridden(file, settings)
        self._file = replace(file, graph=self._graph)  # This frees the weights that were replaced.
        self._required = {name for name, x in self._graph.inputs.items() if not isinstance(x, OptionalType)}
        self.set_providers(providers, provider_options)

    def set_providers(self, providers: Providers = None, provider_options: ProviderOptions = None) -> None:
        """Loads the model anew. These options take precedence over those of `SessionOptions.add_provider`."""
        options = options_in_effect(self._sess_options._providers) | options_in_effect(providers, provider_options)
        if self._sess_options._entries.get("session.disable_cpu_ep_fallback") == "1":
            options.setdefault("lahar_device", "vulkan")
        self._runner, self._options = _load(self._graph, options), options
        self._variants: dict[frozenset[str], Runner] = {}

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        """The outputs that are named, or else all of them, in order."""
        names = self._checked(output_names or self._file.output_names)
        return _in_order(self._run(input_feed, run_options), names)

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """`callback` gets the outputs, `user_data` and an error's text, in a thread of its own."""
        names = self._checked(output_names or self._file.output_names)
        runner, feeds = self._prepared(input_feed)
        run = _submit(runner, feeds, own_options(run_options, RunOptions))

        def report() -> None:
            try:
                results, problem = _in_order(_result(run), names), ""
            except LaharError as error:
                results, problem = [], str(error)
            callback(results, user_data, problem)

        run.add_done_callback(lambda _: threading.Thread(target=report, daemon=False).start())

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return [OrtValue(x) for x in self.run(output_names, input_dict_ort_values, run_options)]

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: Binding, run_options: RunOptions | None = None) -> None:
        if not isinstance(iobinding, Binding):
            raise InputTypeError(f"this needs a binding from this session's io_binding(), not a {type(iobinding)}")
        run_options = own_options(run_options, RunOptions)
        try:
            if not (names := self._checked(iobinding._outputs)):
                raise InputError("no output is bound")
            keep, into = iobinding._placement(runner := self._runner, self._outputs)
            results = self._run(iobinding._inputs, run_options, keep=keep, into=into)
        except InputError as error:
            raise InputRuntimeError(*error.args) from error
        iobinding._deliver({name: results[name] for name in names if name not in into}, runner)

    create_ortvalue_from_shape_and_type = staticmethod(OrtValue.ortvalue_from_shape_and_type)

    def get_inputs(self) -> list[NodeArg]:
        return [_node_arg(name, declared) for name, declared in self._graph.inputs.items()]

    def get_outputs(self) -> list[NodeArg]:
        return [_node_arg(name, self._outputs[name]) for name in self._file.output_names]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [_node_arg(name, declared) for name, declared in self._file.overridable.items()]

    def get_input_memory_infos(self) -> list[OrtMemoryInfo]:
        return [_cpu_memory() for _ in self._graph.inputs]

    def get_output_memory_infos(self) -> list[OrtMemoryInfo]:
        return [_cpu_memory() for _ in self._file.output_names]

    def get_input_epdevices(self) -> list[OrtEpDevice]:
        return [OrtEpDevice() for _ in self._graph.inputs]

    def get_providers(self) -> list[str]:
        return [PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {PROVIDER: dict(self._options)}

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_modelmeta(self) -> ModelMetadata:
        file = self._file
        return ModelMetadata(
            file.producer_name,
            file.graph_name,
            file.domain,
            file.description,
            file.graph_description,
            file.version,
            dict(file.graph.metadata),
        )

    def end_profiling(self) -> str:
        """No profile was written, so it has no name."""
        return ""

    def get_profiling_start_time_ns(self) -> int:
        """No profile was begun, for which onnxruntime gives 0."""
        return 0

    def get_tuning_results(self) -> list[object]:
        """onnxruntime's CPU provider has none either."""
        return []

    def disable_fallback(self) -> None:
        """There is no other provider to fall back to."""

    def enable_fallback(self) -> None:
        """There is no other provider to fall back to."""

    set_tuning_results = set_ep_dynamic_options = unsupported(NO_PROVIDERS)
    get_provider_graph_assignment_info = release_captured_graph = unsupported(NO_PROVIDERS)
    run_with_ortvaluevector = unsupported(NO_VALUE_VECTORS)

    # Libraries read these private attributes of onnxruntime's, and `_model_path`, `_model_bytes` and `_sess_options`.
    _providers, _provider_options = property(get_providers), property(get_provider_options)
    _inputs_meta, _outputs_meta = property(get_inputs), property(get_outputs)

    @property
    def _sess(self) -> Self:
        """onnxruntime's native session, which SessionIOBinding takes."""
        return self

    @cached_property
    def _outputs(self) -> dict[str, TensorType]:
        """Inferring what the file leaves out takes a trace, which a caller who only runs the model is spared."""
        return output_types(self._graph)

    def _checked(self, names: Collection[str]) -> list[str]:
        if unknown := [name for name in names if name not in self._graph.outputs]:
            raise InputError(f"there is no output {unknown[0]!r}. The outputs are {list(self._graph.outputs)}.")
        return list(names)

    def _run(self, given: Mapping[str, Any], options: object, **placing: Any) -> Outputs:
        runner, feeds = self._prepared(given)
        if options is None:
            return runner.run(feeds, **placing)
        return _result(_submit(runner, feeds, own_options(options, RunOptions), **placing))

    def _prepared(self, given: Mapping[str, Any]) -> tuple[Runner, Mapping[str, Any]]:
        """Returns the runner and its feeds. An initializer is a constant, so feeding one takes another graph."""
        runner = self._runner
        if not isinstance(given, Mapping):
            return runner, given
        if not given.keys() >= self._required:
            missing = next(name for name in self._graph.inputs if name in self._required and name not in given)
            raise InputValueError(f"input {missing!r} is missing from input feed {list(given)}")
        if fed := frozenset(self._file.overridable.keys() & given):
            variants = self._variants
            runner = variants.get(fed) or _load(with_fed(self._graph, self._file.overridable, fed), self._options)
            self._variants = dict([*variants.items(), (fed, runner)][-VARIANTS:])
        return runner, {name: x._feed(runner) if isinstance(x, OrtValue) else x for name, x in given.items()}


def _load(graph: Graph, options: Mapping[str, str]) -> Runner:
    device, precision = options.get("lahar_device", "auto"), options.get("lahar_precision", "fp32")
    with _opening:
        if other := next((runner for runner, asked in _runners.items() if asked == device), None):
            runner = other.load(graph, precision=precision)
        else:
            runner = Runner(graph, int(device) if device.isdecimal() else device, precision=precision)
        _runners[runner] = device
    return runner


def _submit(runner: Runner, feeds: Mapping[str, Any], options: RunOptions | None, **placing: Any) -> Future[Outputs]:
    """Starts a run that `terminate` can cancel. If that is set already, nothing runs."""
    if options and options.terminate:
        run = Future[Outputs]()
        run.cancel()
        return run
    run = runner.submit(feeds, **placing)
    if options:
        options._watch(run)
    return run


def _result(run: Future[Outputs]) -> Outputs:
    try:
        return run.result()
    except CancelledError:
        raise LaharError(_TERMINATED) from None
    finally:
        run.cancel()  # On Ctrl-C.


def _in_order(outputs: Outputs, names: list[str]) -> list[Any]:
    """An output that is named twice is given as two arrays."""
    return [deepcopy(outputs[name]) if name in names[:place] else outputs[name] for place, name in enumerate(names)]


def _cpu_memory() -> OrtMemoryInfo:
    return OrtMemoryInfo("Cpu", OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, OrtMemType.DEFAULT)


def _node_arg(name: str, declared: TensorType) -> NodeArg:
    return NodeArg(name, type_name(declared), [] if container_of(declared) else list(declared.shape or ()))
