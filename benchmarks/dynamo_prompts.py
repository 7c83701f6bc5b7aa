"""Exports a decoder of random_decoders.py by `torch.onnx.export(dynamo=True)`, for prompts alone and with no cache.

It runs in the exporters' environment (exports.py), and takes an architecture and a folder. There it writes
model.onnx, and eager.npz with some tokens and the logits that eager PyTorch gives for them.
"""

import sys
from pathlib import Path

import numpy as np
import torch

from benchmarks.random_decoders import TOKENS, configuration, random_model


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids):
        return self.model(input_ids, use_cache=False).logits


@torch.no_grad()
def export(architecture, folder):
    torch.manual_seed(0)
    model = random_model(config := configuration(architecture, "small"))
    tokens = torch.randint(3, config.get_text_config().vocab_size, (1, TOKENS))
    folder.mkdir()
    np.savez(folder / "eager.npz", tokens=tokens[0], logits=Logits(model)(tokens))
    model.set_experts_implementation("batched_mm")  # The default loops over the experts that the data picks.
    torch.onnx.export(
        Logits(model).eval(),
        (tokens,),
        folder / "model.onnx",
        dynamo=True,
        external_data=False,
        output_names=["logits"],
        dynamic_shapes=({1: torch.export.Dim.AUTO},),
    )


if __name__ == "__main__":
    export(sys.argv[1], Path(sys.argv[2]))
