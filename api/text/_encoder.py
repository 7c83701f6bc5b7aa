"""An embedding model's graph, and the batches of tokens to feed it. It runs nothing, so any runner can drive it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from tokenizers import normalizers

from lahar.graphs.errors import FormatError, InputError, UnsupportedError
from lahar.graphs.ir.dtypes import Array
from lahar.graphs.model.builder import GraphBuilder, Result
from lahar.graphs.model.graph import Graph
from lahar.text._pooling import pooling_graph
from lahar.text._repository import Repository
from lahar.text._template import check_text
from lahar.text._tokenizer import Tokenizer

BATCH_TOKENS = 2048
"""With its padding. A text that is longer goes alone."""
BATCH_PADDING = 128
"""More padding than this costs more than another run does."""
_TEXTS_AT_ONCE = 256
"""The tokenizer's record of a token is far larger than its id, so it is given only so many texts at a time."""


class Encoder:
    def __init__(self, repository: Repository, graph: Graph) -> None:
        settings, config = repository.json("sentence_bert_config.json"), repository.json("config.json")
        _check_settings(repository, settings)
        tokenizer = Tokenizer(repository)
        self.size = tokenizer.size
        """How many token ids there are."""
        self.max_length = _find_max_length(repository, settings)
        """A longer text is cut to so many tokens, as sentence-transformers cuts it."""

        self._backend = backend = tokenizer.backend
        side = repository.json("tokenizer_config.json").get("truncation_side")
        backend.enable_truncation(self.max_length, direction="left" if side == "left" else "right")
        if settings.get("do_lower_case"):
            backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])
        self._padding = config["pad_token_id"] if config.get("pad_token_id") in range(self.size) else 0

        self._prompt = _find_prompt(repository)
        prompt = tokenizer.encode(self._prompt) if self._prompt else []
        prompt_length = len(prompt) - (bool(prompt) and prompt[-1] in tokenizer.special_tokens)
        pooling = pooling_graph(repository, _find_width(repository, graph), prompt_length)
        self.dimensions = _last_size(pooling, "embeddings") or 0
        self.graph = _compose(repository, graph, pooling)
        """It takes the feeds of `batches`, and its one output is "embeddings"."""

    def tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        """Returns each text's tokens, after the repository's default prompt and cut to `max_length`."""
        if not isinstance(texts, Sequence | np.ndarray) or isinstance(texts, str | bytes):
            raise InputError(f"texts must be a list of strings, such as ['one sentence'], not {type(texts).__name__}")
        for index, text in enumerate(texts):
            check_text(text, f"text {index}")
        tokens = []
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            prompted = [self._prompt + text for text in texts[start : start + _TEXTS_AT_ONCE]]
            tokens += [encoding.ids for encoding in self._backend.encode_batch_fast(prompted)]
        return tokens

    def batches(
        self, tokens: Sequence[Sequence[int]], multiple: int = 1
    ) -> Iterator[tuple[Sequence[int], dict[str, Array]]]:
        """Yields the indices of some texts, and the feeds that give their embeddings in that order.

        The feeds are padded to a `multiple` of tokens, but not past `max_length`.
        """
        for index, ids in enumerate(tokens):
            if not 0 < len(ids) <= self.max_length:
                raise InputError(f"text {index} has {len(ids):,} tokens, and this model takes 1 to {self.max_length:,}")
        lengths = [min(len(ids) + -len(ids) % multiple, self.max_length) for ids in tokens]
        for indices in _group(lengths):
            yield indices, self._pad([tokens[index] for index in indices], lengths[indices[0]])

    def _pad(self, rows: Sequence[Sequence[int]], length: int) -> dict[str, Array]:
        mask = np.arange(length) < np.array([[len(row)] for row in rows])
        ids = np.full(mask.shape, self._padding, np.int64)
        ids[mask] = np.concatenate(rows)
        return {"input_ids": ids, "attention_mask": mask.astype(np.int64)}


def _group(lengths: Sequence[int]) -> Iterator[list[int]]:
    """Yields the indices of each batch, with the longest texts first. A batch is padded to its first text's length."""
    batch: list[int] = []
    padding = 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        longest = lengths[batch[0] if batch else index]
        padding += longest - lengths[index]
        if batch and (padding > BATCH_PADDING or (len(batch) + 1) * longest > BATCH_TOKENS):
            yield batch
            batch, padding = [], 0
        batch.append(index)
    if batch:
        yield batch


def _compose(repository: Repository, graph: Graph, pooling: Graph) -> Graph:
    b = GraphBuilder()
    ids, mask = (b.input(name, "int64", ("batch", "sequence")) for name in ("input_ids", "attention_mask"))
    feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids * 0, "position_ids": b.CumSum(mask, 1) - 1}
    if not {"input_ids", "attention_mask"} <= graph.inputs.keys() <= feeds.keys():
        raise UnsupportedError(
            f"the graph of {repository.name!r} takes {', '.join(list(graph.inputs)[:6])}. An encoder's takes input_ids "
            "and attention_mask, and perhaps token_type_ids and position_ids."
        )

    def cast(value: Result, dtype: DTypeLike | None) -> Any:
        return b.CastLike(value, b.constant(np.zeros((), dtype)))

    hidden = b.call(graph, {name: cast(feeds[name], x.dtype) for name, x in graph.inputs.items()})["last_hidden_state"]
    return b.build(b.call(pooling, {"hidden": cast(hidden, np.float32), "mask": cast(mask, np.float32)}))


def _find_width(repository: Repository, graph: Graph) -> int:
    if "last_hidden_state" not in graph.outputs:
        raise UnsupportedError(f"the graph of {repository.name!r} gives no last_hidden_state, so it cannot embed text")
    width = _last_size(graph, "last_hidden_state") or repository.json("config.json").get("hidden_size")
    if not isinstance(width, int):
        raise FormatError(f"neither the graph of {repository.name!r} nor its config.json gives a hidden_size")
    return width


def _last_size(graph: Graph, output: str) -> int | None:
    size = (graph.outputs[output].shape or [None])[-1]
    return size if isinstance(size, int) else None


def _check_settings(repository: Repository, settings: Mapping[str, Any]) -> None:
    """Refuses what would make sentence-transformers feed or read the model in another way."""
    modalities = settings.get("modality_config")
    unsupported = {
        "transformer_task": settings.get("transformer_task", "feature-extraction") != "feature-extraction",
        "modality_config": isinstance(modalities, dict) and "message" in modalities,
        "processing_kwargs": settings.get("processing_kwargs"),
    }
    for key in filter(unsupported.get, unsupported):
        raise UnsupportedError(f"Lahar cannot follow the {key} in sentence_bert_config.json of {repository.name!r}")


def _find_max_length(repository: Repository, settings: Mapping[str, Any]) -> int:
    """Newer repositories keep the length in tokenizer_config.json, where 1e30 stands for no limit."""
    limits = [settings.get("max_seq_length")]
    if not limits[0]:
        limits.append(repository.json("tokenizer_config.json").get("model_max_length"))
        limits.append(repository.json("config.json").get("max_position_embeddings"))
    return int(min((x for x in limits if isinstance(x, int | float) and 0 < x < 2**31), default=512))


def _find_prompt(repository: Repository) -> str:
    model_settings = repository.json("config_sentence_transformers.json")
    if (name := model_settings.get("default_prompt_name")) is None:
        return ""
    prompts = model_settings.get("prompts")
    if not isinstance(prompts, dict) or not isinstance(prompt := prompts.get(str(name)), str):
        raise FormatError(f"config_sentence_transformers.json of {repository.name!r} has no prompt named {name!r}")
    return prompt
