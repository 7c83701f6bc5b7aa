"""Steps that differ only in their sizes share a kernel, which computes what a kernel of their own would."""

import numpy as np
import pytest

import lahar
from lahar.shaders import launch
from lahar.shaders.kernels.elementwise import Elementwise
from lahar.shaders.kernels.software.wide_tile import WideTile
from tests.answers import as_onnx, assert_agrees, normal
from tests.graphs.samples import graph_of


@pytest.fixture
def built(cache, monkeypatch):
    """The kernels that are built. Sizes are taken out on any driver, and out of elementwise steps too."""
    kernels, build = [], launch._build
    monkeypatch.setattr(launch, "_build", lambda *arguments: kernels.append(build(*arguments)) or kernels[-1])
    for kernel in (Elementwise, WideTile):
        monkeypatch.setattr(kernel, "granule", lambda config, spec: 32)
    return kernels


def check(function, **shapes):
    graph = graph_of(function, **shapes)
    with lahar.Runner(graph, "vulkan") as runner:
        feeds = {name: normal(*(2 if n == "n" else n for n in shape)) for name, shape in shapes.items()}
        assert_agrees(runner, as_onnx(graph), feeds)


def channels_last(function):
    return lambda b, x: b.Transpose(function(b, b.Transpose(x, perm=[0, 3, 1, 2])), perm=[0, 2, 3, 1])


def test_convolutions_of_other_sizes_taps_and_dilations_need_no_new_kernel(built):
    counts = []
    for channels, outputs, side, taps, dilation in [(128, 128, 13, 3, 2), (256, 192, 22, 2, 3)]:
        weights = normal(outputs, channels, taps, taps) / 32
        options = {"strides": [2, 2], "dilations": [dilation] * 2, "pads": [dilation] * 4}
        check(channels_last(lambda b, x, w=weights, o=options: b.Conv(x, w, **o)), x=("n", side, side + 3, channels))
        counts.append(len(built))
    assert counts[0] == counts[1] > 0


def test_a_kernel_that_is_shared_within_a_model_is_built_once_without_a_cache(built, cache):
    cache.write_text("a file is in the folder's place")
    weights = [normal(64 * a, 64 * b) / 16 for a, b in [(2, 3), (3, 4), (4, 2)]]
    check(lambda b, x: x @ weights[0] @ weights[1] @ weights[2], x=(30, 128))
    assert len(built) == 1


@pytest.mark.parametrize("columns", [8, 16, 32, 64, 96, 160, 1000])
def test_a_tile_keeps_the_width_of_its_weights_panels(columns, built, monkeypatch):
    """Otherwise it would still be right, but would divide for each vector of weights that it loads."""

    def build(spec, config):
        if spec.step.matmuls and spec.target.family == "software":
            (packed,) = (x for x in spec.step.operands if x.folded)
            assert isinstance(packed.shape[-1], int)
            assert spec.target.panel_width(spec.step.core.shape[-1]) == spec.target.panel_width(columns)
        return original(spec, config)

    original, weights = launch._build, normal(64, columns) / 8
    monkeypatch.setattr(launch, "_build", build)
    check(lambda b, x: x @ weights, x=(30, 64))


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(n, marks=pytest.mark.slow) for n in range(6, 60))])
def test_random_views_pads_and_reshapes(seed, built):
    random = np.random.default_rng(seed)
    shape = [int(random.choice(sizes)) for sizes in ([2, 3, 8], [1, 6, 16], [5, 32, 64, 96])]

    def function(b, x):
        now = list(shape)
        for _ in range(5):
            axis, order = int(random.integers(3)), random.permutation(3).tolist()
            match random.integers(5):
                case 0:
                    x, now = b.Transpose(x, perm=order), [now[i] for i in order]
                case 1:
                    before, after = random.choice([0, 1, 3, 32], 2)
                    x = b.Pad(x, np.int64([before, after]), None, np.int64([axis]))
                    now[axis] += int(before + after)
                case 2:
                    start, step = int(random.integers(now[axis])) // 2, int(random.integers(1, 4))
                    x = b.Slice(x, *np.int64([[start], [now[axis]], [axis], [step]]))
                    now[axis] = len(range(start, now[axis], step))
                case 3:
                    factor = int(np.gcd(now[2], 4))
                    now = [now[0] * now[1], now[2] // factor, factor]
                    x = b.Reshape(x, np.int64(now))
                case 4:
                    x = b.Concat(x, x * 2, axis=axis)
                    now[axis] *= 2
        return x + 1

    check(function, x=tuple(shape))
