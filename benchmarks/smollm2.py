"""SmolLM2-135M-Instruct's shape, its exports, and the feeds for decoding it."""

import numpy as np

from benchmarks import exports

LAYERS, WIDTH, HEADS, KV_HEADS, HEAD_SIZE, FEED_FORWARD, VOCABULARY = 30, 576, 9, 3, 64, 1536, 49152
EXPORTS = ("int4", "fp32", "optimum")


def exported(export):
    return exports.folder(f"smollm2/{export}") / "model.onnx"


def feeds(names, tokens, before=0):
    """For a model with these inputs: the next tokens after so many. At the start it includes the empty KV cache."""
    made = {
        "input_ids": np.array([tokens]),
        "attention_mask": np.ones((1, before + len(tokens)), np.int64),
        "position_ids": np.arange(before, before + len(tokens))[None],
    }
    empty = np.zeros((1, KV_HEADS, 0, HEAD_SIZE), np.float32)
    return {name: made.get(name, empty) for name in names if name in made or not before}


class Conversation:
    """Makes each run's feeds, as its caller would, and leaves the KV cache to a state."""

    def __init__(self, runner):
        self.state, self.length, self._runner = runner.state(), 0, runner
        self._fed = [name for name in runner.graph.inputs if "past" not in name]

    def feeds(self, tokens):
        self.length += len(tokens)
        return feeds(self._fed, tokens, self.length - len(tokens))

    def run(self, tokens):
        return self._runner.run(self.feeds(tokens), state=self.state)["logits"]

    def reset(self):
        self.state.reset()
        self.length = 0
