"""Calls whose time and memory `scale` measures. Each function takes a size, and gives the call."""

import numpy as np
import tensorflow as tf

import tf_anchors as ta
from benchmarks import cases
from benchmarks.modes import in_mode, with_gradients
from benchmarks.ours import anchor_grid
from tf_anchors.serving.runners import Runner


def _warm(function, mode, *arrays):
    """The call, once it has been traced and compiled."""
    run, tensors = in_mode(function, mode), [tf.constant(x) for x in arrays]
    run(*tensors)
    return lambda: run(*tensors)


def _targets(grid, boxes, mode):
    grid, labels = anchor_grid(grid), np.ones(len(boxes), np.int32)
    return _warm(lambda *x: ta.assign_targets(grid, *x), mode, boxes, labels)


def pyramid_targets(objects, mode):
    boxes = cases.random_boxes(np.random.default_rng(0), objects, 0.01, 0.3)
    return _targets(cases.FPN, boxes, mode)


def identical_targets(objects, mode):
    return _targets(cases.SSD300, np.float32([[0.3, 0.35, 0.55, 0.5]] * objects), mode)


def crowded_targets(objects, mode):
    return _targets(cases.SSD300, cases.random_boxes(np.random.default_rng(0), objects), mode)


def _heads(batch):
    case = cases.heads(8, 21)
    names = "logits", "deltas", "labels", "wanted"
    return case["anchors"], [case[name].repeat(batch // 8, 0) for name in names]


def loss(batch, mode):
    run = with_gradients(lambda *x: tf.add(*ta.multibox_loss(x[0], x[1], ta.Targets(*x[2:]))), 2)
    return _warm(run, mode, *_heads(batch)[1])


def detect(batch, mode):
    anchors, arrays = _heads(batch)
    return _warm(lambda *x: ta.detect(*x, anchors), mode, *arrays[:2])


def evaluate(path):
    """All but the net: a stand-in returns the same 50 detections for each image."""
    data, rng = ta.read_dataset(path), np.random.default_rng(1)
    records = [x._replace(image=np.zeros((1, 1, 3), np.uint8)) for x in data.records]
    found = {"boxes": [cases.random_boxes(rng, 50)], "scores": rng.random((1, 50))}
    found |= {"labels": rng.integers(1, 21, (1, 50)), "count": [50]}
    detector = Runner(lambda _: found, data.class_names)
    return lambda: ta.evaluate(detector, ta.Dataset(records, data.class_names))


def pipeline(path):
    batches = ta.Pipeline(ta.read_dataset(path), (320, 320), 8).batches()
    return lambda: sum(1 for _ in batches)
