"""Turns a graph that Dynamo has captured into a function that runs on the device."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch._inductor.config
from torch._dynamo.exc import TorchDynamoException
from torch._functorch.aot_autograd import aot_module_simplified
from torch._guards import TracingContext
from torch._subclasses import FakeTensor
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import DimDynamic
from torch.fx.passes.runtime_assert import insert_deferred_runtime_asserts

from lahar._torch.gradients import Gradients
from lahar._torch.options import Options
from lahar._torch.overlap import overlap
from lahar._torch.partition import Partition
from lahar.graphs.collector import collecting_seldom
from lahar.graphs.errors import GraphError, InputError, LaharError, UnsupportedError
from lahar.graphs.formats.aten.data_sizes import measurements_kept
from lahar.graphs.formats.aten.decompositions import decompositions, is_random
from lahar.graphs.formats.aten.operators.images.upsampling import upsamplings_kept_whole
from lahar.graphs.formats.aten.operators.indexing.strides import check_functionalizable, reads_storage


class Compiled:
    """One of Dynamo's graphs. Where the device cannot take a call at all, that graph itself runs in PyTorch."""

    def __init__(
        self, module: GraphModule, examples: Sequence[Any], options: Options, warn: Callable[[str], None]
    ) -> None:
        self._eager, self._options, self._warn = module.forward, options, warn
        self._written: set[int] = set()
        self._reads_storage = self._draws = False
        self._gradients = Gradients(module.graph)
        self._function: Callable[..., Any] | None = None
        reasons: list[str] = []
        try:
            self._function = self._compile(module, examples, reasons)
        except TorchDynamoException:
            raise
        except Exception as error:  # Tracing a decomposition can raise anything.
            reasons.append(str(error) if isinstance(error, LaharError) else f"a graph that fails to trace: {error!r}")
        if reasons:
            self._fall_back("; ".join(dict.fromkeys(reasons)))

    def __call__(self, *arguments: Any) -> Any:
        if not (function := self._function):
            return self._eager(*arguments)
        if reason := self._reason_to_fall_back(arguments):
            self._fall_back(reason)
            return self._eager(*arguments)
        generator = torch.get_rng_state() if self._draws else None
        try:
            results = function(*arguments)
        except (UnsupportedError, GraphError, InputError) as error:
            if not self._options.fallback:
                raise
            failure = error
        else:
            return self._gradients.refuse(results, arguments, self._written)
        if generator is not None:
            torch.set_rng_state(generator)
        # No input has been written yet. If the call is at fault, as with an index out of range, PyTorch says so itself.
        results = self._eager(*arguments)
        self._function = self._function if isinstance(failure, InputError) else None
        self._warn(f"a graph that fails on the device: {failure}")
        return results

    def _reason_to_fall_back(self, arguments: Sequence[Any]) -> str | None:
        if self._options.engine.is_forked_copy:
            return "a call in a forked process. Start processes with the 'spawn' method to use the device in them"
        if torch.autograd.forward_ad._current_level >= 0:
            return "a call under forward-mode differentiation"
        if self._written and overlap(arguments, self._written):
            return "a call that writes to an input which shares memory with another"
        if self._reads_storage and any(torch.is_tensor(x) and x.storage_offset() for x in arguments):
            return "as_strided, in a call with an input that is a view into the middle of another tensor"
        return None

    def _fall_back(self, reason: str) -> None:
        if not self._options.fallback:
            raise UnsupportedError(f"with fallback off, Lahar cannot run {reason}")
        self._warn(reason)

    @collecting_seldom()
    def _compile(self, module: GraphModule, examples: Sequence[Any], reasons: list[str]) -> Callable[..., Any]:
        """Adds to `reasons` why each operator that falls back does."""
        check_functionalizable(module.graph.nodes)
        context, inputs = TracingContext.get(), len(examples)
        is_parameter = [isinstance(x, torch.nn.Parameter) for x in examples]

        def partition(aten_graph: GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
            if (shapes := context.fake_mode.shape_env).deferred_runtime_asserts:
                # Tracing into ATen may assume more about sizes that depend on data, and a back end must check that.
                insert_deferred_runtime_asserts(aten_graph, shapes, "lahar")
            metadata, nodes = context.fw_metadata, aten_graph.graph.find_nodes(op="placeholder")
            self._written = {place for place, x in enumerate(metadata.input_info) if x.mutates_data}
            self._reads_storage = any(map(reads_storage, aten_graph.graph.nodes))
            self._draws = any(is_random(node.target) for node in aten_graph.graph.nodes)
            # A tensor subclass arrives as several inputs, so their places then differ from the examples'.
            static = {
                nodes[place]: len(nodes) == inputs and is_parameter[place] for place in metadata.static_input_indices
            }
            parameters = {node for node in static if static[node]}
            partitioned = Partition(aten_graph, self._options, parameters, static.keys() - parameters)
            reasons.extend(partitioned.fallbacks)
            return _boxed(partitioned.function)

        fakes = [_stand_in(x, context) for x in examples]
        table = decompositions(keep_random=True)
        # Without `fallback_random`, a draw that nothing reads is dropped, and those after it differ from eager's.
        with upsamplings_kept_whole(), measurements_kept(), torch._inductor.config.patch(fallback_random=True):
            compiled: Callable[..., Any] = aot_module_simplified(
                module, fakes, partition, decompositions=table, keep_inference_input_mutations=True
            )
        return compiled


def _boxed(function: Callable[..., Any]) -> Callable[..., Any]:
    """AOTAutograd passes the arguments as one list."""

    def call(arguments: list[Any]) -> Any:
        return function(*arguments)

    call._boxed_call = True  # type: ignore[attr-defined]
    return call


def _stand_in(example: Any, context: Any) -> Any:
    """Returns a fake tensor with no gradient and no shared memory, so the graph is for inference at any offset."""
    if not torch.is_tensor(example):
        return example
    fake_mode = context.fake_mode
    is_plain = type(example) in (torch.Tensor, torch.nn.Parameter) and example.layout == torch.strided
    is_plain = is_plain and not example.is_complex()
    if is_plain and example.ndim and _is_static(context.tensor_to_context.get(example)):
        # Most inputs are weights, and `from_tensor` takes over a millisecond for each.
        empty = torch.empty_strided(example.shape, example.stride(), dtype=example.dtype, device="meta")
        return FakeTensor(fake_mode, empty, example.device)
    fake = fake_mode.from_tensor(example)
    if getattr(fake, "item_memo", None) is not None:  # It stands for a Python float, and knows that float's symbol.
        return fake
    with fake_mode:
        if is_plain:
            return torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device=fake.device)
        return fake.detach()


def _is_static(policy: Any) -> bool:
    """Whether Dynamo's symbolic context for a tensor makes no symbol of any of its sizes or strides."""
    return (
        policy is not None
        and set(policy.dynamic_sizes) == {DimDynamic.STATIC}
        and set(policy.dynamic_strides) <= {DimDynamic.STATIC, DimDynamic.INFER_STRIDE}
    )
