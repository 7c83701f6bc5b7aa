import random

import pytest
import torch
from torch.nn import functional as nn
from torch.testing import assert_close

import lahar
from tests.api.torch.compiling import compiled
from tests.graphs.formats.aten.moving import assert_lowered_as_eager, devices, sample, types

FLOATS = torch.float32, torch.float16, torch.bfloat16


@devices
@types(*FLOATS)
def test_poolings_find_ties_and_nan_where_eager_does(dtype, device):
    def function(x, samples):
        largest, indices = nn.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True)
        return {
            "max": (largest, indices, nn.max_pool2d(x[0], (2, 3), 1, dilation=2)),
            "unpool": nn.max_unpool2d(largest, indices, 3, 2, 1, x.shape[2:]),
            "average": nn.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
            "divisor": nn.avg_pool2d(x, 3, 2, 1, ceil_mode=True, divisor_override=2),
            "adaptive": (nn.adaptive_avg_pool2d(x, (4, 11)), nn.adaptive_max_pool2d(x, (4, 3), return_indices=True)),
            "fractional": nn.fractional_max_pool2d(x, 2, (4, 3), return_indices=True, _random_samples=samples),
        }

    calls = [(sample(dtype, 2, 3, *sizes), torch.rand(2, 3, 2).to(dtype)) for sizes in ((7, 9), (11, 13))]
    assert_lowered_as_eager(function, *calls, dynamic=True, device=device)


@types(torch.float32, torch.bfloat16, torch.uint8)
def test_pads_may_also_crop(dtype):
    def function(x):
        modes = {mode: nn.pad(x, (3, -2, -1, 2), mode) for mode in ("constant", "reflect", "replicate", "circular")}
        return modes, nn.pad(x, (0, -x.shape[-1] % 4), value=3)

    assert_lowered_as_eager(function, sample(dtype, 2, 5, 6), sample(dtype, 2, 4, 9), dynamic=True, device="host")


def test_patches_are_cut_out_and_added_up():
    def function(x, theta):
        window = {"kernel_size": (2, 3), "dilation": (2, 1), "padding": 1, "stride": (1, 2)}
        grid = nn.affine_grid(theta, x.shape, align_corners=False)
        sampled = nn.grid_sample(x, grid, "bicubic", "reflection", align_corners=True)
        return nn.fold(nn.unfold(x, **window), x.shape[2:], **window), sampled, nn.pixel_shuffle(x, 2)

    assert_lowered_as_eager(function, (torch.rand(2, 4, 5, 6), torch.randn(2, 2, 3)), device="host")


def test_a_grid_may_hold_nan_and_infinities():
    def function(x, grid):
        ways = [(mode, outside) for mode in ("bilinear", "nearest") for outside in ("zeros", "border", "reflection")]
        volumes = [nn.grid_sample(x[None], nn.pad(grid[None], (0, 1)), *way, False) for way in ways]
        return volumes, [nn.grid_sample(x, grid, *way, True) for way in (*ways, ("bicubic", "border"))]

    grid = torch.tensor([[[[torch.nan, 0], [0, torch.inf], [-torch.inf, 0.2], [0.25, 7.3]]]])
    assert_lowered_as_eager(function, (torch.rand(1, 1, 3, 4), grid), device="host")


def test_a_usual_upsampling_is_one_layer():
    modes = "nearest", "bilinear", "bicubic"
    model = torch.nn.Sequential(*(torch.nn.Upsample(scale_factor=2, mode=mode) for mode in modes))
    graph = lahar.load(torch.export.export(model, (torch.ones(1, 2, 3, 4),)))
    assert [op for _, op in graph.dag.nodes(data="op") if op not in ("Input", "Constant", "Identity")] == ["Resize"] * 3


def random_resizing(chance):
    mode = chance.choice(["nearest", "nearest-exact", "bilinear", "bicubic"])
    options = {"mode": mode}
    if mode.startswith("bi"):
        options |= {"align_corners": chance.random() < 0.3, "antialias": chance.random() < 0.4}
    if chance.random() < 0.5:
        return options | {"size": (chance.choice([1, 2, 14, 46]), chance.randint(1, 150))}
    return options | {"scale_factor": tuple(chance.choices([0.3, 0.5, 1.0, 1.02, 1.7, 2.0, 2.03, 3.0, 41.0], k=2))}


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 12))])
def test_random_resizings(seed):
    """PyTorch's positions are float32, which alone moves a result by some millionths for each pixel of the input."""
    chance, dynamic = random.Random(seed), seed >= 10
    resizings = {str(options): options for options in (random_resizing(chance) for _ in range(12))}

    def function(x):
        return {name: nn.interpolate(x, **options) for name, options in resizings.items()}

    torch.compiler.reset()
    fast = compiled(function, dynamic=dynamic, device="host")
    for _ in range(1 + dynamic):
        x = torch.rand(2, 4, chance.randint(7, 30), chance.randint(7, 30))
        x = x.contiguous(memory_format=chance.choice([torch.contiguous_format, torch.channels_last]))
        assert_close(fast(x), function(x), rtol=0, atol=1e-5, check_stride=True)


def test_the_device_picks_eagers_nearest_pixel_at_every_size():
    def function(x, like):
        centred = nn.interpolate(x, like.shape, mode="nearest-exact")
        return nn.interpolate(x, like.shape), centred, nn.interpolate(x, scale_factor=41)

    pairs = (2, 82), (14, 46), (26, 22), (1000, 3), (49, 98), (6, 74)
    calls = [(torch.arange(float(size)).view(1, 1, -1), torch.empty(count)) for size, count in pairs]
    assert_lowered_as_eager(function, *calls, dynamic=True)
