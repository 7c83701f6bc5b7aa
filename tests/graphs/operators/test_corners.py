"""Right values for sequences with no steps, and for the types that an operator could truncate or misread."""

import ml_dtypes
import numpy as np
import pytest

from benchmarks.operator_cases import Fed, layer
from tests.answers import assert_close, normal, onnxruntime_outputs
from tests.graphs.operators.microsoft_cases import codes
from tests.graphs.operators.one_layer import check
from tests.graphs.samples import computed, graph_of, only_on

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def recurrent(op, lengths, times=3, direction="forward", layout=0):
    """Its initial state is all ones."""
    ways, rows, parts = 1 + (direction == "bidirectional"), 4 * GATES[op], 1 + (op == "LSTM")
    x, ones = normal(times, 2, 5), np.ones((ways, 2, 4), "f4")
    x, ones = (Fed(np.ascontiguousarray(each.swapaxes(0, layout))) for each in (x, ones))
    operands = x, normal(ways, rows, 5), normal(ways, rows, 4), "", Fed(np.int32(lengths)) if lengths else ""
    return layer(op, *operands, *[ones] * parts, outputs=1 + parts, hidden_size=4, direction=direction, layout=layout)


def test_a_sequence_with_no_steps_ends_in_zeros(load):
    check(load, recurrent("LSTM", [0, 3]))


@pytest.mark.no_device
@only_on("host")
@pytest.mark.parametrize("op", GATES)
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("lengths", [[0, 3], [2, 0], [0, 0]])
def test_no_steps_give_zeros_in_every_direction_and_layout(load, op, direction, lengths):
    expected = onnxruntime_outputs(*recurrent(op, lengths, direction=direction))
    for layout in (0, 1):
        model, feeds = recurrent(op, lengths, direction=direction, layout=layout)
        assert_close(load(model).run(feeds), {k: np.moveaxis(y, -2, 0) if layout else y for k, y in expected.items()})


@pytest.mark.parametrize("lengths", [None, [0, 0]])
def test_an_input_with_no_times_ends_in_zeros(load, lengths):
    """Without lengths, which default to the number of times, onnxruntime leaves these outputs unwritten."""
    model, feeds = recurrent("LSTM", lengths, times=0)
    zeros = np.zeros((1, 2, 4), "f4")
    assert_close(load(model).run(feeds), {"y0": np.zeros((0, 1, 2, 4), "f4"), "y1": zeros, "y2": zeros})


@pytest.mark.no_device
@only_on("host")
def test_a_quantised_sequence_with_no_steps_ends_in_zeros(load):
    ones, scale, zero = np.ones((1, 2, 4), "f4"), np.float32([0.01]), np.uint8([128])
    operands = Fed(normal(3, 2, 5)), codes(1, 5, 16), codes(1, 4, 16), "", np.int32([0, 3]), ones, ones, ""
    case = layer("DynamicQuantizeLSTM", *operands, *[scale, zero] * 2, outputs=3, hidden_size=4, domain="com.microsoft")
    check(load, case, 0.05)


def test_the_mean_of_nothing_is_zero(load):
    check(load, layer("ReduceMean", Fed(normal(2, 0)), np.int64([1])), free=True)


def test_a_scatter_of_nothing_changes_nothing(load):
    model, feeds = layer("ScatterElements", Fed(normal(3)), Fed(np.int64([])), Fed(normal(0)))
    assert_close(load(model).run(feeds)["y0"], normal(3))


def test_the_mean_loss_of_no_targets_is_not_a_number(load):
    model, feeds = layer("SoftmaxCrossEntropyLoss", Fed(normal(0, 3)), Fed(np.int64([])))
    assert np.isnan(load(model).run(feeds)["y0"])


def gathered_blocks(dtype, scales, block, axis=0, along=1):
    """A model, its feeds, and float(data) * scale."""
    data, scales, rows = (normal(4, 40) * 2).astype(dtype), normal(*scales, seed=1), np.int64([[3, -4], [1, 50]])
    spread = np.repeat(scales, block or data.shape[along], along).take(range(data.shape[along]), along)
    expected = np.take(data.astype("f4") * spread, rows, axis, mode="wrap")
    np.moveaxis(expected, (axis, axis + 1), (0, 1))[1, 1] = 0  # The last index is out of range.
    options = {"block_size": block, "gather_axis": axis, "quantize_axis": along, "domain": "com.microsoft"}
    return *layer("GatherBlockQuantized", data, Fed(rows), scales, **options), expected


@pytest.mark.parametrize(("scales", "block"), [((4, 3), 16), ((1, 1), 0)])
def test_gathered_floats_are_scaled_as_floats(load, scales, block):
    model, feeds, expected = gathered_blocks(ml_dtypes.float8_e4m3fn, scales, block)
    assert_close(load(model).run(feeds)["y0"], expected)
    assert_close(onnxruntime_outputs(model, feeds)["y0"], expected)


@pytest.mark.no_device
@only_on("host")
@pytest.mark.parametrize("name", ["float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float4_e2m1fn", "int4"])
def test_gathered_blocks_may_span_an_axis_and_share_scales(load, name):
    for axis in (0, 1):
        for scales, block, along in [((4, 1), 0, 1), ((1, 3), 16, 1), ((1, 40), 0, 0), ((1, 1), 16, 0)]:
            model, feeds, expected = gathered_blocks(getattr(ml_dtypes, name), scales, block, axis, along)
            assert_close(load(model).run(feeds)["y0"], expected)


BIG = 2**24 + 1
SQUARE = np.int32([[2, 4], [6, 8]])


@pytest.mark.no_device
@only_on("host")
@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (layer("Gemm", SQUARE, SQUARE, SQUARE, alpha=0.5, beta=1.5), SQUARE @ SQUARE // 2 + SQUARE * 3 // 2),
        (layer("Pow", np.int32([BIG]), Fed(np.float32([1.125]))), np.int32([BIG**1.125])),
        (layer("Pow", -np.ones(1, "f2"), Fed(np.int32([2049]))), -np.ones(1, "f2")),
        (layer("QuantizeLinear", np.int32([7, -7]), np.array(4, "i4"), np.array(0, "i1"), opset=19), np.int8([2, -2])),
        (layer("OneHot", np.uint64([2**32 + 1, 1]), np.array(2), np.int32([0, 1])), np.int32([[0, 0], [0, 1]])),
        (layer("Resize", np.int32([BIG, BIG]), "", np.float32([2]), mode="linear"), np.int32([BIG] * 4)),
        (layer("Range", *np.float16([0, 3000, 0.75]), opset=27), np.arange(0, 3000, 0.75).astype("f2")),
    ],
    ids=["Gemm", "Pow of integers", "Pow of halves", "QuantizeLinear", "OneHot", "Resize", "Range"],
)
def test_no_operand_is_truncated_to_the_type_of_another(load, case, expected):
    model, feeds = case
    np.testing.assert_array_equal(load(model).run(feeds)["y0"], expected, strict=True)


@pytest.mark.no_device
@only_on("host")
def test_attention_takes_an_integer_mask_and_values_of_another_type(load):
    q, v, mask = normal(1, 1, 2, 4).astype("f8"), normal(1, 1, 2, 4, seed=1), np.int32([[3], [0]])
    got = computed(load, lambda b, q, v, mask: b.Attention(q, q, v, mask), q=q, v=v, mask=mask)
    assert_close(got, v[:, :, [0, 0]].astype("f8"))


def test_a_statistic_of_an_axis_that_is_always_empty_is_nan(load):
    graph = graph_of(lambda b, x: b.GlobalAveragePool(x), x=(2, 3, 0))
    assert np.isnan(load(graph).run({"x": np.zeros((2, 3, 0))})["y"]).tolist() == [[[True]] * 3] * 2
