"""Chooses among a repository's ONNX files, and fits one to what a decoder or an encoder must take and give."""

import logging
from contextlib import suppress
from dataclasses import replace
from itertools import product

import numpy as np

import lahar
from lahar.graphs.cache.fingerprints import run_once
from lahar.graphs.errors import FormatError, GraphError, InputError, UnsupportedError
from lahar.graphs.ir.dtypes import Array
from lahar.graphs.ir.layers import Layer, layers_of, needed_layers
from lahar.graphs.model.graph import Graph
from lahar.graphs.tracing.carry import usual_carry
from lahar.text._reply import TOKEN_INPUTS
from lahar.text._repository import Repository

_STEMS = "model", "onnx/model", "decoder_model_merged", "onnx/decoder_model_merged"
_ENCODER_INPUTS = {"input_ids", "attention_mask", "token_type_ids"}
_BRANCH = "use_cache_branch"

logger = logging.getLogger("lahar.progress")


def candidates(repository: Repository, wanted: str, is_strict: bool) -> tuple[list[str], list[str]]:
    """Returns the files that are better than converting a checkpoint, and those that are better than nothing.

    They go by the names that optimum and onnx-community give them, so that no file is downloaded only to be refused.
    """
    present = {file for file in repository.files if file.endswith(".onnx")}

    def named(suffixes: list[str]) -> list[str]:
        return [file for suffix, stem in product(suffixes, _STEMS) if (file := f"{stem}{suffix}.onnx") in present]

    match repository.json("genai_config.json"):
        case {"model": {"decoder": {"filename": str(file)}}} if file in present:
            return [file], []
    best, in_float16 = (["_q4", ""], ["_q4f16", "_fp16"]) if wanted == "int4" else ([""], ["_fp16"])
    any_precision = [] if is_strict else ["_quantized", "_int8", "_q4", "_q4f16"]
    suitable, others = named(best), named(in_float16 + any_precision)
    others += present if len(present) == 1 else []
    return suitable, [file for file in dict.fromkeys(others) if file not in suitable]


def read(repository: Repository, file: str) -> tuple[Graph, bool]:
    """Returns the file's graph, and whether it was converted. Raises UnsupportedError if it is of no use."""
    graph = _load(repository, file)
    if not repository.is_decoder:
        return _as_encoder(graph), False
    inputs, carried = graph.inputs.keys(), usual_carry(graph).values()
    if not ("logits" in graph.outputs and "input_ids" in inputs and carried):
        raise UnsupportedError(
            "a decoder must take input_ids and a KV cache, and give logits. "
            "With optimum, export it for the task text-generation-with-past."
        )
    if unknown := inputs - {*TOKEN_INPUTS, *carried, _BRANCH}:
        raise UnsupportedError(f"it has inputs that Lahar cannot feed: {sorted(unknown)}")
    return (_unmerged(graph), True) if _BRANCH in inputs else (graph, False)


def _load(repository: Repository, file: str) -> Graph:
    if not repository.commit:
        return lahar.load(repository.folder / file)
    with suppress(FormatError):  # Either it or its external data is yet to be downloaded.
        return lahar.load(repository.folder / file)
    logger.info("%s: downloading %s", repository.name, file)
    return lahar.load(repository.commit.address(file))


def _as_encoder(graph: Graph) -> Graph:
    if not {"input_ids", "attention_mask"} <= graph.inputs.keys() <= _ENCODER_INPUTS:
        raise UnsupportedError(f"it takes {list(graph.inputs)[:6]}, where an encoder takes {sorted(_ENCODER_INPUTS)}")
    if "last_hidden_state" in graph.outputs:
        return graph
    if "token_embeddings" not in graph.outputs:  # That is the name in sentence-transformers' exports.
        raise UnsupportedError(
            f"it gives {list(graph.outputs)[:6]}, and not last_hidden_state. "
            "With optimum, export it for the task feature-extraction."
        )
    alias = Layer("token_embeddings.alias", "Identity", ("token_embeddings",), ("last_hidden_state",))
    return Graph([*layers_of(graph), alias], {"last_hidden_state": graph.outputs["token_embeddings"]})


def _unmerged(merged: Graph) -> Graph:
    """Optimum's merged decoder has a branch for a prompt and one that takes a cache. This keeps the second.

    Some versions of optimum traced that branch with one token, and so left out its causal mask. A short run shows it.
    """
    whole, cached = (_branch(merged, name) for name in ("else_branch", "then_branch"))
    tokens = [5, 9, 2, 7, 3, 8]
    try:
        expected, found = _logits(whole, [tokens]), _logits(cached, [tokens[:2], tokens[2:5], tokens[5:]])
    except (GraphError, InputError) as error:
        raise UnsupportedError(f"its branch with a cache cannot read a prompt: {error}") from error
    if expected.shape != found.shape or not abs(found - expected).max() <= 0.01 * abs(expected).max():
        raise UnsupportedError("its branch with a cache is wrong for several tokens at once. Export it again.")
    return Graph(layers_of(cached), cached.outputs)  # Unlike the one that was tried, it is worth caching.


def _branch(merged: Graph, name: str) -> Graph:
    layers = list[Layer]()
    for layer in layers_of(merged):
        if layer.is_a("If") and layer.inputs == (_BRANCH,):
            body = layer.attributes[name]
            ends = [(inner, outer) for inner, outer in zip(body.outputs, layer.outputs, strict=True) if inner != outer]
            layers += [replace(inner, name=f"{name}/{inner.name}") for inner in layers_of(body)]
            layers += [Layer(f"{layer.name}/{outer}", "Identity", (inner,), (outer,)) for inner, outer in ends]
        elif layer.outputs != (_BRANCH,):
            layers.append(layer)
    needed = set(needed_layers(Graph(layers, merged.outputs)))
    return Graph([layer for layer in layers if layer in needed or layer.is_a("Input")], merged.outputs)


def _logits(graph: Graph, pieces: list[list[int]]) -> Array:
    found, past = [], 0
    run_once.add(graph)
    with lahar.Runner(graph, "host") as runner, runner.state() as state:
        for piece in pieces:
            feeds = {name: make(piece, past) for name, make in TOKEN_INPUTS.items() if name in graph.inputs}
            found.append(runner.run(feeds, state=state)["logits"])
            past += len(piece)
    return np.concatenate(found, axis=1, dtype=np.float32)
