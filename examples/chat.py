"""Chats with a language model, and streams its replies. The KV cache is a state, so each token is computed once.

pip install ".[hub]" jinja2 onnxruntime-genai onnx-ir torch "transformers>=5"
python -m onnxruntime_genai.models.builder -m HuggingFaceTB/SmolLM2-135M-Instruct \\
    -o smollm2 -p int4 -e cpu --extra_options hf_token=false
python examples/chat.py smollm2

An export by optimum works too, as does the name of a repository on the hub that has `onnx/model.onnx`.
"""

import json
import sys
from itertools import islice
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from jinja2.sandbox import SandboxedEnvironment
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import lahar

TEMPERATURE, TOP_K, LONGEST_REPLY = 0.6, 40, 400


def next_token_model(decoder):
    """Keeps only the last position's logits, so that the others are never computed."""
    b = lahar.GraphBuilder()
    outputs = b.call(decoder, {name: b.input(name, *kind) for name, kind in decoder.inputs.items()})
    return b.build(outputs | {"logits": b.Gather(outputs["logits"], -1, axis=1)})


def sample(logits, random):
    best = np.argpartition(logits, -TOP_K)[-TOP_K:]
    return int(best[np.argmax(logits[best] / TEMPERATURE + random.gumbel(size=TOP_K))])


class Conversation:
    def __init__(self, runner, seed=None):
        self.runner, self.state, self.seen, self.random = runner, runner.state(), [], np.random.default_rng(seed)

    def continuation(self, tokens):
        """Yields the tokens that follow these. Only those that the state has not seen are run."""
        if tokens[: len(self.seen)] != self.seen:
            self.state.reset()
            self.seen = []
        new = tokens[len(self.seen) :]
        while True:
            places = np.arange(len(self.seen) + len(new))[None]
            feeds = {"input_ids": [new], "attention_mask": np.ones_like(places), "position_ids": places[:, -len(new) :]}
            feeds = {name: x for name, x in feeds.items() if name in self.runner.graph.inputs}
            logits = self.runner.run(feeds, state=self.state)["logits"][0]
            self.seen += new
            new = [sample(logits, self.random)]
            yield new[0]


def main(source):
    wanted = ["tokenizer*", "*.jinja", "model.onnx*", "onnx/model.onnx*"]
    folder = Path(source if Path(source).is_dir() else snapshot_download(source, allow_patterns=wanted))
    config = json.loads((folder / "tokenizer_config.json").read_bytes())
    template = config.get("chat_template") or (folder / "chat_template.jinja").read_text(encoding="utf-8")
    template = SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True).from_string(template, config)
    tokenizer, messages = Tokenizer.from_file(str(folder / "tokenizer.json")), []
    model = folder / "onnx/model.onnx" if (folder / "onnx").is_dir() else folder / "model.onnx"

    with lahar.Runner(next_token_model(lahar.load(model))) as runner:
        conversation, end = Conversation(runner), tokenizer.token_to_id(config["eos_token"])
        print("> ", end="", flush=True)
        for line in sys.stdin:
            messages.append({"role": "user", "content": line.strip()})
            prompt = tokenizer.encode(
                template.render(messages=messages, add_generation_prompt=True), add_special_tokens=False
            )
            tokens, text, reply = conversation.continuation(prompt.ids), DecodeStream(skip_special_tokens=True), ""
            for token in islice(iter(tokens.__next__, end), LONGEST_REPLY):
                print(piece := text.step(tokenizer, token) or "", end="", flush=True)
                reply += piece
            messages.append({"role": "assistant", "content": reply})
            print("\n> ", end="", flush=True)


if __name__ == "__main__":
    main(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__)
