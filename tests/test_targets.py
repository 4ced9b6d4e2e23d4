import numpy as np
import pytest
import tensorflow as tf
from scenes import BAD_VALUE, random_boxes, random_grid, ssd300_grid

from tf_anchors import (
    AnchorGrid,
    AnchorLevel,
    assign_targets,
    decode_boxes,
    faster_rcnn_level,
    graph,
    reference,
    sample_targets,
)
from tf_anchors.matching.assignment import INVALID
from tf_anchors.ops.ranking import random_ranks

FORCES = ["bipartite", "ties", None]
GRID = ssd300_grid()


def assert_same(found, expected):
    np.testing.assert_array_equal(found.labels, expected.labels)
    np.testing.assert_allclose(found.deltas, expected.deltas, atol=2e-3)


@pytest.mark.parametrize("force", FORCES)
def test_equals_the_oracle_in_every_mode(in_mode, force):
    rng = np.random.default_rng(0)
    options = {"positive_iou": 0.6, "negative_iou": 0.35, "force": force}
    assign = in_mode(lambda boxes, labels: assign_targets(GRID, boxes, labels, **options))
    for shape in [(3, 25), (1, 0)]:
        boxes = random_boxes(rng, *shape, snap=75)
        labels = rng.choice([-1, 1, 2, 3, 4], shape).astype(np.int32)
        expected = reference.assign_targets(GRID.boxes, boxes, labels, **options)
        assert_same(assign(boxes, labels), expected)


def test_one_trace_serves_every_image_size(in_mode):
    level = AnchorLevel([(20, 30), (50, 25)], stride=8)

    def assign(image, boxes, labels):
        size = tf.shape(image)
        grid = AnchorGrid([level], [(size + 7) // 8], size)
        return assign_targets(grid, boxes, labels, anchor_mask=grid.inside)

    assign, rng = in_mode(assign), np.random.default_rng(1)
    for size in [(90, 161), (130, 70)]:
        grid = reference.AnchorGrid([(level.sizes, 8, 0.5)], [-(-np.array(size) // 8)], size)
        boxes, labels = random_boxes(rng, 6), np.arange(1, 7)
        expected = reference.assign_targets(grid, boxes, labels, anchor_mask=grid.inside)
        assert_same(assign(np.zeros(size), boxes, labels), expected)


@pytest.mark.parametrize("force", FORCES)
@pytest.mark.parametrize("plain", [False, True], ids=["windows", "all pairs"])
def test_equals_the_oracle_on_random_grids(force, plain):
    for seed in range(25):
        rng = np.random.default_rng(seed)
        grid = random_grid(rng)
        for snap in (None, 16):
            shape = (2, rng.choice([1, 5, 60]))
            boxes, labels = random_boxes(rng, *shape, snap=snap), rng.choice([-1, 1, 2, 3], shape)
            negative, positive = np.sort(rng.uniform(0.02, 0.95, 2))
            mask = rng.random((2, len(grid.boxes))) < rng.choice([0.1, 0.7, 1])
            options = dict(
                positive_iou=positive, negative_iou=negative, force=force, anchor_mask=mask
            )
            found = assign_targets(grid.boxes if plain else grid, boxes, labels, **options)
            assert_same(found, reference.assign_targets(grid.boxes, boxes, labels, **options))


@pytest.mark.parametrize("anchors", [GRID, GRID.boxes], ids=["windows", "all pairs"])
@pytest.mark.parametrize("force", ["bipartite", "ties"])
def test_equals_the_oracle_on_a_crowd(anchors, force):
    boxes = random_boxes(np.random.default_rng(2), 300, smallest=0.02, snap=300)
    labels = np.arange(1, 301)
    expected = reference.assign_targets(GRID.boxes, boxes, labels, force=force)
    assert_same(assign_targets(anchors, boxes, labels, force=force), expected)


def test_a_10_px_object_gets_exactly_one_anchor(in_mode):
    box = np.float32([[100, 150, 110, 160]]) / 300
    targets = in_mode(lambda boxes: assign_targets(GRID, boxes, [7]))(box)
    assert targets.labels[targets.labels != 0].tolist() == [7]
    decoded = decode_boxes(targets.deltas, GRID).numpy()
    np.testing.assert_allclose(decoded[targets.labels == 7], box, atol=1e-6)


@pytest.mark.parametrize("copies", [2, 40])
def test_objects_that_prefer_the_same_anchor_each_get_one(copies):
    boxes = np.tile(np.float32([100, 150, 110, 160]) / 300, (copies, 1))
    labels = assign_targets(GRID, boxes, np.arange(1, copies + 1)).labels.numpy()
    assert sorted(labels[labels != 0]) == list(range(1, copies + 1))


def test_near_duplicates_each_get_an_anchor():
    rng = np.random.default_rng(3)
    boxes = np.float32([0.3, 0.5, 0.34, 0.53] + rng.normal(0, 4e-7, (50, 12, 4)))
    labels = assign_targets(GRID, boxes, np.tile(np.arange(1, 13), (50, 1))).labels.numpy()
    assert (labels > 0).sum(axis=1).tolist() == [12] * 50


def test_padding_and_boxes_off_the_image_give_no_positives(in_mode):
    boxes = np.float32([[0, 0, 0, 0], [-1] * 4, [0.2, 0.5, 0.9, 0.5], [1, 0.2, 1.3, 0.6]])
    targets = in_mode(lambda *x: assign_targets(GRID, *x))(boxes, [0, -1, 3, 4])
    assert not targets.labels.any() and not targets.deltas.any()


def test_an_empty_list_is_all_background():
    assert assign_targets(GRID, [], []).labels.numpy().tolist() == [0] * 8732


def test_an_ignore_region_hides_its_anchors_and_forces_none():
    anchors = [[0, 0, 0.5, 0.5], [0, 0.5, 0.5, 1], [0.5, 0, 1, 1]]
    boxes = [[0, 0, 0.5, 0.45], [0.1, 0.6, 0.2, 0.7]]
    assert assign_targets(anchors, boxes, [-1, -1]).labels.numpy().tolist() == [-1, 0, 0]


def test_a_tied_anchor_goes_to_its_own_best_object():
    anchors = [[0, 0, 1, 0.5], [0, 0.5, 1, 1]]
    boxes = [[0.1, 0.1, 0.2, 0.2], [0, 0.3, 1, 1]]
    assert assign_targets(anchors, boxes, [1, 2], force="ties").labels.numpy().tolist() == [2, 2]
    assert assign_targets(anchors, boxes, [1, 2]).labels.numpy().tolist() == [1, 2]


@pytest.mark.parametrize("ragged_rank", [1, 2])
def test_ragged_input_equals_each_image_alone(ragged_rank):
    rng = np.random.default_rng(4)
    boxes = [random_boxes(rng, count).tolist() for count in (3, 0, 1)]
    labels = [[1, 2, 3], [], [4]]
    ragged = tf.ragged.constant(boxes, ragged_rank=ragged_rank), tf.ragged.constant(labels)
    assert_same(assign_targets(GRID, *ragged), reference.assign_targets(GRID.boxes, boxes, labels))


def test_an_rpn_image_with_no_anchor_inside_is_all_ignored():
    grid = AnchorGrid([faster_rcnn_level()], [(7, 63)], (102, 1000))
    box = [[0.1, 0.1, 0.9, 0.3]]
    targets = assign_targets(grid, box, [1], force="ties", anchor_mask=grid.inside)
    assert set(sample_targets(targets, (0, 1)).labels.numpy()) == {-1}


def test_sampling_equals_the_oracle(in_mode):
    rng = np.random.default_rng(5)
    shares = [(0.1, 0.6, 0.3), (0.1, 0.89, 0.01), (0.97, 0.02, 0.01)]
    labels = np.int32([rng.choice([-1, 0, 2], 500, p=p) for p in shares])
    deltas = np.float32(rng.normal(size=(3, 500, 4)) * (labels > 0)[..., None])
    sample = in_mode(lambda *x: sample_targets(x[:2], x[2], count=64, positive_fraction=0.25))
    draws = random_ranks(labels.shape, (3, 4)).numpy()
    found = sample(labels, deltas, [3, 4])
    expected = reference.sample_targets((labels, deltas), draws, count=64, positive_fraction=0.25)
    assert_same(found, expected)
    assert [(found.labels[0] == label).sum() for label in (2, 0)] == [16, 48]
    assert (sample(labels, deltas, [3, 5]).labels != found.labels).any()


@pytest.mark.parametrize(
    ("box", "label", "message"),
    [
        ([0.1, np.nan, 0.5, 0.5], 1, "nan.*not finite"),
        ([0.75, 0.1, 0.25, 0.5], 1, "0.75.*inverted"),
        ([30, 40, 120, 200], 1, "120.*pixels"),
        ([0, 0, 120, 200], 1, "120.*pixels"),
        ([0.25, 0.1, 0.5, 0.5], 0, "0.25.*labelled 0"),
    ],
)
def test_a_bad_box_is_named_or_under_xla_spoils_its_image(in_mode, mode, box, label, message):
    anchors = [[0, 0, 1, 0.5], [0, 0.5, 1, 1]]
    assign = in_mode(lambda *x: assign_targets(anchors, *x, force=None))
    boxes, labels = np.float32([[0, 0.5, 1, 1], box]), [2, label]
    if mode == "xla":
        targets = assign(boxes, labels)
        assert (targets.labels == INVALID).all() and np.isnan(targets.deltas).all()
    else:
        with pytest.raises(ValueError if mode == "eager" else BAD_VALUE, match=message):
            assign(boxes, labels)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": [1, 2]}, r"\(1, 4\) and labels \(2,\)"),
        ({"boxes": [[0, 0, 1]]}, r"\(1, 3\)"),
        ({"positive_iou": 50}, "positive_iou=50"),
        ({"negative_iou": 0.7}, "negative_iou=0.7"),
        ({"force": "best"}, "'best'"),
        ({"anchor_mask": [True]}, "8732 anchors"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        assign_targets(GRID, **{"boxes": [[0, 0, 1, 1]], "labels": [1], **options})


def test_eager_calls_of_other_sizes_and_thresholds_do_not_retrace():
    rng = np.random.default_rng(6)
    assign_targets(GRID, random_boxes(rng, 1, 1), [[1]])
    traces = graph._trace.cache_info().misses
    for k in range(2, 6):
        assign_targets(GRID, random_boxes(rng, k, k), np.ones((k, k)), positive_iou=k / 10)
    assert graph._trace.cache_info().misses == traces
