"""Embeddings are those that sentence-transformers makes from the same files."""

import json
import random

import numpy as np
import onnx
import pytest
import torch
import trio
from safetensors.numpy import save_file
from sentence_transformers import SentenceTransformer
from transformers import BertConfig, BertModel
from transformers.modeling_outputs import BaseModelOutput

import lahar
import lahar.text
from benchmarks import embeddings
from lahar._server.openai.embedding import Embedder
from lahar._server.openai.memory import MemoryQueue
from lahar.scheduler.requests import concatenating
from lahar.text._encoder import BATCH_PADDING, BATCH_TOKENS, Encoder
from lahar.text._repository import find
from tests.answers import assert_close, from_hub, normal, onnxruntime_outputs
from tests.api.text.tiny import WIDTH, encoder_embeddings, tiny_encoder, write_json

TEXTS = ["one sentence", "Another One", "", "the " * 100, "  [SEP] é 😀 ", "a, b and c"]
POOLING, SETTINGS, MODEL = "1_Pooling/config.json", "sentence_bert_config.json", "config_sentence_transformers.json"
MODES = ["lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"]
PROMPTED = {MODEL: {"prompts": {"query": "query: ", "other": "x"}, "default_prompt_name": "query"}}
EVERY_MODE = {POOLING: {"embedding_dimension": WIDTH, "pooling_mode": MODES, "include_prompt": False}, **PROMPTED}


def modules(*kinds):
    return [
        {"idx": n, "name": str(n), "path": f"{n}_{kind}" if n else "", "type": f"sentence_transformers.models.{kind}"}
        for n, kind in enumerate(["Transformer", *kinds])
    ]


def encoder_of(folder):
    return Encoder(find(folder), lahar.load(folder / "onnx/model.onnx"))


def embed(folder, texts, device="host"):
    encoder = encoder_of(folder)
    vectors = np.full((len(texts), encoder.dimensions), np.nan, np.float32)
    with lahar.Runner(encoder.graph, device) as runner:
        for indices, feeds in encoder.batches(encoder.tokenize(texts)):
            vectors[indices] = runner.run(feeds)["embeddings"]
    return vectors


def peer_of(folder):
    """sentence-transformers reads the folder, and onnxruntime stands in for the PyTorch model that it would run."""
    config = BertConfig(vocab_size=200, hidden_size=WIDTH, num_hidden_layers=0, num_attention_heads=1)
    config.max_position_embeddings = 64
    BertModel(config).save_pretrained(folder)
    peer, model = SentenceTransformer(str(folder), device="cpu"), onnx.load(folder / "onnx/model.onnx")

    def forward(input_ids, attention_mask, **_):
        feeds = {"input_ids": input_ids, "attention_mask": attention_mask, "token_type_ids": 0 * input_ids}
        hidden = onnxruntime_outputs(model, {name: x.numpy() for name, x in feeds.items()})["last_hidden_state"]
        return BaseModelOutput(torch.from_numpy(hidden))

    peer[0].auto_model.forward = forward
    return peer


CASES = {
    "as written": {},
    "no modules": {"modules.json": None, SETTINGS: None},
    "older flags": {
        POOLING: {"word_embedding_dimension": WIDTH, "pooling_mode_lasttoken": True, "pooling_mode_cls_token": True}
    },
    "one mode": {POOLING: {"embedding_dimension": WIDTH, "pooling_mode": "max"}},
    "lower case and short": {SETTINGS: {"max_seq_length": 5, "do_lower_case": True}},
    "a prompt": PROMPTED,
    "cut to 8 dimensions": {MODEL: {"truncate_dim": 8}},
    "berts own class": {"tokenizer_config.json": {"tokenizer_class": "BertTokenizer", "do_lower_case": True}},
}


@pytest.mark.no_device
@pytest.mark.parametrize("case", CASES)
def test_the_repositorys_files_are_followed(tmp_path, case):
    write_json(tiny_encoder(tmp_path), CASES[case])
    for name in (name for name, contents in CASES[case].items() if contents is None):
        (tmp_path / name).unlink()
    assert_close(embed(tmp_path, TEXTS), peer_of(tmp_path).encode(TEXTS))


def test_every_mode_of_pooling_can_leave_out_the_prompt(tmp_path, device):
    write_json(tiny_encoder(tmp_path, normalize=False), EVERY_MODE)
    assert_close(embed(tmp_path, TEXTS, device), peer_of(tmp_path).encode(TEXTS))


@pytest.mark.no_device
def test_dense_layers_work_in_the_older_format_and_as_it_is_saved_today(tmp_path):
    older, newer = tiny_encoder(tmp_path / "older", max_seq_length=20), tmp_path / "newer"
    last = {"bias": False, "activation_function": "torch.nn.modules.activation.GELU", "use_residual": True}
    files = {
        "modules.json": modules("Pooling", "Dense", "Dense", "Normalize"),
        "2_Dense/config.json": {"in_features": WIDTH, "out_features": 16},
        "3_Dense/config.json": {"in_features": 16, "out_features": 8, **last},
    }
    write_json(older, files)
    save_file({"linear.weight": normal(16, WIDTH) / 8, "linear.bias": normal(16)}, older / "2_Dense/model.safetensors")
    weights = {"linear.weight": normal(8, 16), "residual.weight": normal(8, 16, seed=1)}
    save_file(weights, older / "3_Dense/model.safetensors")
    expected = (peer := peer_of(older)).encode(TEXTS)
    assert_close(embed(older, TEXTS), expected)
    peer.save(str(newer), create_model_card=False)
    (older / "onnx").rename(newer / "onnx")
    assert "max_seq_length" not in json.loads((newer / SETTINGS).read_text())
    assert_close(embed(newer, TEXTS), expected)


@pytest.mark.no_device
@pytest.mark.parametrize(
    ("files", "error", "says"),
    [
        ({"modules.json": modules("Pooling", "LSTM")}, lahar.UnsupportedError, "LSTM"),
        ({"modules.json": modules("Dense", "Pooling")}, lahar.UnsupportedError, "Dense"),
        ({"modules.json": modules()}, lahar.UnsupportedError, "no Pooling"),
        ({"modules.json": modules("Pooling", "Dense")}, lahar.FormatError, "2_Dense/config.json"),
        (
            {"modules.json": modules("Pooling", "Dense"), "2_Dense/config.json": {}},
            lahar.UnsupportedError,
            "safetensors",
        ),
        ({"modules.json": {"a": 1}}, lahar.FormatError, "list of modules"),
        ({POOLING: {"pooling_mode": "median"}}, lahar.UnsupportedError, "median"),
        ({SETTINGS: {"transformer_task": "fill-mask"}}, lahar.UnsupportedError, "transformer_task"),
        ({MODEL: {"default_prompt_name": "query"}}, lahar.FormatError, "no prompt named 'query'"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(tmp_path, files, error, says):
    write_json(tiny_encoder(tmp_path), files)
    with pytest.raises(error, match=says):
        encoder_of(tmp_path)


@pytest.mark.no_device
def test_bad_texts_get_clear_errors(tmp_path):
    encoder = encoder_of(tiny_encoder(tmp_path))
    for texts, says in [("one", "list of strings"), (None, "list"), (["a", 1], "text 1"), (["\ud800"], "surrogate")]:
        with pytest.raises(lahar.InputError, match=says):
            encoder.tokenize(texts)
    for tokens in ([[5], []], [[5], [5] * 49]):
        with pytest.raises(lahar.InputError, match="text 1 has"):
            list(encoder.batches(tokens))


@pytest.mark.no_device
def test_batches_hold_each_text_once_within_their_budgets(tmp_path):
    encoder, chance = encoder_of(tiny_encoder(tmp_path)), random.Random(0)
    for count in (0, 1, 2, 30, 2000):
        tokens = [[index] * chance.randint(1, 48) for index in range(count)]
        found, batches = {}, list(encoder.batches(tokens))
        for indices, feeds in batches:
            ids, mask = feeds["input_ids"], feeds["attention_mask"]
            assert ids.size <= BATCH_TOKENS and (mask == 0).sum() <= BATCH_PADDING
            found |= {index: row[kept == 1].tolist() for index, row, kept in zip(indices, ids, mask, strict=True)}
        assert found == dict(enumerate(tokens)) and sum(len(indices) for indices, _ in batches) == count
        assert len(batches) <= 3 + count // 60


@pytest.mark.slow
@pytest.mark.parametrize("name", [embeddings.MODEL, "Xenova/all-MiniLM-L6-v2", "intfloat/e5-small-v2"])
def test_real_models_agree_with_sentence_transformers(name):
    from_hub(name, "config.json")
    texts = [*embeddings.sentences(40), *TEXTS, "word " * 600]
    with lahar.text.load(name) as model:
        ours = model.embed(texts)
    peer = SentenceTransformer(name.replace("Xenova", "sentence-transformers"), device="cpu")
    if name.startswith("Xenova"):  # It has no files for pooling, so it gets the plain mean and the whole context.
        peer.max_seq_length = 512
        del peer[2]
    assert_close(ours, peer.encode(texts), 1e-4)


@pytest.mark.no_device
async def test_served_texts_of_similar_lengths_share_a_batch(tmp_path, monkeypatch):
    encoder, joined, join = encoder_of(tiny_encoder(tmp_path, max_seq_length=14)), [], concatenating.join
    monkeypatch.setattr(concatenating, "join", lambda items, axes: joined.append(len(items)) or join(items, axes))
    texts = [" ".join("a" * words) for words in (1, 3, 6, 7, 9, 12)]  # Three fit 8 tokens, and three the model's 14.
    vectors = np.empty((len(texts), WIDTH), np.float32)

    async def ask(number):
        vectors[number] = await embedder.embed(encoder.tokenize([texts[number]]))

    async with lahar.open_engine("host") as engine, trio.open_nursery() as nursery:
        embedder = Embedder(encoder, await engine.load(encoder.graph, max_batch=3, max_delay=5), MemoryQueue())
        for number in range(len(texts)):
            nursery.start_soon(ask, number)
    assert joined == [3, 3]
    assert_close(vectors, encoder_embeddings(tmp_path, texts))
