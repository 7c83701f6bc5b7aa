"""NonMaxSuppression and RoiAlign, at a detector's sizes."""

import numpy as np
import pytest

import lahar
from benchmarks.operator_cases import CASES, Fed, boxes, detections, integers, layer, normal, regions, uniform
from tests.answers import assert_agrees
from tests.graphs.operators.one_layer import check, with_free_axes
from tests.graphs.samples import only_on


def suppression(corners, scores, most, iou=0.5, *least_score, **attributes):
    thresholds = [np.float32([x]) for x in (iou, *least_score)]
    return layer("NonMaxSuppression", Fed(np.float32(corners)), Fed(scores), [most], *thresholds, **attributes)


@only_on("vulkan")
@pytest.mark.parametrize("name", ["NonMaxSuppression, 25,200 boxes", "RoiAlign, 300 small and one whole"])
def test_memory_follows_the_input_at_a_detectors_size(load, name):
    case = CASES[name](1)
    assert check(load, case).arena_bytes < 4 * sum(x.nbytes for x in case[1].values())


@only_on("host", pytest.param("vulkan", marks=pytest.mark.slow))
def test_a_class_that_its_best_boxes_leave_short_gets_more(load):
    corners, scores = boxes(20000, 640, 20, 90), uniform(1, 2, 20000).array
    corners[scores[0, 1] > 0.5] = corners[0]
    check(load, suppression([corners], scores, 30))


@only_on("host", "discrete")
def test_ties_go_to_the_earlier_box_and_an_inside_out_box_overlaps_nothing(load):
    corners = np.stack([boxes(300, 30, 2, 20), boxes(300, 40, 2, 20)]).round() - [0, 0, 12, 12]
    check(load, suppression(corners, uniform(2, 3, 300).array.round(1), 2**62, 0.5, 0.2, center_point_box=1))


@only_on("host")
def test_new_counts_of_boxes_and_regions_share_programs(load, traces):
    runner = load(model := with_free_axes(detections(1, 3, 20, 0.5)[0]))
    pooling = load(pool := with_free_axes(regions(boxes(1, 30, 1, 29), 2, 30)[0]))
    for count in range(198, 226, 9):
        assert_agrees(runner, model, detections(count, 3, 20, 0.5)[1])
        assert_agrees(pooling, pool, regions(boxes(count // 9, 30, 1, 29), 2, 30)[1])
    assert len(traces) <= 6


@only_on("host")
@pytest.mark.parametrize(("most", "least_score"), [(0, 0), (-1, 0), (5, 2)])
def test_nothing_may_be_selected(load, most, least_score):
    check(load, suppression([boxes(9, 30, 2, 20)], uniform(1, 2, 9).array, most, 0.5, least_score))


@only_on("host")
def test_a_threshold_or_a_region_out_of_range_is_refused(load):
    model, feeds = suppression([boxes(9, 30, 2, 20)], uniform(1, 2, 9).array, 5, -0.5)
    with pytest.raises(lahar.GraphError, match="iou_threshold must be from 0 to 1"):
        load(model).run(feeds)
    for corner in (np.nan, np.inf, 1e9):
        model, feeds = regions(np.float32([[0, 0, corner, corner]]), 1, 8)
        with pytest.raises(lahar.InputError, match="a region is not finite, or has more than"):
            load(model).run(feeds)


@pytest.mark.slow
def test_a_cell_may_have_more_samples_than_a_loop_has_iterations(load):
    rois = Fed(np.float32([[0, 0, 300, 290], [4, 4, 9, 9]]))
    check(load, layer("RoiAlign", uniform(1, 3, 290, 300), rois, integers(1, 2)), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        lambda: detections(25200, 1, 300, 0.0),
        lambda: detections(8400, 80, 100, 0.25, sharpness=50),
        lambda: suppression([boxes(9000, 4000, 5, 60)], uniform(1, 1, 9000).array, 2**31, 0.1),
        lambda: suppression([boxes(3000, 640, 20, 90)] * 2, normal(2, 2, 3000).array.round(), 7, 0),
    ],
    ids=["one class", "many classes", "thousands kept", "many ties"],
)
def test_suppression_agrees_with_onnxruntime_on_each_target(load, case):
    check(load, case())


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize(
    ("mapping", "ratio", "channels"), [("half_pixel", 0, 5), ("output_half_pixel", 0, 16), ("half_pixel", 3, 1)]
)
def test_regions_of_any_shape_and_place_agree_with_onnxruntime(load, mode, mapping, ratio, channels):
    odd = [[9, 9, 9, 9], [3, 5, 3, 40], [-90, -90, -40, -50], [-700, -500, 900, 800]]
    rois = Fed(np.float32([*(boxes(20, 90, 0.1, 70) - 15), *odd]))
    attributes = {"output_height": 3, "output_width": 2, "spatial_scale": 0.5, "sampling_ratio": ratio, "mode": mode}
    x, images = normal(2, channels, 23, 31), integers(2, 24)
    case = layer("RoiAlign", x, rois, images, coordinate_transformation_mode=mapping, **attributes)
    check(load, case, 1e-4, free=channels == 5)
