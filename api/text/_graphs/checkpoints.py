"""Decides whether a safetensors checkpoint may be converted, before PyTorch is imported or any weight downloaded.

Only what the slow tests compare with transformers is converted. To add an architecture, list it here and give it a
case in tests/api/text/graphs/architectures.py.
"""

import gc
import logging
import re
from collections.abc import Iterator
from typing import Any

from lahar.graphs.errors import FormatError, UnsupportedError
from lahar.graphs.model.graph import Graph
from lahar.text._repository import Repository

DECODERS = {
    *("cohere", "cohere2", "gemma", "gemma2", "gemma3", "gemma3_text", "gpt2", "gpt_neox", "granite", "llama"),
    *("ministral", "mistral", "olmo", "olmo2", "olmo3", "phi", "phi3", "qwen2", "qwen3", "smollm3", "starcoder2"),
}
ENCODERS = {
    *("albert", "bert", "camembert", "distilbert", "electra", "gemma3_text", "modernbert", "mpnet", "qwen2", "qwen3"),
    *("roberta", "xlm-roberta"),
}
ROPE_TYPES = {"default", "dynamic", "linear", "llama3", "longrope", "yarn"}

OLDEST = {"torch": (2, 13), "transformers": (5, 27)}
"""As in the `convert` extra. An older transformers may not tell its attention of a window or a scale."""

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_ONNX_INSTEAD = "Give a repository or a folder with an ONNX export of it, as onnx-community's are."

logger = logging.getLogger("lahar.progress")


def has_checkpoint(repository: Repository) -> bool:
    return not {_WEIGHTS, _INDEX}.isdisjoint(repository.files)


def convert(repository: Repository) -> Graph:
    """Returns the checkpoint's graph, unquantised. Raises UnsupportedError for one that is not known to convert."""
    _check_config(repository)
    files = _weight_files(repository)
    _check_extra()
    for number, file in enumerate(files, 1):
        logger.info("%s: fetching its weights, file %d of %d", repository.name, number, len(files))
        repository.fetch(file)
    logger.info("%s: converting it, which is done only once", repository.name)
    from lahar.text._graphs.export import export

    graph = export(repository)
    gc.collect()  # PyTorch's copy of the weights is held by cycles.
    return graph


def _check_extra() -> None:
    from importlib import metadata

    for package, oldest in OLDEST.items():
        try:
            installed = tuple(map(int, re.findall(r"\d+", metadata.version(package))))
        except metadata.PackageNotFoundError:
            installed = ()
        if installed < oldest:
            raise UnsupportedError(
                f"converting it needs {package} {oldest[0]}.{oldest[1]} or later, from Lahar's `convert` extra: "
                "in its clone, pip install '.[convert]'"
            )


def _check_config(repository: Repository) -> None:
    config = repository.json("config.json")
    role, checked = ("decoder", DECODERS) if repository.is_decoder else ("encoder", ENCODERS)
    if (architecture := str(config.get("model_type"))) not in checked:
        own_code = " Its own code is never run." if "auto_map" in config else ""
        raise UnsupportedError(
            f"the {role} {architecture!r} is not among those whose conversion has been checked against transformers: "
            f"{', '.join(sorted(checked))}.{own_code} {_ONNX_INSTEAD}"
        )
    for section in (config, config.get("text_config")):
        if isinstance(section, dict) and (variant := next(_unchecked_variants(section, repository.is_decoder), None)):
            raise UnsupportedError(f"the conversion of {architecture!r} with {variant} is unchecked. {_ONNX_INSTEAD}")
    if config.get("quantization_config"):
        raise UnsupportedError("its weights are already quantised, for another runtime. Give the original model.")


def _unchecked_variants(config: dict[str, Any], is_decoder: bool) -> Iterator[str]:
    rope = config.get("rope_parameters") or config.get("rope_scaling")
    for each in (rope, *rope.values()) if isinstance(rope, dict) else ():  # Each kind of layer may have its own.
        if (
            isinstance(each, dict)
            and (kind := str(each.get("rope_type", each.get("type", "default")))) not in ROPE_TYPES
        ):
            yield f"the rope scaling {kind!r}"
    if config.get("position_embedding_type") not in (None, "absolute"):
        yield f"position_embedding_type={config['position_embedding_type']!r}"
    unchecked = ["add_cross_attention", "transformers_weights", *["use_bidirectional_attention"] * is_decoder]
    yield from (key for key in unchecked if config.get(key))
    if is_decoder and config.get("is_causal") is False:
        yield "is_causal=False"


def _weight_files(repository: Repository) -> list[str]:
    """transformers opens whatever an index names, a pickle included."""
    if _WEIGHTS in (present := set(repository.files)):
        return [_WEIGHTS]
    match repository.json(_INDEX):
        case {"weight_map": dict(places)} if places:
            files = sorted(set(map(str, places.values())))
        case _:
            raise FormatError(f"{_INDEX} of {repository.name!r} has no weight_map")
    for file in files:
        if file not in present or not file.endswith(".safetensors"):
            raise FormatError(
                f"{_INDEX} of {repository.name!r} names {file!r}, which is no safetensors file of its own"
            )
    return files
