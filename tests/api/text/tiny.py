"""Whole repositories with tiny random models, written in a moment with neither the hub nor PyTorch."""

import json
from functools import cache
from itertools import count
from pathlib import Path

import numpy as np
import onnx
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

import lahar
from lahar.text import _tokenizer
from lahar.text._repository import find
from tests.answers import as_onnx, normal, onnxruntime_outputs

HEADS, KV_HEADS, HEAD, WIDTH = 2, 1, 16, 32
PIECES, VOCABULARY = 300, 320
"""The decoder's tokenizer has 300 ids, and its logits are wider, as real ones often are."""
END_OF_TEXT, START, END = 0, 1, 2
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CORPUS = [
    "the user asks the assistant, and the assistant answers the user",
    "Hello there! The system is in the other room, and the weather is nice.",
    '{"name": "one", "another": [true, false, null], "sentence": 12}',
    "café naïve 日本語 日本 😀 😀",
]


def write_json(folder, files):
    for name, contents in files.items():
        (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(contents), encoding="utf-8")


def byte_level_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special, alphabet = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"], pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=PIECES, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    return tokenizer


def sentence_piece_tokenizer(older=False):
    """As Llama 2's, with a token for each byte. The `older` files put a text's first space there with a normalizer."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    learner.train_from_iterator(CORPUS[:3], trainers.BpeTrainer(vocab_size=90, show_progress=False))
    learnt, special = json.loads(learner.to_str())["model"], ["<unk>", "<s>", "</s>"]
    pieces = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *learnt["vocab"], "▁▁"]
    vocabulary, merges = {piece: n for n, piece in enumerate(pieces)}, [*map(tuple, learnt["merges"]), ("▁", "▁")]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.add_special_tokens(special)
    if older:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


def unigram_tokenizer():
    """As T5's: its special tokens are also pieces, and a character outside the vocabulary is unknown."""
    special, pieces = ["<unk>", "<s>", "</s>"], ["▁", "▁the", "▁user", "er", *map(chr, range(33, 127))]
    tokenizer = Tokenizer(models.Unigram([(x, 0.0) for x in special] + [(x, -3.0) for x in pieces], unk_id=0))
    tokenizer.add_special_tokens(special)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    return tokenizer


def word_piece_tokenizer():
    """It keeps case, so that `do_lower_case` shows."""
    letters = [chr(code) for code in range(33, 127)]
    words = ["the", "one", "another", "sentence", "query", "##ing", "##er"]
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *letters, *(f"##{x}" for x in letters if x.isalnum()), *words]
    tokenizer = Tokenizer(models.WordPiece({piece: n for n, piece in enumerate(pieces)}, unk_token="[UNK]"))
    tokenizer.add_special_tokens(pieces[:4])
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return tokenizer


def tiny_tokenizer(folder, backend, **config):
    """Writes a repository with no model, and returns Lahar's tokenizer of it. `config` is its tokenizer_config.json."""
    write_json(folder, {"config.json": {}, "tokenizer_config.json": config})
    backend.save(str(Path(folder, "tokenizer.json")))
    return _tokenizer.Tokenizer(find(folder))


def _weights(seed):
    seeds = count(1000 * seed)
    return lambda *shape: normal(*shape, seed=next(seeds)) / np.float32(shape[0] ** 0.5)


@cache
def decoder_model(context_length=256, seed=0, layers=1, stop_bias=0.0):
    """As onnxruntime-genai's builder writes a decoder, around GroupQueryAttention."""
    b, weight = lahar.GraphBuilder(), _weights(seed)
    ids, mask = b.input("input_ids", "int64", ("batch", "new")), b.input("attention_mask", "int64", ("batch", "total"))
    angles = np.outer(np.arange(context_length), 100 ** -np.linspace(0, 1, HEAD // 2)).astype(np.float32)
    cos, sin = b.constant(np.cos(angles)), b.constant(np.sin(angles))
    ends = b.Cast(b.ReduceSum(mask, [1], keepdims=0) - 1, to=6)
    total = b.Cast(b.Gather(b.Shape(mask), 1), to=6)
    x, presents = b.Gather(weight(VOCABULARY, WIDTH) * 8, ids), {}
    for layer in range(layers):
        names = [f"{layer}.key", f"{layer}.value"]
        past = [b.input(f"past_key_values.{name}", "float32", ("batch", KV_HEADS, "past", HEAD)) for name in names]
        normed = b.SimplifiedLayerNormalization(x, 1 + weight(WIDTH))
        attended, *present = b.GroupQueryAttention(
            normed @ (2 * weight(WIDTH, (HEADS + 2 * KV_HEADS) * HEAD)), None, None, *past, ends, total, cos, sin,
            num_heads=HEADS, kv_num_heads=KV_HEADS, do_rotary=1, outputs=3,
        )  # fmt: skip
        presents |= {f"present.{name}": value for name, value in zip(names, present, strict=True)}
        x = x + attended @ weight(WIDTH, WIDTH)
    bias = np.zeros(VOCABULARY, np.float32)
    bias[[END_OF_TEXT, START]], bias[END], bias[PIECES:] = -30, stop_bias, -30
    logits = b.SimplifiedLayerNormalization(x, 1 + weight(WIDTH)) @ (2 * weight(WIDTH, VOCABULARY)) + bias
    return _typed(b.build({"logits": logits, **presents}))


def _typed(graph):
    model = as_onnx(graph)
    for output in model.graph.output:
        shape = graph.outputs[output.name].shape
        output.CopyFrom(onnx.helper.make_tensor_value_info(output.name, onnx.TensorProto.FLOAT, shape))
    return model


def tiny_decoder(folder, *, context_length=256, template=CHATML, generation=None, seed=0, layers=1, stop_bias=-30.0):
    """Writes a decoder's repository, and returns its folder.

    `stop_bias` is added to the logit of <|im_end|>. By default a reply never ends by itself; at 5 it ends after a few
    tokens. `generation` goes into generation_config.json, and a `template` of None makes a base model.
    """
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": VOCABULARY}
    special = {"bos_token": "<|endoftext|>", "eos_token": "<|im_end|>", "tokenizer_class": "PreTrainedTokenizerFast"}
    files = {
        "config.json": config | {"max_position_embeddings": context_length, "eos_token_id": END},
        "generation_config.json": {"eos_token_id": END, **(generation or {})},
        "tokenizer_config.json": special | ({"chat_template": template} if template else {}),
    }
    return _write(folder, files, byte_level_tokenizer(), decoder_model(context_length, seed, layers, stop_bias))


def decoder_logits(folder, tokens):
    """What onnxruntime gives for each of these tokens, from the decoder in this folder, with no cache."""
    model = onnx.load(Path(folder, "onnx/model.onnx"))
    feeds = {x.name: np.zeros((1, KV_HEADS, 0, HEAD), np.float32) for x in model.graph.input}
    feeds |= {"input_ids": np.int64([tokens]), "attention_mask": np.ones((1, len(tokens)), np.int64)}
    return onnxruntime_outputs(model, feeds)["logits"][0]


@cache
def encoder_model(positions=64, seed=0):
    """One layer of attention over words, positions and token types, which padding would disturb but for the mask."""
    b, weight = lahar.GraphBuilder(), _weights(seed)
    names = ("input_ids", "attention_mask", "token_type_ids")
    ids, mask, types = (b.input(name, "int64", ("batch", "sequence")) for name in names)
    places = b.Range(0, b.Gather(b.Shape(ids), 1), 1)
    x = b.Gather(weight(200, WIDTH), ids) + b.Gather(weight(positions, WIDTH), places)
    x = b.LayerNormalization(x + b.Gather(weight(2, WIDTH) / 8, types), 1 + weight(WIDTH))
    query, key, value = (x @ weight(WIDTH, WIDTH) for _ in range(3))
    hidden = (b.Unsqueeze(b.Cast(mask, to=1), [1]) - 1) * 1e9
    return _typed(
        b.build({"last_hidden_state": x + b.Softmax(query @ b.Transpose(key, perm=[0, 2, 1]) / 4 + hidden) @ value})
    )


def tiny_encoder(folder, *, max_seq_length=48, normalize=True, seed=0):
    """Writes a repository as sentence-transformers does, with mean pooling, and returns its folder."""
    kinds = ["Transformer", "Pooling", *["Normalize"] * normalize]
    files = {
        "config.json": {"architectures": ["BertModel"], "hidden_size": WIDTH, "max_position_embeddings": 64},
        "tokenizer_config.json": {
            "pad_token": "[PAD]",
            "sep_token": "[SEP]",
            "tokenizer_class": "PreTrainedTokenizerFast",
        },
        "sentence_bert_config.json": {"max_seq_length": max_seq_length, "do_lower_case": False},
        "1_Pooling/config.json": {"word_embedding_dimension": WIDTH, "pooling_mode_mean_tokens": True},
        "modules.json": [
            {
                "idx": n,
                "name": str(n),
                "path": f"{n}_{kind}" if n else "",
                "type": f"sentence_transformers.models.{kind}",
            }
            for n, kind in enumerate(kinds)
        ],
    }
    return _write(folder, files, word_piece_tokenizer(), encoder_model(seed=seed))


def encoder_embeddings(folder, texts, *, max_seq_length=48, normalize=True):
    """What `tiny_encoder` should give for these texts, from onnxruntime and NumPy, one text at a time."""
    model, tokenizer, rows = onnx.load(Path(folder, "onnx/model.onnx")), word_piece_tokenizer(), []
    tokenizer.enable_truncation(max_seq_length)
    for text in texts:
        ids = np.int64([tokenizer.encode(text).ids])
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        rows.append(onnxruntime_outputs(model, feeds)["last_hidden_state"][0].mean(0))
    return rows / np.linalg.norm(rows, axis=1, keepdims=True) if normalize else np.array(rows)


def _write(folder, files, tokenizer, model):
    write_json(folder := Path(folder), files)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "onnx").mkdir(exist_ok=True)
    onnx.save(model, folder / "onnx/model.onnx")
    return folder
