"""Exports a decoder with seeded random weights, by onnxruntime-genai's model builder.

It runs in the exporters' environment (exports.py), and takes an architecture, a size, a precision and a folder. There
it writes model.onnx, and eager.npz with some tokens and the logits that eager PyTorch gives for them.
"""

import runpy
import sys
import tempfile
from pathlib import Path

import numpy as np
import safetensors.torch
import tokenizers
import torch
import transformers

from benchmarks.random_decoders import TOKENS, configuration, random_model

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def experts_in_mxfp4(model):
    """Gives gpt-oss's experts weights that MXFP4 holds exactly, and returns those as its real checkpoint has them."""
    tensors = {}
    for name, weights in model.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, depth, columns = weights.shape
            codes = torch.randint(16, (experts, columns, depth // 32, 32), dtype=torch.uint8)
            exponents = torch.randint(2, codes.shape[:-1]) - 2 - depth.bit_length() // 2
            weights.copy_((FP4[codes.long()] * 2.0 ** exponents[..., None]).flatten(2).mT)
            tensors[f"{name}_blocks"] = codes[..., 0::2] | codes[..., 1::2] << 4
            tensors[f"{name}_scales"] = (exponents + 127).to(torch.uint8)
    return tensors


@torch.no_grad()
def export(architecture, size, precision, folder):
    torch.manual_seed(0)
    model = random_model(config := configuration(architecture, size))
    packed = experts_in_mxfp4(model) if architecture == "gpt_oss" else {}
    tokens = torch.randint(3, config.get_text_config().vocab_size, (1, TOKENS))
    with tempfile.TemporaryDirectory() as checkpoint:
        model.save_pretrained(checkpoint)
        if architecture == "gemma3_text":  # The builder reads its rotary bases only as transformers 4 wrote them.
            local, full = (config.rope_parameters[f"{kind}_attention"] for kind in ("sliding", "full"))
            config.rope_parameters |= full
            config.to_json_file(Path(checkpoint, "config.json"))
            type(config).rope_local_base_freq = local["rope_theta"]
        weights = Path(checkpoint, "model.safetensors")
        safetensors.torch.save_file(safetensors.torch.load(weights.read_bytes()) | packed, weights, {"format": "pt"})
        words = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 1, "c": 2}, []))
        transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(checkpoint)
        options = ["--extra_options", "hf_token=false", "exclude_embeds=false"]
        sys.argv[1:] = [
            "-i",
            checkpoint,
            "-c",
            f"{checkpoint}/cache",
            "-o",
            folder,
            "-p",
            precision,
            "-e",
            "cpu",
            *options,
        ]
        runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")
    np.savez(Path(folder, "eager.npz"), tokens=tokens[0], logits=model(tokens, use_cache=False).logits)


if __name__ == "__main__":
    export(*sys.argv[1:])
