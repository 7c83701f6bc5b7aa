"""Models straight from `transformers` and `diffusers`, each as whole graphs with no fallback, beside eager mode."""

import copy

import pytest
import torch
import transformers
from torch.testing import assert_close

from lahar._torch import mirrors, parts
from tests.answers import from_hub
from tests.api.torch.compiling import assert_as_eager, compiled

pytestmark = pytest.mark.no_device

slow = pytest.mark.slow
MINILM, SMOLLM2 = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"


def pretrained(repository, kind="AutoModel", dtype=torch.float32):
    from_hub(repository, "config.json")
    return getattr(transformers, kind).from_pretrained(repository, dtype=dtype).eval()


def tokens(batch, length):
    mask = torch.arange(length) < torch.linspace(length, length // 2 + 1, batch)[:, None]
    return {"input_ids": torch.randint(100, 20_000, (batch, length)), "attention_mask": mask.long()}


def two_texts(batch, length):
    return tokens(batch, length) | {"decoder_input_ids": tokens(batch, length - 2)["input_ids"]}


def pictures(batch, length):
    return {"pixel_values": torch.randn(batch, 3, 224, 224)}


def pictures_of_any_size(batch, length):
    return {"pixel_values": torch.randn(batch, 3, 14 * length, 14 * length + 28)}


def sounds(batch, length):
    return {"input_features": torch.randn(batch, 80, 3000)}


def latents(batch, length):
    side, text = 2 * length, torch.randn(batch, length, 32)
    return {
        "sample": torch.randn(batch, 4, side, side),
        "timestep": torch.tensor(length),
        "encoder_hidden_states": text,
    }


def unet():
    import diffusers

    blocks = {
        "down_block_types": ["CrossAttnDownBlock2D", "DownBlock2D"],
        "up_block_types": ["UpBlock2D", "CrossAttnUpBlock2D"],
    }
    return diffusers.UNet2DConditionModel(
        block_out_channels=[32, 64], layers_per_block=1, cross_attention_dim=32, **blocks
    ).eval()


def small_mixtral():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(vocab_size=20_000, num_hidden_layers=2, num_local_experts=4, **sizes)
    return transformers.MixtralForCausalLM(config).eval()


MODELS = {
    "minilm": (lambda: pretrained(MINILM), tokens),
    "resnet50": (lambda: pretrained("microsoft/resnet-50", "AutoModelForImageClassification"), pictures_of_any_size),
    "vit": (lambda: pretrained("google/vit-base-patch16-224", "AutoModelForImageClassification"), pictures),
    "dinov2": (lambda: pretrained("facebook/dinov2-small"), pictures_of_any_size),
    "whisper": (lambda: pretrained("openai/whisper-tiny").encoder, sounds),
    "t5": (lambda: pretrained("google-t5/t5-small", "AutoModelForSeq2SeqLM"), two_texts),
    "gpt2": (lambda: pretrained("openai-community/gpt2", "AutoModelForCausalLM"), tokens),
    "smollm2": (lambda: pretrained(SMOLLM2, "AutoModelForCausalLM"), tokens),
    "mixtral": (small_mixtral, tokens),
    "unet": (unet, latents),
}


def error(got, expected):
    return float((got.double() - expected.double()).norm() / expected.double().norm())


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        pytest.param(name, dtype, marks=[slow] * ((name, dtype) != ("minilm", "float32")))
        for name in MODELS
        for dtype in ("float32", "bfloat16")
    ],
)
def test_a_model_agrees_with_eager_mode_at_changing_sizes(name, dtype):
    """In bfloat16 each order of summing gives other numbers, so Lahar must be about as near float32 as eager is."""
    (make, inputs), dtype = MODELS[name], getattr(torch, dtype)
    model = make().to(dtype)
    fast, exact = compiled(model), copy.deepcopy(model).float()
    for size in [(1, 8), (2, 11), (3, 6)]:
        given = {key: x.to(dtype) if x.is_floating_point() else x for key, x in inputs(*size).items()}
        got, expected = fast(**given)[0], model(**given)[0]
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
        if dtype == torch.float32:
            assert error(got, expected) < 1e-4
        else:
            truth = exact(**{key: x.float() if x.is_floating_point() else x for key, x in given.items()})[0]
            assert error(got, truth) < 2 * error(expected, truth)


def test_the_experts_of_transformers_run_on_the_device():
    import transformers.integrations.moe  # noqa: F401, since that defines the operator.

    x, experts = torch.randn(7, 16), torch.randn(3, 16, 8)
    calls = [(x, experts, torch.tensor(ends, dtype=torch.int32)) for ends in ([2, 2, 7], [0, 7, 7], [1, 3, 4])]
    assert_as_eager(lambda *given: torch.ops.transformers.grouped_mm_fallback(*given), *calls)


def small_llama():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=20_000, num_hidden_layers=2, initializer_range=0.3, **sizes)
    return transformers.LlamaForCausalLM(config).eval()


@pytest.mark.parametrize("cache", [pytest.param(None, marks=slow), "static"])
@pytest.mark.parametrize(
    "make", [small_llama, *(pytest.param(MODELS[x][0], marks=slow, id=x) for x in ("gpt2", "smollm2", "t5"))]
)
def test_generate_gives_eagers_tokens(make, cache):
    model, prompts = make(), [tokens(1, length) for length in (5, 9)]
    options = {"min_new_tokens": 8, "max_new_tokens": 8, "do_sample": False, "cache_implementation": cache}
    expected = [model.generate(**prompt, **options).tolist() for prompt in prompts]
    model.forward = compiled(model.forward)
    assert [model.generate(**prompt, **options).tolist() for prompt in prompts] == expected


def test_a_token_moves_no_whole_static_cache(monkeypatch):
    model, moved = small_llama(), []
    for module in mirrors, parts:
        monkeypatch.setattr(
            module, "as_array", lambda x, view=module.as_array, **k: moved[-1].append(x.shape) or view(x, **k)
        )
    forward = compiled(model.forward)
    model.forward = lambda **given: moved.append([]) or forward(**given)
    cache = transformers.StaticCache(model.config, max_cache_len=777)  # A cache of a few kilobytes is compared.
    model.generate(torch.tensor([[5, 6, 7]]), cache=cache, min_new_tokens=5, max_new_tokens=5)
    whole = [shapes.count(cache.layers[0].keys.shape) for shapes in moved]
    assert (sum(whole[:2]) >= 4, whole[2:]) == (True, [0, 0, 0])


@slow
def test_sentence_transformers_and_pipeline_take_a_module_that_is_compiled_in_place():
    from sentence_transformers import SentenceTransformer

    from_hub(MINILM, "config.json")
    texts, options = (
        ["A lahar is a river of mud.", "Hi", "I love this, and more than that I could not say."],
        {"fallback": False},
    )
    encoder = SentenceTransformer(MINILM, device="cpu")
    expected = encoder.encode(texts, batch_size=2)
    encoder.compile(backend="lahar", fullgraph=True, options=options)
    counted = torch._dynamo.utils.counters["stats"]
    counted.clear()
    assert_close(encoder.encode(texts, batch_size=2), expected, atol=1e-5, rtol=0)
    assert counted.pop("unique_graphs")

    classify = transformers.pipeline(
        "text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    )
    expected = classify(texts)
    classify.model.compile(backend="lahar", fullgraph=True, options=options)
    assert classify(texts) == [x | {"score": pytest.approx(x["score"], abs=1e-5)} for x in expected]
    assert counted.pop("unique_graphs")
