"""Exports a small decoder with seeded random weights, by `torch.onnx.export(dynamo=True)`.

It runs in the exporters' environment (exports.py), and takes an architecture, an opset and a folder. There it writes
model.onnx, and eager.npz with some tokens and the logits that eager PyTorch gives for them.
"""

import sys
from pathlib import Path

import numpy as np
import torch
import transformers

LAYERS, KV_HEADS, HEAD, VOCABULARY = 2, 2, 16, 128
SHARED = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD,
    "initializer_range": 0.1,
}
GEMMA = {"model_type": "gemma3_text", "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
ARCHITECTURES = {
    "qwen3": {"model_type": "qwen3"},
    "gemma3": GEMMA,
    "gemma3_cropped": GEMMA,  # Its sliding layer keeps only the window's keys, where the other masks a whole cache.
    "qwen3_moe": {
        "model_type": "qwen3_moe",
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "experts_implementation": "batched_mm",  # The default loops over the experts that the data picks.
    },
}


class WithFlatCache(torch.nn.Module):
    """Takes and gives the KV cache as plain tensors."""

    def __init__(self, model, cropped):
        super().__init__()
        self.model, self.cache_config = model, model.config if cropped else None

    def forward(self, input_ids, attention_mask, position_ids, past):
        cache = transformers.DynamicCache(list(zip(past[::2], past[1::2], strict=True)), config=self.cache_config)
        logits = self.model(input_ids, attention_mask, position_ids, cache, use_cache=True).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def export(architecture, opset, folder):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**SHARED, **ARCHITECTURES[architecture])
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    tokens, cache = torch.randint(VOCABULARY, (2, 20)), [f"{n}.{x}" for n in range(LAYERS) for x in ("key", "value")]
    folder.mkdir()
    with torch.no_grad():
        np.savez(folder / "eager.npz", tokens=tokens[0], logits=model(tokens[:1]).logits)

    cropped = architecture.endswith("cropped")
    axes = ["window" if cropped and name.startswith("0.") else "past" for name in cache]
    past = [torch.randn(2, KV_HEADS, 11 if axis == "past" else 5, HEAD) for axis in axes]
    example = tokens[:, :3].clone(), torch.ones(2, 14, dtype=torch.int64), torch.arange(11, 14).repeat(2, 1), past
    new, total = {0: "batch", 1: "new"}, {0: "batch", 1: "total"}
    torch.onnx.export(
        WithFlatCache(model, cropped).eval(),
        example,
        folder / "model.onnx",
        dynamo=True,
        opset_version=opset,
        external_data=False,
        input_names=["input_ids", "attention_mask", "position_ids", *(f"past_key_values.{x}" for x in cache)],
        output_names=["logits", *(f"present.{x}" for x in cache)],
        dynamic_shapes=(new, total, new, [{0: "batch", 2: axis} for axis in axes]),
    )


if __name__ == "__main__":
    export(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
