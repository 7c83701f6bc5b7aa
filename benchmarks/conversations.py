"""One conversation with an exported decoder: in Lahar with a state, or in onnxruntime with its caches as arrays."""

import json

import numpy as np
import onnx

import lahar
from benchmarks import peers


def token_feeds(ranks, tokens, before=0):
    """The next tokens after so many, for a model whose inputs have these ranks. Vision models take three positions."""
    positions = np.arange(before, before + len(tokens))[None]
    made = {
        "input_ids": np.array([tokens]),
        "attention_mask": np.ones((1, before + len(tokens)), np.int64),
        "position_ids": np.stack([positions] * 3) if ranks.get("position_ids") == 3 else positions,
    }
    return {name: x for name, x in made.items() if name in ranks}


class Conversation:
    """Makes each run's feeds, as its caller would, and leaves the caches to a state."""

    def __init__(self, runner):
        self.state, self.length, self._runner = runner.state(), 0, runner
        self._ranks = {name: len(shape) for name, (_, shape) in runner.graph.inputs.items()}

    def feeds(self, tokens):
        self.length += len(tokens)
        return token_feeds(self._ranks, tokens, self.length - len(tokens))

    def run(self, tokens):
        return self._runner.run(self.feeds(tokens), state=self.state)["logits"]

    def reset(self):
        self.state.reset()
        self.length = 0


class Native:
    """The same in onnxruntime on the CPU.

    At `accuracy_level` 4, which the builder sets, onnxruntime rounds activations to 8 bits. If `exact`, it does not.
    """

    def __init__(self, path, *, exact=False):
        self._session, self._length = peers.cpu_session(_at_level_zero(path) if exact else path), 0
        self._ranks = {x.name: len(x.shape) for x in self._session.get_inputs()}
        self._outputs = [x.name for x in self._session.get_outputs()]
        sizes = _cache_sizes(path.with_name("genai_config.json"))
        self.cache = {
            x.name: np.zeros([1, *(n if isinstance(n, int) else sizes.get(n, 0) for n in x.shape[1:])], np.float32)
            for x in self._session.get_inputs()
            if x.name.startswith("past")
        }

    def run(self, tokens):
        feeds = token_feeds(self._ranks, tokens, self._length) | self.cache
        outputs = dict(zip(self._outputs, self._session.run(None, feeds), strict=True))
        self.cache = {name: outputs["present." + name.partition(".")[2]] for name in self.cache}
        self._length += len(tokens)
        return outputs["logits"]


def unrounded(graph):
    """The graph at `accuracy_level` 0, where no device rounds activations, to compare with an `exact` `Native`."""
    dag = graph.dag.copy()
    for layer in dag.nodes.values():
        layer["attributes"].pop("accuracy_level", None)
    return lahar.Graph.from_networkx(dag)


def _cache_sizes(configuration):
    """The builder leaves these sizes free in its models, and writes them into a file beside each."""
    if not configuration.exists():
        return {}
    decoder = json.loads(configuration.read_text())["model"]["decoder"]
    window = decoder.get("sliding_window", {}).get("window_size")
    return {"kv_cache_dim": decoder["head_size"], "past_sliding_length": window}


def _at_level_zero(path):
    model = onnx.load(path)
    for attribute in (x for node in model.graph.node for x in node.attribute if x.name == "accuracy_level"):
        attribute.i = 0
    return model.SerializeToString()
