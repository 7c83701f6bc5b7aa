"""Models as their real exporters write them.

The exporters need PyTorch, and two versions of transformers, so they get a virtual environment of their own.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.timing import TOOLS, Unavailable

SMOLLM2, WHISPER = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai/whisper-tiny"

_BUILDER = ("onnxruntime-genai", "onnx", "onnx-ir", "tqdm", "transformers>=5")
_BUILD = f"onnxruntime_genai.models.builder -m {SMOLLM2} -e cpu --extra_options hf_token=false -p"
_OPTIMUM, _EXPORT = ("optimum[onnxruntime]", "transformers<5"), "optimum.commands.optimum_cli export onnx -m"
_DYNAMO = ("onnxscript", "transformers>=5")
DECODERS = {
    f"dynamo/{architecture}-{opset}": (_DYNAMO, f"benchmarks.dynamo_export {architecture} {opset}")
    for architecture in ("qwen3", "gemma3", "gemma3_cropped", "qwen3_moe")
    for opset in (20, 23)
}
"""Small ones, with random weights."""
PROMPT_DECODERS = {
    f"dynamo/{architecture}": (_DYNAMO, f"benchmarks.dynamo_prompts {architecture}")
    for architecture in ("gpt_oss", "lfm2_moe", "granitemoehybrid_mamba", "qwen3_5_moe")
}
"""The same, with no cache."""
_ARCHITECTURES = "qwen3", "qwen3_5", "qwen3_5_moe", "gemma3_text", "gpt_oss", "lfm2", "lfm2_moe", "granitemoehybrid"
BUILT_DECODERS = {
    f"builder/{architecture}-{precision}": (_BUILDER, f"benchmarks.builder_export {architecture} small {precision}")
    for architecture in (*_ARCHITECTURES, "gemma2", "mistral", "qwen2_5_vl", "qwen3_vl")
    for precision in ("fp32", "int4")
}
WIDE_DECODERS = {
    f"builder/{architecture}-int4-wide": (_BUILDER, f"benchmarks.builder_export {architecture} wide int4")
    for architecture in _ARCHITECTURES
}
"""Those of onnxruntime-genai's builder have random weights too, and a hidden size of 128 or of 1,024."""
ENCODERS = {
    f"dynamo/{architecture}": ((*_DYNAMO, "diffusers"), f"benchmarks.dynamo_encoders {architecture}")
    for architecture in ("modernbert", "convnextv2", "unet", "vae")
}
"""Small ones too, which have no cache."""
EXPORTS = {
    # The packages, and the command up to its output folder.
    "smollm2/int4": (_BUILDER, f"{_BUILD} int4 -o"),
    "smollm2/fp32": (_BUILDER, f"{_BUILD} fp32 -o"),
    "smollm2/optimum": (_OPTIMUM, f"{_EXPORT} {SMOLLM2} --task text-generation-with-past"),
    "whisper": (_OPTIMUM, f"{_EXPORT} {WHISPER} --task automatic-speech-recognition-with-past"),
    **DECODERS,
    **PROMPT_DECODERS,
    **BUILT_DECODERS,
    **WIDE_DECODERS,
    **ENCODERS,
}


def folder(export):
    """Of one of `EXPORTS`, which is made the first time."""
    if not (path := TOOLS / export).exists():
        print(f"  exporting {export}, which takes some minutes", file=sys.stderr)
        (packages, command), environment = EXPORTS[export], TOOLS / "exporters"
        python = environment / ("Scripts" if sys.platform == "win32" else "bin") / "python"
        variables = os.environ | {"PYTHONPATH": str(TOOLS.parent)}  # For this package's own exporter.
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            for words in [
                [sys.executable, "-m", "venv", environment],
                [python, "-m", "pip", "install", "--quiet", "--no-compile", "torch==2.13.*", *packages],
                [python, "-m", *command.split(), "exported"],
            ]:
                process = subprocess.run(words, cwd=scratch, env=variables, capture_output=True, text=True)
                if process.returncode:
                    raise Unavailable(f"{export} could not be exported: {process.stderr.strip().splitlines()[-1]}")
            Path(scratch, "exported").rename(path)
    return path
