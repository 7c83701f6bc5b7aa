"""llama.cpp as a peer: conda-forge's build, on SmolLM2-135M-Instruct, or on random weights of its shape."""

import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import exports, smollm2
from benchmarks.timing import TOOLS, Unavailable
from lahar.text._repository import find


def program(name):
    if not (path := TOOLS / "llama.cpp/bin" / name).exists():
        if not (conda := next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)):
            raise Unavailable("llama.cpp comes from conda-forge, so it needs micromamba or conda")
        channel = "--override-channels", "-c", "conda-forge"
        if subprocess.call([conda, "create", "-q", "-y", "-p", path.parent.parent, *channel, "llama.cpp"]):
            raise Unavailable("llama.cpp could not be installed from conda-forge")
    return path


def vulkan_library():
    """ggml's Vulkan back end, with its shaders. Even the package's builds for the CPU have it."""
    if not (path := program("llama-bench").parent.parent / "lib/libggml-vulkan.so").exists():
        raise Unavailable("this build of llama.cpp has no Vulkan back end")
    return path


def model():
    """Random weights in Q4_0, with no tokenizer. They need no download."""
    return _made("smollm2-q4_0.gguf", lambda path: _quantize(_write_random, path))


def real_model():
    """The real SmolLM2-135M-Instruct in Q4_0, with its tokenizer and its chat template."""
    return _made("smollm2-instruct-q4_0.gguf", lambda path: _quantize(_write_real, path))


def unquantised_real_model():
    return _made("smollm2-instruct-f16.gguf", _write_real)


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


def perplexity(path, text, context):
    """On the CPU, over the second half of each whole stretch of `context` tokens in a text file."""
    options = "-m", path, "-f", text, "-c", str(context), "-b", str(context), "--device", "none"
    process = subprocess.run([program("llama-perplexity"), *options], capture_output=True, text=True, errors="replace")
    if not (found := re.search(r"Final estimate: PPL = ([\d.]+)", process.stdout + process.stderr)):
        raise Unavailable(f"llama-perplexity failed: {process.stderr.strip().splitlines()[-1][:100]}")
    return float(found[1])


def _made(name, write):
    if not (path := TOOLS / name).exists():
        TOOLS.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=TOOLS) as scratch:
            write(partial := Path(scratch, name))
            partial.rename(path)
    return path


def _quantize(write, path):
    write(wide := path.with_name("f16.gguf"))
    subprocess.run([program("llama-quantize"), wide, path, "Q4_0"], check=True, capture_output=True)


def _writer(path):
    import gguf

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(8192)
    writer.add_embedding_length(smollm2.WIDTH)
    writer.add_block_count(smollm2.LAYERS)
    writer.add_feed_forward_length(smollm2.FEED_FORWARD)
    writer.add_head_count(smollm2.HEADS)
    writer.add_head_count_kv(smollm2.KV_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(smollm2.VOCABULARY)
    return writer


def _finish(writer, weights):
    for name, weight in weights:
        writer.add_tensor(name, weight.astype(np.float16 if weight.ndim == 2 else np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _write_random(path):
    writer, random = _writer(path), np.random.default_rng(0)
    writer.add_tokenizer_model("none")
    width, keys, wide = smollm2.WIDTH, smollm2.KV_HEADS * smollm2.HEAD_SIZE, smollm2.FEED_FORWARD
    block = {
        **dict.fromkeys(["attn_norm", "ffn_norm"], (width,)),
        **dict.fromkeys(["attn_q", "attn_output"], (width, width)),
        **dict.fromkeys(["attn_k", "attn_v"], (keys, width)),
        **dict.fromkeys(["ffn_gate", "ffn_up"], (wide, width)),
        "ffn_down": (width, wide),
    }
    shapes = {"token_embd": (smollm2.VOCABULARY, width), "output_norm": (width,)}
    shapes |= {f"blk.{layer}.{name}": shape for layer in range(smollm2.LAYERS) for name, shape in block.items()}
    noise = {name: 0.02 * random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    _finish(writer, ((f"{name}.weight", x + (x.ndim == 1)) for name, x in noise.items()))


def _write_real(path):
    import gguf
    import safetensors.torch

    repository, writer = find(exports.SMOLLM2), _writer(path)
    writer.add_rope_freq_base(repository.json("config.json")["rope_theta"])
    _add_tokenizer(writer, repository)
    names, weights = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, smollm2.LAYERS), {}
    for name, tensor in safetensors.torch.load_file(repository.fetch("model.safetensors")).items():
        weight = tensor.float().numpy()
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, and transformers a head's halves.
            weight = weight.reshape(-1, 2, smollm2.HEAD_SIZE // 2, smollm2.WIDTH).swapaxes(1, 2).reshape(weight.shape)
        weights[names.get_name(name, try_suffixes=[".weight"])] = weight
    _finish(writer, weights.items())


def _add_tokenizer(writer, repository):
    import gguf

    tokenizer, config = repository.json("tokenizer.json"), repository.json("config.json")
    ids, special = tokenizer["model"]["vocab"], {token["id"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(ids, key=ids.get))
    writer.add_token_types([gguf.TokenType.CONTROL if n in special else gguf.TokenType.NORMAL for n in range(len(ids))])
    writer.add_token_merges([x if isinstance(x, str) else " ".join(x) for x in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(repository.json("tokenizer_config.json")["chat_template"])
