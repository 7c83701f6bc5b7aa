"""Beside eager PyTorch on CUDA, at the same precision and with TF32 off."""

import numpy as np
import onnx
import torch
from torch.nn import functional

import lahar
from benchmarks import models
from benchmarks.timing import Unavailable, check, in_turns, report

SIDE = 4096
TYPES = {"fp32": torch.float32, "fp16": torch.float16}


def measure(device, where="cuda"):
    if where == "cuda" and not torch.cuda.is_available():
        raise Unavailable("PyTorch finds no CUDA device")
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    torch.set_grad_enabled(False)
    print(f"PyTorch {torch.__version__} on {torch.cuda.get_device_name() if where == 'cuda' else where}")
    # Weights do not change the speed, and random ones need no network.
    for name, model, eager in [
        ("resnet50", models.resnet("resnet50"), resnet),
        ("minilm", models.random_minilm(), minilm),
    ]:
        for precision, dtype in TYPES.items():
            weights = {x.name: torch.tensor(onnx.numpy_helper.to_array(x)) for x in model.graph.initializer}
            forward = eager(model, {key: x.to(where, dtype) for key, x in weights.items() if x.is_floating_point()})
            with lahar.Runner(lahar.load(model), device, precision=precision) as runner:
                for batch, target in [(1, 2), (32, 0.7)]:
                    print(f"{name}, {precision}, batch {batch}, upload and readback included")
                    _race_models(runner, forward, models.feeds(name, batch), where, dtype, target)
    _product(device, where)


def _race_models(runner, forward, feeds, where, dtype, target):
    def eager():
        tensors = [torch.from_numpy(array).to(where) for array in feeds.values()]
        return forward(*(x.to(dtype) if x.is_floating_point() else x for x in tensors)).float().cpu().numpy()

    contenders = {"PyTorch": eager, "Lahar": lambda: next(iter(runner.run(feeds).values()))}
    check("Lahar", contenders["Lahar"](), eager(), 1e-3 if dtype == torch.float32 else 3e-2)
    _race(contenders, target)


def _product(device, where):
    print(f"a product of {SIDE}³ in fp16, on tensors that are on the device")
    b, arrays = lahar.GraphBuilder(), np.random.default_rng(0).standard_normal((2, SIDE, SIDE)).astype(np.float16)
    graph = b.build({"z": b.input("x", "float16", (SIDE, SIDE)) @ b.input("y", "float16", (SIDE, SIDE))})
    x, y = torch.from_numpy(arrays).to(where)
    with lahar.Runner(graph, device, precision="fp16") as runner:
        feeds, z = dict(zip("xy", map(runner.upload, arrays), strict=True)), runner.empty((SIDE, SIDE), "float16")
        contenders = {"PyTorch": lambda: (x @ y)[0, 0].item(), "Lahar": lambda: runner.run(feeds, into={"z": z})}
        contenders["Lahar"]()
        check("Lahar", runner.download(z), (x @ y).float().cpu().numpy(), 3e-3)
        _race(contenders, 0.5)


def _race(contenders, target, rounds=31):
    times = in_turns(contenders, rounds)
    for name, time in times.items():
        report(name, time * 1e3, unit=" ms")
    report("Lahar's speed over PyTorch", times["PyTorch"] / times["Lahar"], at_least=target)


def resnet(model, weights):
    """The calls that timm's modules make, which are the model's nodes."""
    calls = {
        "Conv": lambda x, w, strides, pads, **_: functional.conv2d(x, w, None, strides, pads[:2]),
        "BatchNormalization": lambda x, w, b, mean, variance: functional.batch_norm(x, mean, variance, w, b),
        "Relu": torch.relu_,
        "MaxPool": lambda x, kernel_shape, strides, pads: functional.max_pool2d(x, kernel_shape, strides, pads[:2]),
        "Add": torch.Tensor.add_,
        "GlobalAveragePool": lambda x: functional.adaptive_avg_pool2d(x, 1),
        "Flatten": lambda x: x.flatten(1),
        "Gemm": lambda x, w, b, transB: functional.linear(x, w, b),
        "Identity": lambda x: x,
    }
    steps = [
        (
            calls[x.op_type],
            list(x.input),
            x.output[0],
            {a.name: onnx.helper.get_attribute_value(a) for a in x.attribute},
        )
        for x in model.graph.node
    ]

    def forward(pixels):
        values = weights | {"pixels": pixels}
        for call, inputs, output, attributes in steps:
            values[output] = call(*(values[name] for name in inputs), **attributes)
        return values["logits"]

    return forward


def minilm(model, weights, heads=12):
    """With the fused attention, norms and GELU that transformers uses. Weights come in the order of their use."""
    positions, words, kinds, *rest = (x for x in weights.values() if x.ndim)
    pairs = [(w.T.contiguous() if w.ndim == 2 else w, b) for w, b in zip(rest[::2], rest[1::2], strict=True)]

    def forward(ids, mask, types):
        following = iter(pairs)

        def dense(x):
            return functional.linear(x, *next(following))

        def norm(x):
            return functional.layer_norm(x, x.shape[-1:], *next(following), 1e-12)

        x = norm(functional.embedding(ids, words) + functional.embedding(types, kinds) + positions[: ids.shape[1]])
        visible = mask[:, None, None].bool()
        for _ in range(len(pairs) // 8):
            q, k, v = (dense(x).unflatten(2, (heads, -1)).transpose(1, 2) for _ in range(3))
            x = norm(dense(functional.scaled_dot_product_attention(q, k, v, visible).transpose(1, 2).flatten(2)) + x)
            x = norm(dense(functional.gelu(dense(x))) + x)
        return x

    return forward
