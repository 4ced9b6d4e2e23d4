"""ATSS on the grid's windows, against the oracle's all pairs and against mmdetection."""

import numpy as np
import pytest
import tensorflow as tf
from scenes import BAD_VALUE, random_boxes, random_grid

from tf_anchors import AnchorGrid, AnchorLevel, match_atss, reference
from tf_anchors.matching.assignment import INVALID

pytestmark = pytest.mark.slow


def pyramid(img_shape, strides):
    levels = [AnchorLevel([(8 * stride, 8 * stride)], stride) for stride in strides]
    return AnchorGrid(levels, [-(-np.array(img_shape) // stride) for stride in strides], img_shape)


GRID = pyramid((120, 200), (8, 16, 64))


def assert_same(found, expected):
    np.testing.assert_array_equal(found.objects, expected.objects)
    np.testing.assert_array_equal(found.labels, expected.labels)
    np.testing.assert_allclose(found.iou, expected.iou, atol=1e-5)


def test_equals_the_oracle_and_checks_its_input_in_every_mode(in_mode, mode):
    rng = np.random.default_rng(0)
    boxes = random_boxes(rng, 3, 30, snap=50)  # centres fall midway between cells
    labels = rng.choice([-1, 1, 2, 3], (3, 30)).astype(np.int32)
    boxes[2] = 0
    match = in_mode(lambda *x: match_atss(GRID, *x))
    assert_same(match(boxes, labels), reference.match_atss(GRID, boxes, labels))

    boxes[1, 4] = 30, 40, 120, 200
    if mode == "xla":
        found = match(boxes, labels)
        assert (found.labels == INVALID).all(axis=1).tolist() == [False, True, False]
        assert np.isnan(found.iou[1]).all()
    else:
        with pytest.raises(BAD_VALUE, match="120.*pixels"):
            match(boxes, labels)


@pytest.mark.parametrize("seed", range(6))
def test_equals_the_oracle_on_random_grids(seed):
    rng = np.random.default_rng(seed)
    grid, options = (
        random_grid(rng),
        {"top_k": [9, 1, 20][seed % 3], "force": ["best", None][seed % 2]},
    )
    for snap in (None, 16) * 4:
        boxes, labels = random_boxes(rng, 2, 25, snap=snap), rng.choice([-1, 1, 2, 3], (2, 25))
        expected = reference.match_atss(grid, boxes, labels, **options)
        assert_same(match_atss(grid, boxes, labels, **options), expected)


def test_one_trace_serves_every_image_size_down_to_maps_of_one_cell():
    levels = GRID.levels

    @tf.function(input_signature=[tf.TensorSpec([2], tf.int32), tf.TensorSpec([None, 4])])
    def match(size, boxes):
        maps = [-(-size // int(level.stride)) for level in levels]
        return match_atss(AnchorGrid(levels, maps, size), boxes, tf.range(tf.shape(boxes)[0]) + 1)

    rng = np.random.default_rng(1)
    for size, count in [((8, 300), 6), ((250, 20), 6), ((7, 7), 2), ((90, 130), 0)]:
        boxes, grid = random_boxes(rng, count), pyramid(size, (8, 16, 64))
        assert_same(match(size, boxes), reference.match_atss(grid, boxes, np.arange(count) + 1))


def test_every_object_gets_an_anchor_unless_the_papers_rule_is_asked_for():
    between_centres, repeated = [[0.06, 0.035, 0.07, 0.045]], [[0.2, 0.3, 0.7, 0.6]] * 60
    boxes, labels = between_centres + repeated, [1] * 61
    assert set(match_atss(GRID, boxes, labels, force=None).objects.numpy()) == {-1, 1}
    assert set(match_atss(GRID, boxes, labels).objects.numpy()) == set(range(-1, 61))


def test_equals_mmdetection(shared):
    stored = np.load(shared / "peer_outputs/atss.npz")
    grid, boxes = pyramid(stored["img_shape"], stored["strides"]), stored["boxes"]
    for match in (match_atss, reference.match_atss):
        found = match(grid, boxes, np.ones(boxes.shape[:2], int), force=None)
        np.testing.assert_array_equal(found.objects, stored["objects"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grid": GRID.boxes}, "needs an AnchorGrid"),
        ({"top_k": 0}, "top_k.*not 0"),
        ({"force": "bipartite"}, "'best' or None"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        match_atss(**{"grid": GRID, "boxes": [[0, 0, 1, 1]], "labels": [1], **options})
