"""The parts of serving that need no export: the NumPy steps, the check and the pictures."""

import threading
from dataclasses import asdict, replace

import numpy as np
import pytest
import tensorflow as tf
from scenes import random_boxes

from tf_anchors import reference
from tf_anchors.analysis.draw import draw_detections
from tf_anchors.serving import host
from tf_anchors.serving.check import FLOAT32, INT8, check
from tf_anchors.serving.formats import Metadata, NmsOptions
from tf_anchors.serving.prefetch import prefetched
from tf_anchors.serving.runners import Found, Runner

IMAGE = np.zeros((4, 6, 3), np.uint8)
OPTIONS = NmsOptions()


@pytest.mark.parametrize("half_pixel", [False, True])
@pytest.mark.parametrize("size", [(1, 1), (13, 90), (32, 48), (101, 20)])
def test_the_resize_is_tensorflows(half_pixel, size):
    image = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
    expected = tf.raw_ops.ResizeBilinear(
        images=image[None], size=(32, 48), half_pixel_centers=half_pixel
    )[0]
    found = host.resize(image, [32, 48], half_pixel)
    np.testing.assert_allclose(found, expected, atol=0.51)


@pytest.mark.parametrize(
    "options", [OPTIONS, NmsOptions(0.4, 0.1, 1000), NmsOptions(0, 0.3, 90, class_agnostic=True)]
)
def test_suppression_follows_the_oracle(options):
    rng = np.random.default_rng(1)
    anchors = random_boxes(rng, 300, smallest=0.1) * 1.4 - 0.2
    logits = np.float32(rng.integers(-12, 12, (300, 3)) / 4)  # with many ties
    expected = reference.detect(
        logits, np.zeros((300, 4)), anchors, activation="sigmoid", **asdict(options)
    )
    found = host.suppress(anchors, 1 / (1 + np.exp(-logits)), options)
    assert len(found[1]) == expected.count > 20
    for values, wanted in zip(found, expected, strict=False):
        np.testing.assert_allclose(values, wanted[: expected.count], atol=1e-6)


def scene():
    """15 confident objects, each with a second box just behind the first, and 300 weak boxes."""
    corners = np.stack(np.divmod(np.arange(15), 5), axis=1) * 0.2 + 0.01
    strong = np.hstack([corners, corners + 0.15])
    weak = random_boxes(np.random.default_rng(0), 300).clip(0, 1) * 0.3 + [0.7, 0, 0.7, 0]
    scores = np.zeros((330, 2), np.float32)
    scores[:15, 0] = np.linspace(0.9, 0.4, 15)
    scores[15:30, 0] = scores[:15, 0] - 1e-5
    scores[30:, 1] = np.linspace(0.05, 0.02, 300)
    return np.float32(np.vstack([strong, strong + 0.02, weak])), scores


def checked(tolerance, change=lambda boxes, scores: None, options=OPTIONS):
    """Checks a model whose boxes and scores are the scene's after `change`."""
    boxes, scores = scene()
    change(boxes, scores)
    kept = host.suppress(boxes, scores, options)
    outputs = dict(zip(Found._fields, ([x] for x in (*kept, len(kept[1]))), strict=True))
    model, confident = Runner(lambda _: outputs, ["a", "b"]), 0.3 if tolerance is INT8 else 0
    return check(lambda _: scene(), model, [IMAGE], OPTIONS, tolerance, confident)


def setting(array, rows, value):
    def change(boxes, scores):
        values = {"boxes": boxes, "scores": scores}[array]
        values[rows] = value(values[rows])

    return change


FAULTS = {
    "empty": setting("scores", np.s_[:], lambda x: 0),
    "only weak ones": setting("scores", np.s_[:30], lambda x: 0),
    "one lost": setting("scores", [14, 29], lambda x: 0),
    "one faded": setting("scores", [0, 15], lambda x: x - 0.3),
    "one invented": setting("scores", 40, lambda x: [0.6, 0]),
    "one of another class": setting("scores", [3, 18], lambda x: x[:, ::-1]),
    "one moved": setting("boxes", [3, 18], lambda x: x + [0, 0.06, 0, 0.06]),
    "axes swapped": setting("boxes", np.s_[:30], lambda x: x[:, [1, 0, 3, 2]]),
}


@pytest.mark.parametrize("tolerance", [FLOAT32, INT8], ids=["float32", "int8"])
@pytest.mark.parametrize("fault", FAULTS)
def test_the_check_fails_if_any_confident_detection_differs(tolerance, fault):
    with pytest.raises(ValueError, match="does not agree"):
        checked(tolerance, FAULTS[fault])


@pytest.mark.parametrize("tolerance", [FLOAT32, INT8], ids=["float32", "int8"])
@pytest.mark.parametrize("wrong", [{"iou_threshold": 0.9}, {"max_detections": 10}])
def test_the_check_fails_on_wrong_suppression(tolerance, wrong):
    with pytest.raises(ValueError, match="does not agree"):
        checked(tolerance, options=replace(OPTIONS, **wrong))


def test_the_check_passes_what_rounding_can_do():
    swapped = setting("scores", np.s_[15:30], lambda x: x * 1.0001)
    assert checked(FLOAT32, swapped) == 200
    coarse = setting("scores", np.s_[:], lambda x: (x * 8).round() / 8)
    assert checked(INT8, coarse) == 15
    with pytest.raises(ValueError, match="does not agree"):
        checked(FLOAT32, coarse)


def test_metadata_is_read_back_and_a_later_version_is_refused():
    metadata = Metadata(["狗"], 0.4, False, NmsOptions(0.2), [64, 80], True)
    assert Metadata.from_json(metadata.to_json()) == metadata
    with pytest.raises(ValueError, match="Upgrade"):
        Metadata.from_json('{"format_version": 3}')


def test_the_next_items_load_during_the_work_on_this_one_but_only_a_few():
    started = [threading.Event() for _ in range(20)]
    stream = prefetched(lambda k: started[k].set() or -k, range(20))
    first = next(stream)
    assert started[2].wait(10) and not started[9].is_set()
    assert [(k, x.result()) for k, x in [first, *stream]] == [(k, -k) for k in range(20)]


def test_a_drawing_keeps_its_size_and_leaves_a_crowded_photo_visible():
    image = np.full((900, 1400, 3), 90, np.uint8)
    corners = np.stack(np.divmod(np.arange(200), 20), axis=1) * [0.1, 0.05]
    boxes = np.hstack([corners, corners + [0.09, 0.045]])
    found = Found(boxes, np.linspace(1, 0.3, 200), np.arange(200) % 3 + 1, 200)
    picture = draw_detections(image, found, ["red blood cell", "猫", "a\nb"])
    changed = (picture != image).any(axis=-1)
    assert picture.shape == image.shape and (image == 90).all() and changed.mean() < 0.25
    bottoms = (boxes[:, 2] * 900).round().astype(int)
    assert changed[bottoms, (boxes[:, 3] * 1400).round().astype(int)].all()
    assert (draw_detections(image, found.above(1), []) == image).all()


def test_the_check_accepts_two_anchors_that_clip_to_one_box_in_either_order():
    boxes = np.float32([[-9, -9, 1, 1], [0, 0, 10, 10]])
    # Both survive. The export's rounding leads its trace to the second anchor, each time.
    scores = np.float32([[0.9], [0.8999]])
    outputs = {"boxes": [boxes.clip(0, 1)], "scores": [[0.8999] * 2], "labels": [[1, 1]]}
    model = Runner(lambda _: outputs | {"count": [2]}, ["a"])
    assert check(lambda _: (boxes, scores), model, [IMAGE], OPTIONS, FLOAT32, 0) == 2
