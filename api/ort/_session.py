"""`InferenceSession`: a runner behind onnxruntime's methods."""

import os
import threading
import warnings
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import CancelledError, Future
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, TypeAlias

from lahar._runner import Runner
from lahar._signature import output_types
from lahar.graphs.errors import FormatError, InputError, LaharError
from lahar.graphs.formats.loading import read_model
from lahar.graphs.ir.layers import TensorType, container_of
from lahar.graphs.model.graph import Graph
from lahar.ort._binding import IOBinding
from lahar.ort._options import RunOptions, SessionOptions
from lahar.ort._overrides import overridden, with_fed
from lahar.ort._values import OrtValue, type_name
from lahar.ort.capi.onnxruntime_pybind11_state import Fail, InvalidProtobuf, NoSuchFile
from lahar.scheduler.runtime.request import Outputs

PROVIDER = "CPUExecutionProvider"

Providers: TypeAlias = Sequence[str | tuple[str, Mapping[str, Any]]] | None

VARIANTS = 4
"""A session keeps a runner for each of so many sets of initializers that are overridden."""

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
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **options: object,
    ) -> None:
        if not isinstance(path_or_bytes, str | os.PathLike | bytes):
            raise InputError(f"a session needs a path or bytes, but this is a {type(path_or_bytes).__name__}")
        self._sess_options = sess_options if isinstance(sess_options, SessionOptions) else SessionOptions()
        if self._sess_options.enable_profiling or self._sess_options.optimized_model_filepath:
            warnings.warn("Lahar writes neither onnxruntime's profile nor its optimized model", stacklevel=2)
        # Libraries read these two of onnxruntime's private attributes.
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        try:
            self._file = read_model(path_or_bytes, self._sess_options._operators, bool(options.get("allow_kernels")))
        except FormatError as error:
            absent = self._model_path is not None and not os.path.exists(self._model_path)
            raise (NoSuchFile if absent else InvalidProtobuf)(*error.args) from error.__cause__
        self._graph = overridden(self._file, self._sess_options)
        self._outputs = output_types(self._graph)
        self.set_providers(providers, provider_options)

    def set_providers(
        self, providers: Providers = None, provider_options: Sequence[Mapping[str, Any]] | None = None
    ) -> None:
        """Of a provider's options, Lahar has `lahar_device` and `lahar_precision`. It ignores the others."""
        listed = [provider_options] if isinstance(provider_options, Mapping) else provider_options
        given = _providers(providers or (), listed or ())
        if absent := [name for name in given if name != PROVIDER]:
            warnings.warn(f"Lahar has no {absent[0]}. Its {PROVIDER} runs on the best device.", stacklevel=3)
        options = {key: str(value) for key, value in given.get(PROVIDER, {}).items()}
        self._runner, self._provider_options = _load(self._graph, options), options
        self._variants: dict[frozenset[str], Runner] = {}

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: object = None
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
        run = _watched(runner.submit(feeds), run_options)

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

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        bound = {name: iobinding._outputs[name] for name in self._checked(iobinding._outputs)}
        keep = [name for name, x in bound.items() if isinstance(x, str) and not container_of(self._outputs[name])]
        into = {
            n: x._feed(self._runner) for n, x in bound.items() if isinstance(x, OrtValue) and x.device_name() != "cpu"
        }
        outputs = self._run(iobinding._inputs, run_options, keep=keep, into=into)
        for name, value in bound.items():
            if isinstance(value, OrtValue) and name not in into:
                value.update_inplace(outputs[name])
        iobinding._results = [
            OrtValue(outputs[n], x, self._runner) if isinstance(x, str) else x for n, x in bound.items()
        ]

    def get_inputs(self) -> list[NodeArg]:
        return [_node_arg(name, declared) for name, declared in self._graph.inputs.items()]

    def get_outputs(self) -> list[NodeArg]:
        return [_node_arg(name, self._outputs[name]) for name in self._file.output_names]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [_node_arg(name, declared) for name, declared in self._file.overridable.items()]

    def get_providers(self) -> list[str]:
        return [PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {PROVIDER: dict(self._provider_options)}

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

    def disable_fallback(self) -> None:
        """There is no other provider to fall back to."""

    def enable_fallback(self) -> None:
        """There is no other provider to fall back to."""

    def _checked(self, names: Collection[str]) -> list[str]:
        if unknown := [name for name in names if name not in self._outputs]:
            raise InputError(f"there is no output {unknown[0]!r}. The outputs are {list(self._outputs)}.")
        return list(names)

    def _run(self, given: Mapping[str, Any], options: object, **placing: Any) -> Outputs:
        runner, feeds = self._prepared(given)
        if not isinstance(options, RunOptions):
            return runner.run(feeds, **placing)
        if options.terminate:
            raise Fail(_TERMINATED)
        return _result(_watched(runner.submit(feeds, **placing), options))

    def _prepared(self, given: Mapping[str, Any]) -> tuple[Runner, Mapping[str, Any]]:
        """An initializer is folded into its layers, so feeding one takes another graph."""
        runner = self._runner
        if not isinstance(given, Mapping):
            return runner, given
        if fed := frozenset(self._file.overridable.keys() & given):
            variants = self._variants
            runner = variants.get(fed) or _load(
                with_fed(self._graph, self._file.overridable, fed), self._provider_options
            )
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


def _watched(run: Future[Outputs], options: RunOptions | None) -> Future[Outputs]:
    if options:
        options._watch(run)
    return run


def _result(run: Future[Outputs]) -> Outputs:
    try:
        return run.result()
    except CancelledError:
        raise Fail(_TERMINATED) from None
    finally:
        run.cancel()  # On Ctrl-C.


def _in_order(outputs: Outputs, names: list[str]) -> list[Any]:
    """An output that is named twice is given as two arrays."""
    return [deepcopy(outputs[name]) if name in names[:place] else outputs[name] for place, name in enumerate(names)]


def _providers(providers: Sequence[object], options: Sequence[Mapping[str, Any]]) -> dict[str, Mapping[str, Any]]:
    found: dict[str, Mapping[str, Any]] = {}
    for place, provider in enumerate([providers] if isinstance(providers, str) else providers):
        match provider:
            case str(name):
                found[name] = (options[place] if place < len(options) else None) or {}
            case (str(name), Mapping() as own):
                found[name] = own
            case _:
                raise InputError(f"a provider is a name, or a name and a dict of options, but this is {provider!r}")
    return found


def _node_arg(name: str, declared: TensorType) -> NodeArg:
    return NodeArg(name, type_name(declared), [] if container_of(declared) else list(declared.shape or ()))
