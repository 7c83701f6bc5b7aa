"""SmolLM2-135M-Instruct's shape, its exports, and the feeds for its first run."""

from contextlib import ExitStack

import numpy as np

from benchmarks import exports
from benchmarks.conversations import token_feeds
from lahar.graphs.passes.quantized.dot_products import has_dot_products
from lahar.workers.vulkan.backend import VulkanBackend

LAYERS, WIDTH, HEADS, KV_HEADS, HEAD_SIZE, FEED_FORWARD, VOCABULARY = 30, 576, 9, 3, 64, 1536, 49152
EXPORTS = ("int4", "fp32", "optimum")


def exported(export):
    return exports.folder(f"smollm2/{export}") / "model.onnx"


def int4_tolerance(device, exact):
    """A GPU that rounds activations to bytes moves the 4-bit export's logits by up to 2, as onnxruntime does."""
    with ExitStack() as owner:
        rounds = device != "host" and has_dot_products(VulkanBackend(owner, device, 1, 1).target)
    return 0.2 if rounds else exact


def first_feeds(inputs, tokens):
    """For a model with these inputs, with its empty KV cache."""
    made = token_feeds({name: len(shape) for name, (_, shape) in inputs.items()}, tokens)
    return {name: made.get(name, np.zeros((1, KV_HEADS, 0, HEAD_SIZE), np.float32)) for name in inputs}
