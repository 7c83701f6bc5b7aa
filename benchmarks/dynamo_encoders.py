"""Exports a small model that has no cache, with seeded random weights, by `torch.onnx.export(dynamo=True)`.

It runs in the exporters' environment (exports.py), and takes an architecture and a folder. There it writes model.onnx,
and eager0.npz, eager1.npz and so on, each with feeds of other sizes and the `output` that eager PyTorch gives for them.
The first has the sizes that are timed.
"""

import sys
from pathlib import Path

import diffusers
import numpy as np
import torch
import transformers

PICTURE = {0: "batch", 2: "height", 3: "width"}


def modernbert():
    ids = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 0)
    config = transformers.ModernBertConfig(
        vocab_size=1024, hidden_size=256, intermediate_size=384, num_hidden_layers=4, num_attention_heads=4, **ids
    )

    def feeds(batch, length):
        mask = torch.arange(length) < length - 5 * torch.arange(batch)[:, None]
        return {"input_ids": torch.randint(1024, (batch, length)), "attention_mask": mask.long()}

    axes = {name: {0: "batch", 1: "length"} for name in ("input_ids", "attention_mask")}
    return transformers.ModernBertModel(config), [feeds(1, 128), feeds(2, 37), feeds(3, 200)], axes


def convnextv2():
    config = transformers.ConvNextV2Config(hidden_sizes=[40, 80, 160, 320], depths=[2, 2, 2, 2], num_labels=100)
    feeds = [{"pixel_values": torch.randn(n, 3, h, w)} for n, h, w in [(1, 224, 224), (2, 96, 160), (1, 131, 75)]]
    return transformers.ConvNextV2ForImageClassification(config), feeds, {"pixel_values": PICTURE}


def unet():
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(64, 128),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=128,
        attention_head_dim=2,  # Despite its name, the number of heads.
    )

    def feeds(batch, height, width, length):
        sample, text = torch.randn(batch, 4, height, width), torch.randn(batch, length, 128)
        return {"sample": sample, "timestep": 1000 * torch.rand(batch), "encoder_hidden_states": text}

    axes = {"sample": PICTURE, "timestep": {0: "batch"}, "encoder_hidden_states": {0: "batch", 1: "length"}}
    return model, [feeds(1, 32, 32, 77), feeds(2, 16, 24, 9), feeds(1, 40, 22, 77)], axes


def vae():
    """It encodes a picture and decodes it. As in Stable Diffusion's, attention has one head that is 512 wide."""
    model = diffusers.AutoencoderKL(
        block_out_channels=(32, 64, 512),
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
    )
    feeds = [{"sample": torch.randn(n, 3, h, w)} for n, h, w in [(1, 64, 64), (2, 24, 40), (1, 100, 132)]]
    return model, feeds, {"sample": PICTURE}


class FirstOutput(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, feeds):
        return self.model(**feeds)[0]


def export(architecture, folder):
    torch.manual_seed(0)
    model, feeds, axes = {make.__name__: make for make in (modernbert, convnextv2, unet, vae)}[architecture]()
    model = FirstOutput(model).eval()
    folder.mkdir()
    with torch.no_grad():
        for weight in model.parameters():  # Biases and norms start as zeros and ones, which would hide their faults.
            if weight.squeeze().ndim < 2:
                weight += torch.randn_like(weight) / 10
        for number, own in enumerate(feeds):
            np.savez(folder / f"eager{number}.npz", output=model(own), **own)
    torch.onnx.export(
        model,
        (feeds[1], {}),  # A dict at the end would be taken for keyword arguments.
        folder / "model.onnx",
        dynamo=True,
        external_data=False,
        input_names=list(axes),
        output_names=["output"],
        dynamic_shapes=(axes,),
    )


if __name__ == "__main__":
    export(sys.argv[1], Path(sys.argv[2]))
