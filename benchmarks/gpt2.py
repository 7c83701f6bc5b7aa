"""distilgpt2 in plain NumPy: the answer to check against, and the speed to compare with."""

import numpy as np

from benchmarks.models import from_hub, tensors_in


def weights():
    path = from_hub("distilbert/distilgpt2", "model.safetensors")
    return tensors_in(path) if path else random_weights()


def random_weights(layers=6, width=768, vocabulary=50257):
    shapes = {"wte.weight": (vocabulary, width), "wpe.weight": (1024, width), "ln_f.weight": width, "ln_f.bias": width}
    dense = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    for layer in range(layers):
        shapes |= {f"h.{layer}.ln_{n}.{part}": width for n in (1, 2) for part in ("weight", "bias")}
        for name, (inputs, outputs) in dense.items():
            shapes[f"h.{layer}.{name}.weight"] = (inputs * width, outputs * width)
            shapes[f"h.{layer}.{name}.bias"] = outputs * width
    random = np.random.default_rng(0)
    return {f"transformer.{name}": 0.3 * random.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def generate(weights, prompt):
    w = {name.removeprefix("transformer."): array for name, array in weights.items()}
    layers, heads = sum(name.endswith("ln_1.bias") for name in w), len(w["ln_f.bias"]) // 64

    def norm(x, name):
        centred = x - x.mean(-1, keepdims=True)
        return centred / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * w[f"{name}.weight"] + w[f"{name}.bias"]

    def dense(x, name):
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    keys, values = np.zeros((2, layers, heads, 1024, 64), np.float32)
    tokens, start = prompt, 0
    while True:
        end = start + len(tokens)
        x = w["wte.weight"][tokens] + w["wpe.weight"][start:end]
        for i in range(layers):
            mixed = dense(norm(x, f"h.{i}.ln_1"), f"h.{i}.attn.c_attn").reshape(-1, 3, heads, 64)
            queries, keys[i, :, start:end], values[i, :, start:end] = mixed.transpose(1, 2, 0, 3)
            scores = queries @ keys[i, :, :end].transpose(0, 2, 1) / 8
            scores[:, np.arange(end) > np.arange(start, end)[:, None]] = -np.inf
            shares = np.exp(scores - scores.max(-1, keepdims=True))
            attended = shares / shares.sum(-1, keepdims=True) @ values[i, :, :end]
            x = x + dense(attended.transpose(1, 0, 2).reshape(x.shape), f"h.{i}.attn.c_proj")
            y = dense(norm(x, f"h.{i}.ln_2"), f"h.{i}.mlp.c_fc")
            x = x + dense(y / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (y + 0.044715 * y * y * y))), f"h.{i}.mlp.c_proj")
        tokens, start = [int((w["wte.weight"] @ norm(x[-1], "ln_f")).argmax())], end
        yield tokens[0]
