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

SIZES = {
    # The hidden size, a head's, the feed-forward's, an expert's, the vocabulary, and the sliding window.
    # The builder takes any layer that is as wide as the vocabulary for the last one.
    "small": (128, 32, 256, 64, 352, 8),
    "wide": (1024, 128, 3072, 1024, 8192, 128),
}
LAYERS, EXPERTS, CHOSEN, TOKENS = 4, 8, 2, 30
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def configuration(architecture, size):
    hidden, head, feed_forward, expert, vocabulary, window = SIZES[size]
    heads = hidden // head
    shared = {
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": feed_forward,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // 2,
        "head_dim": head,
        "max_position_embeddings": 4096,
        "initializer_range": hidden**-0.5,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }

    def alternating(kind):
        return {"layer_types": [kind, "full_attention"] * (LAYERS // 2)}

    def rope(**more):
        return {"rope_parameters": {"rope_type": "default", "rope_theta": 10_000.0, **more}}

    def sections(angles):
        return [angles // 2, angles // 4, angles // 4]

    sliding = {"sliding_window": window, **alternating("sliding_attention")}
    experts = {"num_experts": EXPERTS, "num_experts_per_tok": CHOSEN, "moe_intermediate_size": expert}
    gemma = {"query_pre_attn_scalar": head, **sliding}
    delta_net = {
        **alternating("linear_attention"),
        **rope(partial_rotary_factor=0.25, mrope_section=sections(head // 8), mrope_interleaved=True),
        "linear_num_key_heads": heads // 2,
        "linear_num_value_heads": heads,
        "linear_key_head_dim": head,
        "linear_value_head_dim": head,
    }
    own = {
        "qwen3": {},
        "mistral": {"sliding_window": window},
        "gemma2": gemma,
        "gemma3_text": gemma,
        "gpt_oss": {
            "num_local_experts": EXPERTS,
            "num_experts_per_tok": CHOSEN,
            "intermediate_size": expert,
            **sliding,
        },
        "lfm2": {"block_auto_adjust_ff_dim": False, **alternating("conv")},
        "lfm2_moe": {"num_dense_layers": 1, **experts, **alternating("conv")},
        "granitemoehybrid": {
            "layer_types": ["attention"] * LAYERS,
            "num_local_experts": 0,
            "shared_intermediate_size": feed_forward,
            "position_embedding_type": "rope",
            "attention_multiplier": head**-0.5,
            "residual_multiplier": 0.5,
            "mamba_n_heads": heads,
        },
        "qwen3_5": delta_net,
        "qwen3_5_moe": {"shared_expert_intermediate_size": expert, **experts, **delta_net},
        "qwen2_5_vl": rope(mrope_section=sections(head // 2)),
        "qwen3_vl": rope(mrope_section=sections(head // 2), mrope_interleaved=True),
    }[architecture]
    if "vision_config" not in transformers.CONFIG_MAPPING[architecture].sub_configs:
        return transformers.AutoConfig.for_model(architecture, **shared | own)
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": hidden}
    return transformers.AutoConfig.for_model(architecture, text_config=shared | own, vision_config=vision)


def random_model(config):
    """Its norms, biases and sinks are random too, so that leaving one out changes the answer."""
    sees = "vision_config" in config.sub_configs
    model = (transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM).from_config(
        config
    )
    for vector in model.parameters():
        if vector.ndim == 1:
            vector += 0.1 * torch.randn_like(vector)
    return model.eval()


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
