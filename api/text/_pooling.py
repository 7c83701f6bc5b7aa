"""Builds the layers that turn an encoder's vector for each token into one for the text.

They follow the modules that sentence-transformers lists in modules.json: a Transformer, a Pooling, and then any Dense
and Normalize. A repository without that file gets the mean, as it does there.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from lahar.graphs.errors import FormatError, UnsupportedError
from lahar.graphs.model.builder import GraphBuilder, Result
from lahar.graphs.model.graph import Graph
from lahar.text._repository import Repository

_OLDER_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
"""Older files have a flag for each mode. The vectors of those that are set are joined in this order."""

_ACTIVATIONS = {"Identity": "Identity", "Tanh": "Tanh", "ReLU": "Relu", "GELU": "Gelu", "Sigmoid": "Sigmoid"}
"""ONNX's name for each of PyTorch's."""


class _Module(NamedTuple):
    kind: str
    folder: str
    config: Mapping[str, Any]


def pooling_graph(repository: Repository, width: int, prompt_length: int) -> Graph:
    """Returns the graph from `hidden` and its `mask`, which are padded on the right, to `embeddings`.

    The first `prompt_length` tokens of each text are the repository's default prompt.
    """
    b = GraphBuilder()
    hidden = b.input("hidden", "float32", ("batch", "sequence", width))
    mask = b.input("mask", "float32", ("batch", "sequence"))
    pooling, *others = _read_modules(repository)
    skipped = 0 if pooling.config.get("include_prompt", True) else prompt_length
    poolings = _poolings(b, hidden, mask, skipped)
    modes = pooling.config.get("pooling_mode") or [x for flag, x in _OLDER_FLAGS.items() if pooling.config.get(flag)]
    vectors = []
    for mode in map(str, (modes if isinstance(modes, list) else [modes]) or ["mean"]):
        if mode not in poolings:
            raise UnsupportedError(f"{repository.name!r} pools by {mode!r}. Lahar has {', '.join(poolings)}")
        vectors.append(poolings[mode]())
    x: Result = b.Concat(*vectors, axis=1)
    for module in others:
        x = _dense(b, x, repository, module) if module.kind == "Dense" else x / b.Max(b.ReduceL2(x, [1]), 1e-12)
    if isinstance(kept := repository.json("config_sentence_transformers.json").get("truncate_dim"), int):
        x = b.Slice(x, [0], [kept], [1])
    return b.build({"embeddings": x})


def _read_modules(repository: Repository) -> list[_Module]:
    """Returns the modules after the Transformer."""
    listed = repository.json("modules.json")
    if not listed:
        return [_Module("Pooling", "", {})]
    if not isinstance(listed, list) or not all(isinstance(entry, dict) for entry in listed):
        raise FormatError(f"modules.json of {repository.name!r} must hold a list of modules")
    modules = []
    for index, entry in enumerate(listed):
        name, folder = str(entry.get("type")), str(entry.get("path", ""))
        kind, expected = name.rpartition(".")[2], (["Transformer"], ["Pooling"], ["Dense", "Normalize"])[min(index, 2)]
        has_config = f"{folder}/config.json" in repository.files
        config = repository.json(f"{folder}/config.json") if has_config else {}
        values = {config.get(key) or "sentence_embedding" for key in ("module_input_name", "module_output_name")}
        if not name.startswith("sentence_transformers.") or kind not in expected or values != {"sentence_embedding"}:
            raise UnsupportedError(
                f"module {index} of {repository.name!r} is {name}, which Lahar cannot run there. "
                "It takes a Transformer, a Pooling, and then any Dense and Normalize of the pooled vector."
            )
        if kind in ("Pooling", "Dense") and not has_config:
            raise FormatError(f"{repository.name!r} has no {folder}/config.json, though its modules.json lists {kind}")
        modules.append(_Module(kind, folder, config))
    if len(modules) < 2:
        raise UnsupportedError(f"modules.json of {repository.name!r} lists no Pooling, so a text has no one vector")
    return modules[1:]


def _poolings(b: GraphBuilder, hidden: Result, mask: Result, skipped: int) -> dict[str, Callable[[], Result]]:
    """Returns a function for each mode, which adds its layers. They pool the tokens after the first `skipped`."""
    mask = b.Unsqueeze(mask, [2])
    place = b.CumSum(mask, 1)  # It counts from 1.
    counted = b.Where(place > skipped, mask, 0.0)

    def total(x: Result) -> Any:
        return b.ReduceSum(x, [1], keepdims=0)

    def mean(weights: Result, power: float = 1.0) -> Any:
        return total(b.Where(weights > 0, hidden * weights, 0.0)) / b.Max(total(weights), 1e-9) ** power

    return {
        "cls": lambda: mean(b.Where(place == skipped + 1, counted, 0.0)),
        "max": lambda: b.ReduceMax(b.Where(counted > 0, hidden, -np.inf), [1], keepdims=0),
        "mean": lambda: mean(counted),
        "mean_sqrt_len_tokens": lambda: mean(counted, 0.5),
        "weightedmean": lambda: mean(counted * place),
        "lasttoken": lambda: mean(b.Where(place == b.ReduceMax(place, [1]), counted, 0.0)),
    }


def _dense(b: GraphBuilder, x: Result, repository: Repository, module: _Module) -> Result:
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    where, file = f"{module.folder} of {repository.name!r}", f"{module.folder}/model.safetensors"
    activation = str(module.config.get("activation_function", "torch.nn.Tanh"))
    if not activation.startswith("torch.") or (operator := _ACTIVATIONS.get(activation.rpartition(".")[2])) is None:
        raise UnsupportedError(f"{where} has the activation {activation}. Lahar has {', '.join(_ACTIVATIONS)}")
    if file not in repository.files:
        raise UnsupportedError(
            f"{where} has no model.safetensors. sentence-transformers can write one into a folder: "
            "SentenceTransformer(name).save(folder)"
        )
    try:
        weights = {name: array.astype(np.float32) for name, array in load_file(repository.fetch(file)).items()}
        y = x @ weights["linear.weight"].T
    except (SafetensorError, KeyError, TypeError) as error:
        raise FormatError(f"cannot read the weights in {where}: {error!r}") from None
    result: Result = getattr(b, operator)(y + weights["linear.bias"] if "linear.bias" in weights else y)
    if module.config.get("use_residual"):
        return result + (x @ weights["residual.weight"].T if "residual.weight" in weights else x)
    return result
