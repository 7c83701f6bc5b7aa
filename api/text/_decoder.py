"""A repository's decoder, made ready to reply: its graph with sampling added, its defaults and its recent prompts.

It runs nothing itself, so that a blocking `Runner` and a trio `Model` can both drive it:

    with decoder.begin(model, prompt, options) as reply:
        while not reply.finish_reason:
            piece = reply.advance(await model.run(reply.feeds(), state=reply.state))
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import TYPE_CHECKING, Any

from lahar.graphs.cache import versioned
from lahar.graphs.errors import InputError, UnsupportedError
from lahar.graphs.formats import lahar_file
from lahar.graphs.ir.layers import layers_of
from lahar.graphs.model.graph import Graph
from lahar.graphs.tracing.carry import usual_carry
from lahar.text._options import ContextFullError, Options, defaults_in
from lahar.text._prefix_cache import PrefixCache
from lahar.text._reply import Reply
from lahar.text._repository import Repository
from lahar.text._sampling_feeds import Sampler
from lahar.text._text_stream import TextStream
from lahar.text._tokenizer import Tokenizer

if TYPE_CHECKING:
    from lahar import Model, Runner
    from lahar.text._grammar import Grammar

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "context_length")


class Decoder:
    """Load `graph` once. The states that it keeps belong to that one model."""

    def __init__(self, repository: Repository, graph: Graph) -> None:
        config = repository.json("config.json")
        sections = repository.json("genai_config.json").get("model"), config, config.get("text_config")
        items = (item for section in sections if isinstance(section, dict) for item in section.items())
        settings = {key: value for key, value in items if isinstance(value, int)}
        dtype, shape = graph.outputs["logits"]
        self._vocabulary = shape[-1] if shape and isinstance(shape[-1], int) else settings.get("vocab_size", 0)
        limits = [settings[key] for key in _CONTEXT_KEYS if key in settings]
        if (converted_for := graph.metadata.get("context_length", "")).isdecimal():
            limits.append(int(converted_for))
        self.context_length = min(limits, default=0)
        if min(self._vocabulary, self.context_length) < 1:
            raise UnsupportedError(f"the config.json of {repository.name!r} needs vocab_size and {_CONTEXT_KEYS[0]}")

        self.tokenizer = Tokenizer(repository)
        self.graph = _joined(graph, _sampling_graph(str(dtype or "float32"), self._vocabulary))
        self._defaults = defaults_in(_generation_config(repository))
        self._prefixes = PrefixCache()

    def grammar(self, options: Options) -> Grammar | None:
        """Compiles the options' schema, for one reply. Any thread may call it."""
        if options.schema is None:
            return None
        from lahar.text._grammar import Grammar

        return Grammar(self.tokenizer, options.schema, self._vocabulary)

    def begin(
        self,
        model: Runner | Model,
        prompt: Sequence[int],
        options: Options,
        *,
        continues: bool = False,
        grammar: Grammar | None = None,
    ) -> Reply:
        """With `continues`, the reply's text goes on from the prompt's. `grammar` may have been compiled ahead."""
        self.check(prompt)
        options, room = options.with_defaults(self._defaults), self.context_length - len(prompt)
        return Reply(
            model,
            self._prefixes,
            prompt,
            min(options.max_tokens or room, room),
            self.tokenizer.stop_tokens,
            Sampler(options, prompt, self._vocabulary),
            TextStream(self.tokenizer, options.stop, prompt if continues else ()),
            grammar or self.grammar(options),
        )

    def check(self, prompt: Sequence[int]) -> None:
        """Raises InputError for a prompt that cannot begin a reply."""
        if not prompt:
            raise InputError("the prompt is empty")
        if len(prompt) >= self.context_length:
            raise ContextFullError(
                f"the prompt has {len(prompt):,} tokens, which leaves no room for a reply "
                f"in the model's context of {self.context_length:,}"
            )
        if min(prompt) < 0 or max(prompt) >= self._vocabulary:
            raise InputError(f"the prompt's tokens must be from 0 to {self._vocabulary - 1}")


def _generation_config(repository: Repository) -> Mapping[str, Any]:
    """onnxruntime-genai's builder copies that file into its own. Without one, it writes that sampling is off."""
    if config := repository.json("generation_config.json"):
        return dict(config)
    search = repository.json("genai_config.json").get("search")
    return search if isinstance(search, dict) and search.get("do_sample") else {}


def _sampling_graph(dtype: str, vocabulary: int) -> Graph:
    """Building it imports the compiler, which a second process has no other need of. So it is kept on disk."""
    sources = [files("lahar.text").joinpath(f"_sampling_{name}.py").read_bytes() for name in ("layers", "feeds")]
    if graph := versioned.load("graphs", key := repr([sources, dtype, vocabulary]), lahar_file.read):
        return graph
    from lahar.text._sampling_layers import sampling_layers

    versioned.keep("graphs", key, saved := memoryview(lahar_file.to_bytes(sampling_layers(dtype, vocabulary))))
    return lahar_file.read(saved)


def _joined(decoder: Graph, sampling: Graph) -> Graph:
    """Returns the decoder's graph, with what is sampled from the logits in their place."""
    layers = [*layers_of(decoder), *(layer for layer in layers_of(sampling) if layer.outputs != ("logits",))]
    return Graph(layers, {**sampling.outputs, **{name: decoder.outputs[name] for name in usual_carry(decoder)}})
