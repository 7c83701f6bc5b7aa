"""Small checkpoints with random weights: each architecture that Lahar converts, and what changes its arithmetic."""

import torch
import transformers

VOCABULARY, POSITIONS, WINDOW = 96, 64, 6
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": POSITIONS,
    "initializer_range": 0.15,
    "pad_token_id": 1,
    "bos_token_id": 0,
    "eos_token_id": None,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
ALTERNATING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
QWEN_WINDOW = {"sliding_window": WINDOW, "use_sliding_window": True, "max_window_layers": 1}
GEMMA3 = GROUPED | ALTERNATING | {"query_pre_attn_scalar": 24}


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


LLAMA3 = rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=16)
YARN = rope("yarn", factor=4.0, original_max_position_embeddings=16)
LONGROPE = {"original_max_position_embeddings": 40} | rope(
    "longrope", short_factor=[1 + n / 8 for n in range(8)], long_factor=[2.0 + n for n in range(8)]
)
TWO_ROPES = {
    "full_attention": rope("linear", factor=8.0)["rope_parameters"],
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
}
DECODERS = {
    "cohere": GROUPED | {"use_qk_norm": True},
    "cohere2": GROUPED | ALTERNATING,
    "gemma": GROUPED,
    "gemma2": GEMMA3 | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3": GEMMA3,
    "gemma3_text": GEMMA3 | {"rope_parameters": TWO_ROPES},
    "gemma3_text/softcap": GEMMA3 | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gpt2": {},
    "gpt2/scaled by layer": {"scale_attn_by_inverse_layer_idx": True, "reorder_and_upcast_attn": True},
    "gpt2/unscaled": {"scale_attn_weights": False},
    "gpt_neox": {},
    "gpt_neox/sequential": {"use_parallel_residual": False},
    "granite": {
        "embedding_multiplier": 3,
        "residual_multiplier": 0.5,
        "attention_multiplier": 0.1,
        "logits_scaling": 2,
    },
    "llama": GROUPED,
    "llama/biases": {"attention_bias": True, "mlp_bias": True},
    "llama/dynamic": rope("dynamic", factor=4.0),
    "llama/linear": rope("linear", factor=4.0),
    "llama/llama3": LLAMA3,
    "llama/tied, with wide heads": {"tie_word_embeddings": True, "head_dim": 32, "hidden_act": "gelu"},
    "llama/yarn": YARN,
    "ministral": GROUPED | ALTERNATING,
    "mistral": GROUPED | {"sliding_window": WINDOW},
    "mistral/no window": GROUPED | {"sliding_window": None},
    "olmo": {"clip_qkv": 1.0},
    "olmo2": GROUPED,
    "olmo3": GROUPED | ALTERNATING,
    "phi": {"qk_layernorm": True},
    "phi3": GROUPED | {"sliding_window": WINDOW},
    "phi3/longrope": LONGROPE,
    "phi3/partial": rope("default", partial_rotary_factor=0.75),
    "qwen2": GROUPED | {"sliding_window": WINDOW, "use_sliding_window": False},
    "qwen2/window": GROUPED | QWEN_WINDOW | YARN,
    "qwen3": GROUPED | {"tie_word_embeddings": True},
    "qwen3/window": GROUPED | QWEN_WINDOW | {"attention_bias": True},
    "smollm3": GROUPED | {"no_rope_layer_interval": 2},
    "smollm3/window": GROUPED | {"no_rope_layer_interval": 2, "sliding_window": WINDOW, "use_sliding_window": True},
    "starcoder2": GROUPED | {"sliding_window": WINDOW},
}
ENCODERS = {
    "albert": {"embedding_size": 32},
    "bert": {},
    "bert/relu": {"hidden_act": "relu", "layer_norm_eps": 1e-2},
    "camembert": {},
    "distilbert": {"hidden_dim": 160},
    "electra": {"embedding_size": 32},
    "gemma3_text": GEMMA3 | {"use_bidirectional_attention": True},
    "modernbert": {"local_attention": WINDOW, "global_attn_every_n_layers": 2, "cls_token_id": 0, "sep_token_id": 2},
    "mpnet": {},
    "qwen2": GROUPED,
    "qwen3": GROUPED,
    "roberta": {"type_vocab_size": 1},
    "xlm-roberta": {"type_vocab_size": 1},
}


@torch.no_grad()
def checkpoint(folder, case, *, is_decoder=True, dtype=torch.float32, max_shard_size="1GB", **changes):
    """Saves one of the cases, and returns the model as transformers loads it, in float32 and with plain attention.

    Its norms and biases are random too, so that leaving one out changes the answer.
    """
    architecture, settings = case.partition("/")[0], SIZES | (DECODERS if is_decoder else ENCODERS)[case] | changes
    if architecture == "gemma3":
        vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
        settings = {"text_config": settings, "vision_config": vision | {"image_size": 32}, "mm_tokens_per_image": 4}
    kind = transformers.AutoModelForCausalLM if is_decoder else transformers.AutoModel
    torch.manual_seed(0)
    model = kind.from_config(transformers.AutoConfig.for_model(architecture, **settings))
    for vector in (x for x in model.parameters() if x.ndim == 1):
        vector += 0.1 * torch.randn_like(vector)
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    return kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
