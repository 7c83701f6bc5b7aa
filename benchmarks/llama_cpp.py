"""llama.cpp as a peer: conda-forge's build, on a model of SmolLM2's shape with random weights in 4 bits."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import smollm2
from benchmarks.timing import TOOLS, Unavailable


def program(name):
    if not (path := TOOLS / "llama.cpp/bin" / name).exists():
        if not (conda := next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)):
            raise Unavailable("llama.cpp comes from conda-forge, so it needs micromamba or conda")
        channel = "--override-channels", "-c", "conda-forge"
        if subprocess.call([conda, "create", "-q", "-y", "-p", path.parent.parent, *channel, "llama.cpp"]):
            raise Unavailable("llama.cpp could not be installed from conda-forge")
    return path


def model():
    if not (path := TOOLS / "smollm2-q4_0.gguf").exists():
        with tempfile.TemporaryDirectory(dir=TOOLS) as scratch:
            _write_gguf(wide := Path(scratch, "f16.gguf"))
            narrow = Path(scratch, "q4_0.gguf")
            subprocess.run([program("llama-quantize"), wide, narrow, "Q4_0"], check=True, capture_output=True)
            narrow.rename(path)
    return path


def on_the_first_device(*command):
    """By itself, llama.cpp passes a software driver over."""
    return command, {"GGML_VK_VISIBLE_DEVICES": "0"} | os.environ


def seconds_a_token(generated=0, prompt=0, rounds=3, wrap=on_the_first_device):
    """On Vulkan, from an empty context. `wrap` turns a command into the command and the environment to run."""
    options = "-p", str(prompt), "-n", str(generated), "-r", str(rounds), "-ngl", "99", "-o", "json"
    command, environment = wrap(program("llama-bench"), "-m", model(), *options)
    process = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
    if process.returncode:
        raise Unavailable(f"llama-bench failed: {process.stderr.strip().splitlines()[-1][:100]}")
    (result,) = json.loads(process.stdout)
    if not result["gpu_info"]:
        raise Unavailable("llama.cpp found no Vulkan device")
    return 1 / result["avg_ts"]


def _write_gguf(path):
    import gguf

    writer, random = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    width, keys, wide = smollm2.WIDTH, smollm2.KV_HEADS * smollm2.HEAD_SIZE, smollm2.FEED_FORWARD
    writer.add_context_length(8192)
    writer.add_embedding_length(width)
    writer.add_block_count(smollm2.LAYERS)
    writer.add_feed_forward_length(wide)
    writer.add_head_count(smollm2.HEADS)
    writer.add_head_count_kv(smollm2.KV_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(smollm2.VOCABULARY)
    block = {
        **dict.fromkeys(["attn_norm", "ffn_norm"], (width,)),
        **dict.fromkeys(["attn_q", "attn_output"], (width, width)),
        **dict.fromkeys(["attn_k", "attn_v"], (keys, width)),
        **dict.fromkeys(["ffn_gate", "ffn_up"], (wide, width)),
        "ffn_down": (width, wide),
    }
    shapes = {"token_embd": (smollm2.VOCABULARY, width), "output_norm": (width,)}
    shapes |= {f"blk.{layer}.{name}": shape for layer in range(smollm2.LAYERS) for name, shape in block.items()}
    for name, shape in shapes.items():
        weight = 0.02 * random.standard_normal(shape, np.float32)
        writer.add_tensor(f"{name}.weight", weight.astype(np.float16) if len(shape) == 2 else 1 + weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
