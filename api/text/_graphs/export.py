"""Converts a checkpoint by tracing transformers' own code with `torch.export`, so its arithmetic is transformers'.

A decoder is traced with no cache. Its attention, which transformers lets a caller replace, becomes a
GroupQueryAttention layer that has one.
"""

import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any

import torch
import transformers
from torch.export import Dim
from torch.nn.utils import parametrize

import lahar
from lahar.graphs.errors import FormatError, LaharError, UnsupportedError
from lahar.graphs.model.graph import Graph
from lahar.text._graphs import torch_operators
from lahar.text._graphs.tidying import tidied
from lahar.text._repository import Repository

_TRACING = threading.Lock()
"""PyTorch keeps the state of a trace in globals."""

logger = logging.getLogger("lahar.progress")


def export(repository: Repository) -> Graph:
    with _TRACING, _quietly(), torch.no_grad():
        model = _load(repository)
        longest = _freeze_rope(model)
        _simplify(model)
        logger.info("%s: tracing its layers", repository.name)
        try:
            program = (_trace_decoder if repository.is_decoder else _trace_encoder)(model, longest)
            logger.info("%s: making its graph", repository.name)
            graph = lahar.load(program)
        except (LaharError, MemoryError):
            raise
        except Exception as error:  # Tracing can raise anything.
            raise UnsupportedError(f"PyTorch cannot trace it: {_first_line(error)}") from error
    (result,) = program.graph.output_node().args[0]
    return tidied(graph, int(result.meta["val"].shape[2]), {"context_length": str(longest)} if longest else {})


@contextmanager
def _quietly() -> Iterator[None]:
    """transformers would draw progress bars over Lahar's, and warn of a head that an encoder has no use for."""
    settings: Any = transformers.logging
    verbosity, had_bars = settings.get_verbosity(), settings.is_progress_bar_enabled()
    settings.set_verbosity_error()
    settings.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        settings.set_verbosity(verbosity)
        if had_bars:
            settings.enable_progress_bar()


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _load(repository: Repository) -> Any:
    """Naming the attention also overrides a config that names a kernel on the hub, which is code."""
    kind: Any = transformers.AutoModelForCausalLM if repository.is_decoder else transformers.AutoModel
    settings = {key: value for key, value in repository.json("config.json").items() if "attn_impl" not in key}
    try:
        config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
        model, report = kind.from_pretrained(
            repository.folder,
            config=config,
            dtype=torch.float32,
            attn_implementation="lahar" if repository.is_decoder else "eager",
            trust_remote_code=False,
            use_safetensors=True,
            local_files_only=True,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    except MemoryError:
        raise
    except Exception as error:  # Its errors come from several libraries.
        raise FormatError(f"transformers cannot load {repository.name!r}: {_first_line(error)}") from error
    unfit = [*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]
    if unfit := sorted(name for name in unfit if not name.startswith("pooler.")):  # Those would be left random.
        raise FormatError(f"the checkpoint of {repository.name!r} does not fit its config.json, as in {unfit[0]}")
    return model.eval()


def _freeze_rope(model: Any) -> int | None:
    """Two kinds of rope change their frequencies past some length, which no KV cache survives. Returns that length."""
    longest = None
    for module in model.modules():
        if (kind := getattr(module, "rope_type", None)) in ("dynamic", "longrope"):
            trained = module.config.rope_parameters["original_max_position_embeddings"] if kind == "longrope" else None
            longest, module.rope_type = trained or module.config.max_position_embeddings, "default"
    return longest


# Fewer layers and fewer bytes, for the same arithmetic


class _Widened(torch.nn.Module):  # type: ignore[misc]
    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.float()


def _simplify(model: Any) -> None:
    for weight in model.parameters():
        if weight.ndim == 2 and torch.equal(narrow := weight.bfloat16(), weight):  # As most checkpoints have them.
            weight.data = narrow
    for module in list(model.modules()):
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight.dtype == torch.bfloat16:
                parametrize.register_parametrization(module, name, _Widened(), unsafe=True)
        if parametrize.type_before_parametrizations(module) is torch.nn.Linear:
            module.forward = partial(_linear, module)
        elif type(module).__name__.endswith("RMSNorm"):
            _fuse_rms_norm(module)


def _linear(module: Any, x: torch.Tensor) -> torch.Tensor:
    product = torch_operators.linear(x, module.weight)
    return product if module.bias is None else product + module.bias


def _fuse_rms_norm(module: Any) -> None:
    """Each architecture has its own class, and some add 1 to the weight. So this tries what the module computes."""
    epsilon = getattr(module, "variance_epsilon", None) or module.eps
    x = torch.linspace(-1e-3, 3e-3, len(module.weight))  # So small that epsilon matters.
    for gain in (module.weight.data, module.weight + 1):
        if torch.allclose(module(x), torch.nn.functional.rms_norm(x, x.shape, gain, epsilon)):
            module.weight.data, module.forward = gain, lambda x: torch_operators.rms_norm(x, module.weight, epsilon)
            return


# Tracing


def _attention(
    module: Any, q: Any, k: Any, v: Any, mask: None, *, lahar_cache: Any, **options: Any
) -> tuple[Any, None]:
    """Takes (batch, heads, sequence, size), and gives (batch, sequence, heads, size), as transformers expects."""
    lengths, total, layers = lahar_cache
    operands, size = [x.transpose(1, 2).flatten(2) for x in (q, k, v)], q.shape[3]
    scale, window = options.get("scaling") or size**-0.5, options.get("sliding_window") or -1
    settings = next(layers), size, scale, window, options.get("softcap") or 0.0
    return torch_operators.cached_attention(*operands, lengths, total, *settings).unflatten(2, (-1, size)), None


transformers.AttentionInterface.register("lahar", _attention)


class _Traced(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model


class _Decoder(_Traced):
    def forward(self, input_ids: Any, attention_mask: Any) -> dict[str, Any]:
        new, ends = input_ids.shape[1], attention_mask.sum(1)
        positions = (ends - new).clamp(min=0)[:, None] + torch.arange(new)
        cache = (ends - 1).int(), torch.full((), attention_mask.shape[1], dtype=torch.int32), count()
        outputs = self.model(input_ids=input_ids, position_ids=positions, use_cache=False, lahar_cache=cache)
        return {"logits": outputs.logits}


class _Encoder(_Traced):
    def forward(self, input_ids: Any, attention_mask: Any, token_type_ids: Any = None) -> dict[str, Any]:
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask}
        inputs |= {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        return {"last_hidden_state": self.model(**inputs, use_cache=False, return_dict=True).last_hidden_state}


def _trace_decoder(model: Any, longest: int | None) -> Any:
    example = torch.ones(2, 3, dtype=torch.int64), torch.ones(2, 5, dtype=torch.int64)
    axes = {0: Dim("batch"), 1: Dim.DYNAMIC}, {0: Dim("batch"), 1: Dim.DYNAMIC(max=longest)}
    return torch.export.export(_Decoder(model), example, dynamic_shapes=axes)


def _trace_encoder(model: Any, longest: int | None) -> Any:
    has_types = bool(getattr(model.config, "type_vocab_size", 0))
    example = tuple(torch.zeros(2, 3, dtype=torch.int64) for _ in range(2 + has_types))
    axes = tuple({0: Dim.DYNAMIC, 1: Dim.DYNAMIC(max=longest)} for _ in example)
    return torch.export.export(_Encoder(model), example, dynamic_shapes=axes)
