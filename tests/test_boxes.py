import itertools

import numpy as np
import pytest
import tensorflow as tf
from scenes import random_boxes

import tf_anchors as ta
from tf_anchors import reference

FORMATS = {
    "yxyx": [10, 40, 30, 100],
    "xyxy": [40, 10, 100, 30],
    "xywh": [40, 10, 60, 20],
    "cxcywh": [70, 20, 60, 20],
}


@pytest.mark.slow
def test_box_ops_equal_the_oracle(in_mode):
    def all_ops(module, boxes, anchors, deltas):
        return (
            module.pairwise_iou(boxes, anchors),
            module.encode_boxes(boxes, anchors),
            module.decode_boxes(deltas, anchors, scaling=(0.1, 0.2, 0.3, 0.4)),
            module.convert_boxes(boxes, "xyxy", "cxcywh", source_shape=(2, 3), target_shape=(5, 4)),
        )

    run, rng = in_mode(lambda *x: all_ops(ta, *x)), np.random.default_rng(0)
    for batch, count in [(2, 50), (1, 0)]:
        deltas = np.float32(rng.normal(0, 8, (batch, count, 4)))
        arrays = random_boxes(rng, batch, count), random_boxes(rng, count), deltas
        for found, expected in zip(run(*arrays), all_ops(reference, *arrays), strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("module", [ta, reference])
def test_formats_convert_to_each_other(module):
    for source, target in itertools.product(FORMATS, repeat=2):
        found = module.convert_boxes(FORMATS[source], source, target)
        np.testing.assert_allclose(found, FORMATS[target])


def test_deltas_go_x_first_and_are_scaled():
    deltas = ta.encode_boxes([0.1, 0.2, 0.5, 1.0], [0.1, 0.2, 0.3, 0.3])
    np.testing.assert_allclose(deltas, [35, 5, 5 * np.log(8), 5 * np.log(2)], rtol=1e-5)


def test_huge_deltas_decode_to_a_capped_box():
    box = ta.decode_boxes([0, 0, 1e30, np.inf], [0, 0, 2, 4])
    np.testing.assert_allclose(box, [1 - 62.5, 2 - 125, 1 + 62.5, 2 + 125], rtol=1e-6)


@pytest.mark.slow
def test_float16_pixel_boxes_give_right_ious(in_mode):
    boxes = np.float16([[0, 0, 300, 300], [0, 0, 300, 600], [5, 5, 5, 5]])
    found = in_mode(ta.pairwise_iou)(boxes, boxes)
    assert found.dtype == tf.float32
    np.testing.assert_allclose(found, [[1, 0.5, 0], [0.5, 1, 0], [0, 0, 0]], atol=1e-6)


def test_an_unknown_format_is_named():
    with pytest.raises(ValueError, match="'coco'"):
        ta.convert_boxes([0, 0, 1, 1], "coco")
