"""Matching by IoU, and encoding. With static shapes a graph runs the same form as XLA does."""

import math
import re

import numpy as np
import pytest
import tensorflow as tf
from gpu_kernels import lacking_gpu_kernels
from scenes import BAD_VALUE, random_boxes, random_grid, ssd300_grid

from tf_anchors import (
    AnchorGrid,
    AnchorLevel,
    assign_targets,
    check_objects,
    decode_boxes,
    encode_targets,
    faster_rcnn_level,
    graph,
    match_atss,
    match_iou,
    reference,
    sample_targets,
)
from tf_anchors.matching.assignment import INVALID
from tf_anchors.matching.windows import Windows
from tf_anchors.ops.sampling import random_ranks

slow = pytest.mark.slow
FORCES = ["bipartite", "ties", None]
GRID = ssd300_grid()
HALVES = [[0, 0, 1, 0.5], [0, 0.5, 1, 1]]
SMALL_BOX = np.float32([100, 150, 110, 160]) / 300


def assert_same(found, expected):
    for name, field in zip(expected._fields, expected, strict=True):
        tolerance = {"deltas": 2e-3, "iou": 1e-4}.get(name, 0)
        np.testing.assert_allclose(getattr(found, name), field, 0, tolerance, err_msg=name)


def hard_batches(rng, count):
    """Boxes `[2, count, 4]` and labels: scattered, tied on a coarse raster, repeated and padded."""
    for kind in ("scattered", "snapped", "repeated", "padded") * 2:
        boxes = random_boxes(rng, 2, count, snap=None if kind == "scattered" else 16)
        if kind == "repeated":
            boxes = boxes[:, rng.integers(count // 8 + 1, size=count)]
        if kind == "padded":
            boxes[rng.random((2, count)) < 0.8] = 0
        yield boxes, rng.choice([-1, 1, 2, 3], (2, count)).astype(np.int32)


@slow
def test_equals_the_oracle_in_every_mode(in_mode):
    options = {"positive_iou": 0.6, "negative_iou": 0.35}
    assign = in_mode(lambda boxes, labels: assign_targets(GRID, boxes, labels, **options))
    rng = np.random.default_rng(0)
    boxes = random_boxes(rng, 3, 25, snap=75)
    labels = rng.choice([-1, 1, 2, 3, 4], (3, 25)).astype(np.int32)
    boxes[1, :4] = [[0, 0, 0, 0], [-1] * 4, [0.2, 0.5, 0.9, 0.5], [1, 0.2, 1.3, 0.6]]  # padding
    boxes[2], labels[1, 0] = 0, 0
    assert_same(assign(boxes, labels), reference.assign_targets(GRID, boxes, labels, **options))


@slow
def test_one_trace_serves_every_image_size(in_mode, mode):
    level = AnchorLevel([(20, 30), (50, 25)], stride=8)

    def assign(image, boxes, labels):
        size = tf.shape(image)
        grid = AnchorGrid([level], [(size + 7) // 8], size)
        return assign_targets(grid, boxes, labels, anchor_mask=grid.inside)

    assign, rng = in_mode(assign), np.random.default_rng(1)
    sizes = [(90, 161), (130, 70)]
    for size in sizes[:1] if mode in ("xla", "dataset") else sizes:  # those two compile for each
        grid = reference.AnchorGrid([(level.sizes, 8, 0.5)], [-(-np.array(size) // 8)], size)
        boxes, labels = random_boxes(rng, 6), np.arange(1, 7)
        expected = reference.assign_targets(grid, boxes, labels, anchor_mask=grid.inside)
        assert_same(assign(np.zeros(size), boxes, labels), expected)


def check_against_the_oracle(seed, force, form, compiled):
    """Matches and encodes hard batches on a random grid, in one of the three forms of anchors."""
    rng = np.random.default_rng(seed)
    grid = random_grid(rng)
    listed = grid.boxes.numpy()
    padded = listed[::-1] * (rng.random((len(listed), 1)) < 0.9)
    anchors = {"grid": grid, "list": listed, "per image": np.stack([listed, padded])}[form]
    negative, positive = np.sort(rng.uniform(0.02, 0.95, 2))
    rule = {"positive_iou": positive, "negative_iou": negative, "force": force}

    def match(boxes, labels, mask):
        found = match_iou(anchors, boxes, labels, anchor_mask=mask, **rule)
        return found, encode_targets(found, anchors, boxes)

    match = tf.function(match, jit_compile=True) if compiled else match
    for boxes, labels in hard_batches(rng, 40 if compiled else rng.choice([1, 5, 40])):
        mask = rng.random((2, len(listed))) < rng.choice([0.1, 0.7, 1])
        found, targets = match(boxes, labels, mask)
        expected = reference.match_iou(anchors, boxes, labels, anchor_mask=mask, **rule)
        assert_same(found, expected)
        assert_same(targets, reference.encode_targets(expected, anchors, boxes))


@slow
@pytest.mark.parametrize("force", FORCES)
@pytest.mark.parametrize("form", ["grid", "list", "per image"])
def test_equals_the_oracle_on_random_grids(force, form):
    for seed in range(4):
        check_against_the_oracle(seed, force, form, compiled=False)


@slow
@pytest.mark.parametrize(
    ("force", "form"),
    [("bipartite", "grid"), (None, "grid"), ("ties", "grid"), ("bipartite", "per image")],
)
def test_equals_the_oracle_on_a_random_grid_under_xla(force, form):
    check_against_the_oracle(5, force, form, compiled=True)


@slow
@pytest.mark.parametrize("force", ["bipartite", "ties"])
def test_equals_the_oracle_on_a_crowd(force):
    boxes = random_boxes(np.random.default_rng(2), 150, smallest=0.02, snap=300)
    labels = np.arange(1, 151)
    expected = reference.assign_targets(GRID, boxes, labels, force=force)
    for anchors in (GRID, GRID.boxes):
        assert_same(assign_targets(anchors, boxes, labels, force=force), expected)


def test_more_objects_than_anchors_leave_none_free():
    grid = AnchorGrid([AnchorLevel([(20, 30), (50, 25)], stride=16)], [(3, 4)], (48, 64))
    boxes, labels = random_boxes(np.random.default_rng(7), 60, smallest=0.1), np.arange(1, 61)
    found = assign_targets(grid, boxes, labels, positive_iou=1)
    assert_same(found, reference.assign_targets(grid, boxes, labels, positive_iou=1))
    assert len(set(found.labels.numpy()) - {0}) == 24


def test_a_10_px_object_gets_exactly_one_anchor():
    labels, deltas = map(np.asarray, assign_targets(GRID, [SMALL_BOX], [7]))
    assert labels[labels != 0].tolist() == [7]
    np.testing.assert_allclose(decode_boxes(deltas, GRID)[labels == 7], [SMALL_BOX], atol=1e-6)


@pytest.mark.parametrize("copies", [2, 200])
def test_objects_that_prefer_the_same_anchor_each_get_one(copies):
    boxes = np.tile(SMALL_BOX, (copies, 1))
    labels = assign_targets(GRID, boxes, np.arange(1, copies + 1)).labels.numpy()
    assert sorted(labels[labels != 0]) == list(range(1, copies + 1))


@slow
def test_near_duplicates_each_get_an_anchor():
    rng = np.random.default_rng(3)
    boxes = np.float32([0.3, 0.5, 0.34, 0.53] + rng.normal(0, 4e-7, (50, 12, 4)))
    labels = assign_targets(GRID, boxes, np.tile(np.arange(1, 13), (50, 1))).labels.numpy()
    assert (labels > 0).sum(axis=1).tolist() == [12] * 50


@slow
def test_a_batch_with_no_objects_is_all_background_under_xla():
    assign = tf.function(lambda *x: assign_targets(GRID, *x), jit_compile=True)
    labels, deltas = map(np.asarray, assign(tf.zeros([2, 0, 4]), tf.zeros([2, 0], tf.int32)))
    assert labels.shape == (2, 8732) and not labels.any() and not deltas.any()


@slow
def test_a_large_batch_under_xla_is_exact_and_holds_no_table_of_all_pairs():
    grid = AnchorGrid([AnchorLevel([(20, 30), (50, 25)], stride=4)], [(12, 16)], (48, 64))
    rng = np.random.default_rng(8)
    boxes, labels = random_boxes(rng, 40, 50, smallest=0.2), rng.integers(1, 9, (40, 50))
    boxes[:, 45:] = 0
    assign = tf.function(lambda *x: assign_targets(grid, *x), jit_compile=True)
    assert_same(assign(boxes, labels), reference.assign_targets(grid, boxes, labels))
    shapes = re.findall(r"\[([\d,]+)\]", assign.experimental_get_compiler_ir(boxes, labels)("hlo"))
    largest = max(math.prod(map(int, shape.split(","))) for shape in shapes)
    assert largest == 40 * 384 * 4  # the deltas


@slow
@pytest.mark.parametrize("compiled", [False, True])
def test_a_batch_with_no_proposals_gives_empty_targets(compiled):
    assign = tf.function(assign_targets, jit_compile=True) if compiled else assign_targets
    found = assign(tf.zeros([2, 0, 4]), tf.constant([HALVES] * 2), tf.ones([2, 2], tf.int32))
    assert found.deltas.shape == (2, 0, 4)


@slow
def test_an_anchor_with_no_area_is_ignored():
    proposals = [[HALVES[0], [0, 0, 0, 0]], HALVES]
    found = match_iou(proposals, [[HALVES[0]], [HALVES[1]]], [[4], [5]])
    assert found.labels.numpy().tolist() == [[4, -1], [0, 5]]
    assert found.objects.numpy().tolist() == [[0, -1], [-1, 0]]


def test_an_empty_list_is_all_background():
    assert assign_targets(GRID, [], []).labels.numpy().tolist() == [0] * 8732


def test_an_ignore_region_hides_its_anchors_and_forces_none():
    anchors = [[0, 0, 0.5, 0.5], [0, 0.5, 0.5, 1], [0.5, 0, 1, 1]]
    boxes = [[0, 0, 0.5, 0.45], [0.1, 0.6, 0.2, 0.7]]
    assert assign_targets(anchors, boxes, [-1, -1]).labels.numpy().tolist() == [-1, 0, 0]


@slow
def test_a_tied_anchor_goes_to_its_own_best_object():
    anchors = [[0, 0, 1, 0.5], [0, 0.5, 1, 1]]
    boxes = [[0.1, 0.1, 0.2, 0.2], [0, 0.3, 1, 1]]
    assert assign_targets(anchors, boxes, [1, 2], force="ties").labels.numpy().tolist() == [2, 2]
    assert assign_targets(anchors, boxes, [1, 2]).labels.numpy().tolist() == [1, 2]


@slow
@pytest.mark.parametrize("ragged_rank", [1, 2])
def test_ragged_input_equals_each_image_alone(ragged_rank):
    rng = np.random.default_rng(4)
    boxes = [random_boxes(rng, count).tolist() for count in (3, 0, 1)]
    labels = [[1, 2, 3], [], [4]]
    ragged = tf.ragged.constant(boxes, ragged_rank=ragged_rank), tf.ragged.constant(labels)
    assert_same(assign_targets(GRID, *ragged), reference.assign_targets(GRID.boxes, boxes, labels))


@slow
def test_an_rpn_image_with_no_anchor_inside_is_all_ignored():
    grid = AnchorGrid([faster_rcnn_level()], [(7, 63)], (102, 1000))
    box = [[0.1, 0.1, 0.9, 0.3]]
    targets = assign_targets(grid, box, [1], force="ties", anchor_mask=grid.inside)
    assert set(sample_targets(targets, (0, 1)).labels.numpy()) == {-1}


@slow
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


BAD_OBJECTS = [
    ([0.1, np.nan, 0.5, 0.5], 1, "nan.*not finite"),
    ([0.1, 0.1, np.inf, 0.5], 1, "inf.*not finite"),
    ([0.75, 0.1, 0.25, 0.5], 1, "0.75.*inverted"),
    ([30, 40, 120, 200], 1, "120.*pixels"),
    ([0, 0, 120, 200], 1, "120.*pixels"),
    ([0.25, 0.1, 0.5, 0.5], 0, "0.25.*labelled 0"),
    ([0.25, 0.1, 0.5, 0.5], -2, "0.25.*below -1"),
]


def with_one_bad(box, label):
    """Two images, of which the second has the bad object."""
    return np.float32([[HALVES[1]] * 2, [HALVES[1], box]]), np.int32([[2, 2], [2, label]])


@slow
def test_a_bad_box_is_named_or_under_xla_spoils_its_image(in_mode, mode):
    grid = AnchorGrid([AnchorLevel([(8, 4)], stride=(8, 4))], [(1, 2)], (8, 8))  # the halves
    assign = in_mode(lambda *x: assign_targets(grid, *x, force=None))
    for box, label, message in BAD_OBJECTS[:1] if mode == "dataset" else BAD_OBJECTS:
        if mode == "xla":
            labels, deltas = assign(*with_one_bad(box, label))
            assert labels.tolist() == [[0, 2], [INVALID] * 2]
            assert not deltas[0].any() and np.isnan(deltas[1]).all()
        else:
            with pytest.raises(ValueError if mode == "eager" else BAD_VALUE, match=message):
                assign(*with_one_bad(box, label))


@slow
def test_under_xla_the_mark_of_a_bad_value_survives_masking_encoding_and_sampling():
    @tf.function(jit_compile=True)
    def sample(anchors, boxes, labels):
        found = match_iou(anchors, boxes, labels, force=None, anchor_mask=[False, False])
        return sample_targets(encode_targets(found, anchors, boxes), (0, 1), positive_fraction=0)

    anchors = np.float32(HALVES)
    labels, deltas = sample(anchors, *with_one_bad([30, 40, 120, 200], 1))
    assert labels.numpy().tolist() == [[-1, -1], [INVALID] * 2] and np.isnan(deltas[1]).all()
    assert np.all(sample(anchors * 300, *with_one_bad(HALVES[0], 1)).labels == INVALID)


@pytest.mark.parametrize(("box", "label", "message"), [*BAD_OBJECTS, (HALVES[0], 3, "3.*is 2")])
def test_check_objects_names_the_value(box, label, message):
    with pytest.raises(ValueError, match=message):
        check_objects(*with_one_bad(box, label), num_classes=3)


def test_check_objects_pads_a_ragged_batch_and_lets_padding_have_any_label():
    boxes = tf.ragged.constant([[HALVES[0], [0, 0, 0, 0]], []], ragged_rank=1)
    boxes, labels = check_objects(boxes, tf.ragged.constant([[2, 99], []]), num_classes=3)
    assert boxes.shape == (2, 2, 4) and labels.numpy().tolist() == [[2, 99], [0, 0]]


@slow
@pytest.mark.parametrize("match", [match_iou, match_atss])
def test_a_trace_that_is_reused_across_xla_is_checked_or_refused(match):
    grid = AnchorGrid([AnchorLevel([(8, 4)], stride=(8, 4))], [(1, 2)], (8, 8))
    good, bad = with_one_bad(HALVES[0], 1), with_one_bad([30, 40, 120, 200], 1)
    specs = [tf.TensorSpec([None, None, 4]), tf.TensorSpec([None, None], tf.int32)]

    def labels_of(boxes, labels):
        return match(grid, boxes, labels, force=None).labels

    def under_xla(function):
        return tf.function(lambda *x: function(*x), jit_compile=True)

    first_inside = tf.function(labels_of, input_signature=specs)
    inside = under_xla(first_inside)(*good)
    np.testing.assert_array_equal(first_inside(*good), inside)
    with pytest.raises(BAD_VALUE, match="120.*pixels"):
        first_inside(*bad)

    first_outside = tf.function(labels_of, input_signature=specs)
    np.testing.assert_array_equal(first_outside(*good), inside)
    with pytest.raises(BAD_VALUE, match="first_traced_outside_XLA.Give_it_jit_compile"):
        under_xla(first_outside)(*good)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": [1, 2]}, r"\(1, 4\) and labels \(2,\)"),
        ({"boxes": [[0, 0, 1]]}, r"\(1, 3\)"),
        ({"positive_iou": 50}, "positive_iou=50"),
        ({"negative_iou": 0.7}, "negative_iou=0.7"),
        ({"force": "best"}, "'best'"),
        ({"anchor_mask": [True]}, "8732 anchors"),
        ({"anchors": GRID.pixel_boxes}, "reach 420.*in pixels"),
        ({"anchors": [[0, 0, np.nan, 1]]}, "not finite"),
        ({"anchors": [HALVES]}, r"\(1, 2, 4\) and boxes \(1, 4\)"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        assign_targets(**{"anchors": GRID, "boxes": [[0, 0, 1, 1]], "labels": [1], **options})


def test_eager_calls_of_other_sizes_and_thresholds_do_not_retrace():
    rng = np.random.default_rng(6)
    assign_targets(GRID, random_boxes(rng, 1, 1), [[1]])
    traces = graph._trace.cache_info().misses
    for k in range(2, 6):
        assign_targets(GRID, random_boxes(rng, k, k), np.ones((k, k)), positive_iou=k / 10)
    assert graph._trace.cache_info().misses == traces


@slow
@pytest.mark.parametrize("compiled", [False, True])
def test_every_op_has_a_gpu_kernel(compiled):
    def everything(boxes, labels):
        boxes, labels = check_objects(boxes, labels, num_classes=4)
        return (
            assign_targets(GRID, boxes, labels),
            match_iou(GRID.boxes, boxes, labels, force="ties", anchor_mask=GRID.inside),
            sample_targets(encode_targets(match_atss(GRID, boxes, labels), GRID, boxes), (0, 1)),
        )

    specs = tf.TensorSpec([None, None, 4]), tf.TensorSpec([None, None], tf.int32)
    traced = tf.function(everything, jit_compile=compiled).get_concrete_function(*specs)
    assert not lacking_gpu_kernels(traced)


def test_each_cell_of_a_huge_window_has_its_own_anchor():
    side, pitch = 4400, 4500  # under the limit of 20 million anchors
    windows = Windows(*(tf.constant([x]) for x in (0, 0, side, pitch, 1, 0, side**2)))
    cells = np.arange(side**2 - 2 * side, side**2, dtype=np.int32)
    _, anchors = windows.pairs(tf.zeros_like(cells), tf.constant(cells))
    np.testing.assert_array_equal(anchors, cells // side * pitch + cells % side)
