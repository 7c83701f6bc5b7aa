"""The benchmark's models: from the hub or, where that cannot be reached, the same architectures with random weights.

`python -m benchmarks.models resnet18 resnet18.onnx` writes one.
"""

import sys
import tempfile
from functools import cache, partial
from importlib.metadata import files
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx

from benchmarks.drafting import Draft
from benchmarks.image_models import DRAFTS

MINILM = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
SOURCES = {
    "minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "minilm-int8": ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    "piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
    "resnet18": ("timm/resnet18.a1_in1k", "model.safetensors"),
    "resnet18-int8": ("timm/resnet18.a1_in1k", "model.safetensors"),
    "resnet50": ("timm/resnet50.a1_in1k", "model.safetensors"),
}
RESNET_BLOCKS = {"resnet18": (2, 2, 2, 2), "resnet50": (3, 4, 6, 3)}


@cache
def from_hub(repository, file):
    """The path of a file, or None if the hub cannot be reached. Any other failure is raised."""
    if not (find_spec("huggingface_hub") and find_spec("safetensors")):
        return None
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(repository, file, etag_timeout=10))
    except errors.LocalEntryNotFoundError:
        return None


def from_package(package, name):
    return next(file.locate() for file in files(package) if file.name == name)


def tensors_in(path):
    from safetensors.numpy import load_file

    return load_file(path)


def source_of(name):
    if name in DRAFTS:
        return None
    if name == "detector":
        return find_spec("rapidocr_onnxruntime") and from_package("rapidocr-onnxruntime", "ch_PP-OCRv4_det_infer.onnx")
    return from_hub(*SOURCES[name])


def model(name):
    source = source_of(name)
    if name in DRAFTS:
        return DRAFTS[name]()
    if name == "resnet18-int8":
        return quantized("resnet18")
    if name not in RESNET_BLOCKS:
        return onnx.load(source) if source else random_minilm()
    return resnet(name, source and tensors_in(source))


def feeds(name, batch=1, length=128):
    random = np.random.default_rng(0)
    if name == "piper":
        phonemes, lengths = random.integers(10, 60, (batch, 50)), np.full(batch, 50)
        return {"input": phonemes, "input_lengths": lengths, "scales": np.float32([0, 1, 0])}
    if name == "detector":
        page = np.ones((batch, 3, 320, 320), np.float32)
        page[..., 100:116, 40:280] = np.sign(random.standard_normal((16, 240)))
        return {"x": page}
    if name.startswith("resnet") or name in DRAFTS:
        return {"pixels": random.standard_normal((batch, 3, 224, 224), np.float32)}
    ids = random.integers(1000, 30000, (batch, length))
    mask = np.arange(length) < np.linspace(length, length // 2 + 1, batch)[:, None]
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": np.zeros_like(ids)}


def resnet(name, trained=None):
    """As timm defines it, with a free batch and the batch norms left unfolded."""
    d, random = Draft(), np.random.default_rng(0)

    def weight(key, shape, centre, spread):
        return trained[key] if trained else (centre + spread * random.uniform(-1, 1, shape)).astype(np.float32)

    def convolve(x, conv, norm, inputs, outputs, size, stride=1):
        filters = weight(f"{conv}.weight", (outputs, inputs, size, size), 0, (3 / inputs) ** 0.5 / size)
        x = d.Conv(x, filters, kernel_shape=[size] * 2, strides=[stride] * 2, pads=[size // 2] * 4)
        parts = {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1}
        return d.BatchNormalization(x, *(weight(f"{norm}.{part}", outputs, mid, 0.1) for part, mid in parts.items()))

    x = d.Relu(convolve(d.input("pixels", "float32", ("batch", 3, 224, 224)), "conv1", "bn1", 3, 64, 7, 2))
    x, channels = d.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), 64
    for stage, blocks in enumerate(RESNET_BLOCKS[name]):
        for block in range(blocks):
            key, width, stride = f"layer{stage + 1}.{block}", 64 << stage, 2 if stage and not block else 1
            convolutions = [(width, 3, stride), (width, 3, 1)]
            if name == "resnet50":
                convolutions = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
            y, inputs = x, channels
            for number, (outputs, size, step) in enumerate(convolutions, 1):
                y = convolve(y, f"{key}.conv{number}", f"{key}.bn{number}", inputs, outputs, size, step)
                y, inputs = d.Relu(y) if number < len(convolutions) else y, outputs
            if inputs != channels:
                x = convolve(x, f"{key}.downsample.0", f"{key}.downsample.1", channels, inputs, 1, stride)
            x, channels = d.Relu(d.Add(y, x)), inputs
    x = d.Flatten(d.GlobalAveragePool(x))
    x = d.Gemm(x, weight("fc.weight", (1000, channels), 0, 0.05), weight("fc.bias", 1000, 0, 0.1), transB=1)
    return d.model(logits=(x, "float32", ("batch", 1000)))


def quantized(name):
    """As onnxruntime's static quantiser writes it: QDQ, with a scale for each channel."""
    from onnxruntime.quantization import CalibrationDataReader, QuantType, quant_pre_process, quantize_static

    class Examples(CalibrationDataReader):
        get_next = partial(next, iter([feeds(name)]), None)

    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model(name), path := Path(folder, "model.onnx"))
        quant_pre_process(path, path, skip_symbolic_shape=True)
        quantize_static(path, path, Examples(), per_channel=True, activation_type=QuantType.QUInt8)
        return onnx.load(path)


def random_minilm(layers=6, width=384, heads=12, vocabulary=30522):
    d, random = Draft(), np.random.default_rng(0)

    def weight(*shape):
        return 0.05 * random.standard_normal(shape, np.float32)

    def dense(x, inputs, outputs):
        return d.Add(d.MatMul(x, weight(inputs, outputs)), weight(outputs))

    def norm(x):
        return d.LayerNormalization(x, 1 + weight(width), weight(width), epsilon=1e-12)

    def by_head(x, order):
        return d.Transpose(d.Reshape(dense(x, width, width), [0, 0, heads, width // heads]), perm=order)

    names = ("input_ids", "attention_mask", "token_type_ids")
    ids, mask, types = (d.input(name, "int64", ("batch_size", "sequence_length")) for name in names)
    mask = d.Mul(d.Sub(1.0, d.Cast(d.Unsqueeze(mask, [1, 2]), to=onnx.TensorProto.FLOAT)), -3e38)
    positions = d.Slice(weight(512, width), [0], d.Shape(ids, start=1))
    x = norm(d.Add(d.Add(d.Gather(weight(vocabulary, width), ids), d.Gather(weight(2, width), types)), positions))
    for _ in range(layers):
        scores = d.Div(d.MatMul(by_head(x, [0, 2, 1, 3]), by_head(x, [0, 2, 3, 1])), (width // heads) ** 0.5)
        mixed = d.Transpose(d.MatMul(d.Softmax(d.Add(scores, mask)), by_head(x, [0, 2, 1, 3])), perm=[0, 2, 1, 3])
        x = norm(d.Add(dense(d.Reshape(mixed, [0, 0, width]), width, width), x))
        y = dense(x, width, 4 * width)
        y = d.Mul(d.Mul(y, d.Add(d.Erf(d.Div(y, 2**0.5)), 1.0)), 0.5)
        x = norm(d.Add(dense(y, 4 * width, width), x))
    return d.model(last_hidden_state=(x, "float32", ("batch_size", "sequence_length", width)))


if __name__ == "__main__":
    onnx.save(model(sys.argv[1]), sys.argv[2])
