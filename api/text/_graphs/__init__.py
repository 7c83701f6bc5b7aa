"""From a repository to a graph, with its weights in the precision that was asked for.

The sources are tried from the best to the worst: an ONNX file that suits, the checkpoint, and then any other ONNX file.
A graph that took work to make is kept in the cache, and is looked for there before anything else.
"""

import logging
import sys
from collections.abc import Callable, Iterator
from functools import partial

from lahar.graphs.errors import FormatError, InputError, UnsupportedError
from lahar.graphs.model.graph import Graph
from lahar.text._graphs import checkpoints, onnx_files
from lahar.text._graphs.conversions import Conversion
from lahar.text._graphs.quantization import in_four_bits, precision_of
from lahar.text._repository import Repository

logger = logging.getLogger("lahar.progress")

Source = tuple[str, Callable[[], tuple[Graph, bool]]]
"""A source's name, and what reads it. That also says whether the graph was converted, and so is worth keeping."""


def graph_of(repository: Repository, quantize: str | None) -> Graph:
    """`quantize` is "int4" or "none". With None, a decoder gets the first and an encoder the second, if it can."""
    if quantize not in (None, "int4", "none"):
        raise InputError(f"quantize must be 'int4' or 'none', but is {quantize!r}")
    if repository.json("config.json").get("is_encoder_decoder"):
        raise UnsupportedError(
            f"{repository.name!r} is an encoder-decoder. Chat needs a decoder, and embed an encoder."
        )
    wanted = quantize or ("int4" if repository.is_decoder else "none")
    conversion = Conversion(repository, wanted)
    if graph := conversion.read():
        return graph

    refusals = []
    for name, read in _sources(repository, wanted, is_strict=quantize is not None):
        try:
            graph, is_converted = read()
        except UnsupportedError as error:
            refusals.append(f"{name}: {error}")
            continue
        precision = precision_of(graph)
        if precision == wanted:
            return conversion.keep(graph) if is_converted else graph
        if precision == "none":
            logger.info("%s: rounding the weights to 4 bits", repository.name)
            return conversion.keep(in_four_bits(graph, _longest_input(repository, graph)))
        if quantize is None:
            return graph
        refusals.append(f"{name}: it is already quantised, and not as {quantize!r}. Leave `quantize` out to use it.")
    if refusals:
        raise UnsupportedError("\n".join([f"cannot load {repository.name!r}.", *refusals]))
    raise FormatError(f"{repository.name!r} {_what_is_missing(repository)}")


def _sources(repository: Repository, wanted: str, is_strict: bool) -> Iterator[Source]:
    suitable, others = onnx_files.candidates(repository, wanted, is_strict)
    yield from ((file, partial(onnx_files.read, repository, file)) for file in suitable)
    if checkpoints.has_checkpoint(repository):
        yield "its checkpoint", lambda: (checkpoints.convert(repository), True)
    yield from ((file, partial(onnx_files.read, repository, file)) for file in others)


def _longest_input(repository: Repository, graph: Graph) -> int:
    """RoBERTa's first two positions are for padding."""
    sections = repository.json("config.json"), repository.json("genai_config.json").get("model"), dict(graph.metadata)
    keys = "max_position_embeddings", "n_positions", "context_length"
    limits = [section.get(key) for section in sections if isinstance(section, dict) for key in keys]
    return max(min(map(int, filter(str.isdecimal, map(str, limits))), default=sys.maxsize) - 2, 1)


def _what_is_missing(repository: Repository) -> str:
    if models := [file for file in repository.files if file.endswith(".onnx")]:
        return (
            f"has no model.onnx that suits, only {', '.join(models[:6])}. To use a quantised one, leave `quantize` "
            "out. Or put the one that you want in a folder as model.onnx, with the config and the tokenizer."
        )
    if any(file.endswith((".bin", ".pt", ".pth", ".ckpt")) for file in repository.files):
        return (
            "has its weights only as a pickle, which can run code, so Lahar does not open it. If you trust it, load it "
            "with transformers and call save_pretrained, which writes safetensors."
        )
    return "has no weights: neither model.onnx nor model.safetensors"
