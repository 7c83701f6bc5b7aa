"""Builds distilgpt2 from its safetensors and continues a text, with the KV cache in a state.

pip install ".[hub]" safetensors "tokenizers<1"
python examples/generate_text.py "The volcano had been quiet for"
"""

import sys
from itertools import islice

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import lahar

REPOSITORY = "distilbert/distilgpt2"
HEAD = 64


def decoder(weights):
    """From new `tokens` and the cache of the earlier ones, to the next token's `logits` and the longer cache."""
    b = lahar.GraphBuilder()
    weights = {name.removeprefix("transformer."): array for name, array in weights.items()}
    layers, width = sum(name.endswith("ln_1.bias") for name in weights), len(weights["ln_f.bias"])
    heads = width // HEAD

    def dense(x, name):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def norm(x, name):
        return b.LayerNormalization(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    tokens = b.input("tokens", "int64", ("new",))
    cache = [b.input(f"past_{layer}", "float32", (2, heads, "past", HEAD)) for layer in range(layers)]
    past = b.Gather(b.Shape(cache[0]), 2)
    total = past + b.Size(tokens)
    positions = b.Range(past, total, 1)
    visible = b.Range(0, total, 1) <= b.Unsqueeze(positions, [1])

    vocabulary = b.constant(weights["wte.weight"])
    x, outputs = b.Gather(vocabulary, tokens) + b.Gather(weights["wpe.weight"], positions), {}
    for layer, earlier in enumerate(cache):
        name = f"h.{layer}"
        mixed = b.Reshape(dense(norm(x, f"{name}.ln_1"), f"{name}.attn.c_attn"), [0, 3, heads, HEAD])
        queries, new = b.Split(b.Transpose(mixed, perm=[1, 2, 0, 3]), [1, 2])
        outputs[f"present_{layer}"] = present = b.Concat(earlier, new, axis=2)
        keys, values = b.Split(present, [1, 1])
        scores = b.Where(visible, queries @ b.Transpose(keys, perm=[0, 1, 3, 2]) / HEAD**0.5, -np.inf)
        attended = b.Reshape(b.Transpose(b.Softmax(scores) @ values, perm=[2, 0, 1, 3]), [0, width])
        x = x + dense(attended, f"{name}.attn.c_proj")
        hidden = b.Gelu(dense(norm(x, f"{name}.ln_2"), f"{name}.mlp.c_fc"), approximate="tanh")
        x = x + dense(hidden, f"{name}.mlp.c_proj")
    return b.build({"logits": norm(b.Gather(x, -1), "ln_f") @ b.Transpose(vocabulary), **outputs})


def generate(runner, prompt):
    """Yields the likeliest token, again and again. Only the logits leave the device."""
    with runner.state() as state:
        tokens = prompt
        while True:
            tokens = [int(runner.run({"tokens": tokens}, state=state)["logits"].argmax())]
            yield tokens[0]


def main(text="The volcano had been quiet for"):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    prompt = tokenizer.encode(text).ids
    with lahar.Runner(decoder(load_file(hf_hub_download(REPOSITORY, "model.safetensors")))) as runner:
        print(tokenizer.decode(prompt + list(islice(generate(runner, prompt), 30))))


if __name__ == "__main__":
    main(*sys.argv[1:])
