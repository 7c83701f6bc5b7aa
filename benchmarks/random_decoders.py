"""Recent decoders from `transformers`, at small sizes and with random weights, for the exporters' environment."""

import torch
import transformers

SIZES = {
    # The hidden size, a head's, the feed-forward's, an expert's, the vocabulary, and the sliding window.
    # The builder takes any layer that is as wide as the vocabulary for the last one.
    "small": (128, 32, 256, 64, 352, 8),
    "wide": (1024, 128, 3072, 1024, 8192, 128),
}
LAYERS, EXPERTS, CHOSEN, TOKENS = 4, 8, 2, 30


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
        "granitemoehybrid_mamba": {
            "layer_types": ["mamba", "attention"] * (LAYERS // 2),
            "num_local_experts": EXPERTS,
            "num_experts_per_tok": CHOSEN,
            "intermediate_size": expert,
            "shared_intermediate_size": expert,
            "mamba_n_heads": heads,
            "mamba_d_state": 16,
            "mamba_chunk_size": 16,
        },
        "qwen3_5": delta_net,
        "qwen3_5_moe": {"shared_expert_intermediate_size": expert, **experts, **delta_net},
        "qwen2_5_vl": rope(mrope_section=sections(head // 2)),
        "qwen3_vl": rope(mrope_section=sections(head // 2), mrope_interleaved=True),
    }[architecture]
    architecture = architecture.removesuffix("_mamba")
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
