"""Calls that the first release took, though onnxruntime or ONNX's checker would not. They must keep working."""

import numpy as np
import onnxruntime
import pytest

import lahar.ort
from tests.answers import as_onnx, assert_close, normal
from tests.graphs.samples import computed, graph_of, scaling


def test_zero_points_may_be_python_numbers(load):
    x, w = np.uint8([[0, 255, 7]]), np.uint8([[1, 2], [200, 0], [9, 9]])
    got = computed(load, lambda b, x: b.MatMulInteger(x, w, 3, 2), x=x)
    assert_close(got, (x.astype("i4") - 3) @ (w.astype("i4") - 2))


def test_filters_and_regions_may_be_fed_with_free_sizes(load):
    def layers(b, x, w, roi):
        crop = {"coordinate_transformation_mode": "tf_crop_and_resize"}
        return {"sums": b.Conv(x, w), "crop": b.Resize(x, roi, None, [1, 1, 2, 2], **crop)}

    x, roi = normal(1, 1, 5, 5), np.float32([0] * 4 + [1] * 4)
    runner = load(graph_of(layers, x=x.shape, w=(None,) * 4, roi=(None,)))
    got = runner.run({"x": x, "w": np.ones_like(x), "roi": roi})
    assert_close(got, {"sums": x.sum(keepdims=True), "crop": x[..., ::4, ::4]})


def test_bilinear_means_linear(load):
    def layers(b, x):
        return b.Upsample(x, b.constant(np.float32([1, 1, 1, 2])), mode="bilinear")

    assert computed(load, layers, x=np.float32([[[[0, 2]]]])).ravel().tolist() == [0, 1, 2, 2]


def test_boxes_may_have_more_columns_and_a_threshold_above_1_keeps_them_all(load):
    def layers(b, boxes):
        return b.NonMaxSuppression(boxes, np.float32([[[0.1, 0.9]]]), [5], [1.1])

    assert computed(load, layers, boxes=np.float32([[[0, 0, 1, 1, 7]] * 2]))[:, 2].tolist() == [1, 0]


@pytest.mark.no_device
@pytest.mark.parametrize("options", [{"device": "cpu"}, [{"precision": "FP32"}]])
def test_a_session_ignores_options_that_are_not_lahars(options):
    model = as_onnx(scaling()).SerializeToString()
    session = lahar.ort.InferenceSession(model, onnxruntime.SessionOptions(), ["CPUExecutionProvider"], options)
    assert session.run(None, {"x": np.float32([[3]])})[0].item() == 6
