"""Finds the lines of a text file that are nearest in meaning to a query, with MiniLM.

pip install ".[hub]" "tokenizers<1"
python examples/semantic_search.py notes.txt "how do I pay?"
"""

import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import lahar

REPOSITORY = "Xenova/all-MiniLM-L6-v2"


def embedder(encoder):
    """Composes mean pooling onto the encoder, so that only one unit vector a sentence is read back."""
    b = lahar.GraphBuilder()
    inputs = {name: b.input(name, dtype, shape) for name, (dtype, shape) in encoder.inputs.items()}
    mask = b.Unsqueeze(b.Cast(inputs["attention_mask"], to="float32"), [2])
    mean = b.ReduceSum(b.call(encoder, inputs)["last_hidden_state"] * mask, [1], keepdims=0)
    mean = mean / b.ReduceSum(mask, [1], keepdims=0)
    return b.build({"embedding": mean / b.ReduceL2(mean, [1])})


def embed(sentences):
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(512)
    items = (
        {"input_ids": [tokens.ids], "attention_mask": [tokens.attention_mask], "token_type_ids": [tokens.type_ids]}
        for tokens in map(tokenizer.encode, sentences)
    )
    with lahar.Runner(embedder(lahar.load(f"hf://{REPOSITORY}/onnx/model.onnx"))) as runner:
        # The mask is padded with zeros too, so padding changes no embedding.
        return np.concatenate([outputs["embedding"] for outputs in runner.stream(items, pad={"sequence_length": 8})])


def main(path, query):
    lines = [line.strip() for line in Path(path).read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    embeddings = embed([query, *lines])
    scores = embeddings[1:] @ embeddings[0]
    for number in np.argsort(-scores)[:5]:
        print(f"{scores[number]:.3f}  {lines[number]}")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 3 else sys.exit(__doc__)
