"""precision="fp16"."""

import numpy as np
import pytest

import lahar
from tests.answers import assert_close, normal
from tests.graphs.samples import graph_of, only_on, rotation


@pytest.fixture
def both(load):
    """The outputs in fp16, and in fp32."""
    if "float16" not in load.target.widths:
        pytest.skip("this driver has no fp16")

    def run(layers, **feeds):
        graph = graph_of(layers, **{name: x.shape for name, x in feeds.items()})
        return [load(graph, precision=precision).run(feeds)["y"] for precision in ("fp16", "fp32")]

    return run


on_devices = only_on("vulkan", "discrete")


@on_devices
def test_storage_is_half_and_sums_are_full(both):
    x, w = np.full((9, 3000), 30.01, "f4"), np.full((3000, 8), 1.001, "f4")
    half, _ = both(lambda b, x: x @ w, x=x)
    assert_close(half, (x.astype("f2").astype("f8") @ w.astype("f2")).astype("f4"), 1e-4)
    assert half.min() > 65504


@on_devices
def test_norms_logits_and_masks_survive_the_narrow_range(both):
    def layers(b, x, mask):
        x = b.LayerNormalization(x @ (rotation(16) * 1e4), np.ones(16)) * 300
        return b.Softmax(x @ b.Transpose(x) * 1e-5 + (1 - mask) * -3e38) @ x

    mask = np.tril(np.ones((12, 12), "f4"), -1)  # The first query sees nothing, so it takes the mean.
    assert_close(*both(layers, x=normal(12, 16) * 100, mask=mask), 2e-2)


@on_devices
@pytest.mark.parametrize("scale", [1e-7, 1e6])
def test_weights_out_of_range_stay_full(both, scale):
    assert_close(*both(lambda b, x: x @ (rotation(16) * scale), x=normal(12, 16)), 2e-3)


@on_devices
def test_tiny_weights_are_not_merged_with_others_and_a_tiny_scale_is_not_folded(both):
    def merged(b, x):
        return b.Concat(x @ (rotation(16) * 1e-8), x @ rotation(16), x @ -rotation(16), axis=0) * scales[:, None]

    scales = np.repeat(np.float32([1e8, 1, 1]), 12)
    assert_close(*both(merged, x=normal(12, 16)), 2e-3)
    assert_close(*both(lambda b, x: x @ normal(16, 36) * (1 / scales) * scales, x=normal(12, 16)), 2e-3)


@on_devices
def test_angles_of_far_positions_keep_every_bit(both):
    assert_close(*both(lambda b, x: b.Sin(x @ abs(normal(1, 16))), x=np.arange(3000, 3020, dtype="f4")[:, None]))


@on_devices
def test_what_lies_beside_a_products_slice_or_pads_it_is_not_narrowed(both):
    x = normal(12, 16)
    x[:, 8:] = 1.7e9
    assert_close(*both(lambda b, x: b.Slice(x, [0], [8], [1]) @ rotation(8) + b.Slice(x, [8], [16], [1]), x=x))
    assert_close(*both(lambda b, x: b.Pad(x, [0, 0, 0, 8], 1e5) @ rotation(24), x=normal(12, 16)), 2e-3)


@on_devices
def test_an_output_that_a_product_reads_is_not_rounded(both):
    assert_close(*both(lambda b, x: {"y": (y := x + 3000), "z": y @ rotation(16)}, x=normal(12, 16)), 0)


@on_devices
def test_integer_products_stay_exact(both):
    w = np.random.default_rng(0).integers(0, 256, (200, 16), np.uint8)
    assert_close(*both(lambda b, x: b.MatMulInteger(b.Cast(x, to="uint8"), w), x=abs(normal(12, 200)) * 50))


@only_on("minimal", "host")
def test_a_device_without_it_says_so(load):
    graph = graph_of(lambda b, x: -x, x=(2,))
    with pytest.raises(lahar.UnsupportedError, match="has no fp16 storage"):
        load(graph, precision="fp16")
    with pytest.raises(lahar.InputError, match="'fp32' or 'fp16' but is 'half'"):
        load(graph, precision="half")
