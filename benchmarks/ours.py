"""This project's contenders."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import tensorflow as tf

import tf_anchors as ta
from benchmarks.modes import ALL, in_modes, per_image, with_gradients
from ssd_vgg_300 import SSD300, SSDNet
from tf_anchors.training.train import _learner, _step_function


def targets(grid, boxes, labels):
    grid = ta.AnchorGrid([ta.AnchorLevel(*level) for level in grid[0]], *grid[1:])
    all_pairs_fit = labels.size * len(grid.boxes) < 2e7
    modes = [mode for mode in ALL if mode != "XLA" or all_pairs_fit]
    return in_modes(lambda *x: ta.assign_targets(grid, *x), boxes, labels, modes=modes)


def anchors(size):
    levels = ta.fpn_levels()
    maps = [[-(-side // int(level.stride)) for side in size] for level in levels]
    modes = [mode for mode in ALL if mode != "XLA"]
    return in_modes(lambda *x: ta.AnchorGrid(levels, *x).boxes, maps, size, modes=modes)


def loss(logits, deltas, labels, wanted, **_):
    run = with_gradients(lambda *x: tf.add(*ta.multibox_loss(x[0], x[1], ta.Targets(*x[2:]))))
    return in_modes(run, logits, deltas, labels, wanted)


def detect(anchors, logits, deltas, threshold, **_):
    anchors = tf.constant(anchors)
    return in_modes(lambda *x: ta.detect(*x, anchors, score_threshold=threshold), logits, deltas)


def iou(anchors, boxes):
    return in_modes(ta.pairwise_iou, boxes, anchors)


def encode(anchors, boxes):
    return in_modes(ta.encode_boxes, boxes, anchors)


def decode(anchors, boxes):
    return in_modes(ta.decode_boxes, boxes, anchors)


def encode_in_dataset(grid, boxes, labels):
    net = SSDNet(SSD300._replace(width=0.01))
    layers = net.anchors((300, 300))

    def encoded(boxes, labels):
        return tuple(map(tuple, net.bboxes_encode(labels, boxes, layers)))

    return {
        "bboxes_encode": per_image(encoded, boxes, labels),
        "assign_targets": per_image(
            lambda *x: ta.assign_targets(net.anchor_grid(), *x), boxes, labels
        ),
    }


def adapters(logits, deltas, scene, **_):
    net = SSDNet(SSD300._replace(width=0.01))
    layers, grid = net.anchors((300, 300)), net.anchor_grid()

    def by_level(flat):
        parts = zip(tf.split(flat, grid.level_counts, axis=1), grid.feat_shapes, strict=True)
        return [tf.reshape(x, [1, *shape, -1, x.shape[-1]]) for x, shape in parts]

    logits, deltas = by_level(logits), by_level(deltas)
    objects = tf.constant(scene["labels"][0]), tf.constant(scene["boxes"][0])
    encoded = tf.nest.map_structure(lambda x: x[None], net.bboxes_encode(*objects, layers))
    predictions = [tf.nn.softmax(x) for x in logits]
    methods = {
        "anchors": (net.anchors, [tf.constant([300, 300])]),
        "bboxes_encode": (lambda *x: net.bboxes_encode(*x, layers), objects),
        "bboxes_decode": (lambda x: net.bboxes_decode(x, layers), [deltas]),
        "detected_bboxes": (
            lambda *x: net.detected_bboxes(*x, 0.01, 0.45),
            [predictions, net.bboxes_decode(deltas, layers)],
        ),
        "losses": (net.losses, [logits, deltas, *encoded]),
    }
    return {
        f"{name}, {mode}": partial(run, *arguments)
        for name, (method, arguments) in methods.items()
        for mode, run in (("function", tf.function(method)), ("eager", method))
    }


def model(images):
    """The exports hold resizing, decoding and suppression. The bare convolutions do not."""
    net = SSDNet(SSD300._replace(preprocessing="imagenet"))
    inputs = net.preprocess(images)
    # Random heads score all 20 classes near 1/21. A background bias makes them sparse, as trained.
    for name, weight in net.named_weights.items():
        if name.endswith("conv_cls/weights"):
            weight.assign(weight * 10)
        if name.endswith("conv_cls/biases"):
            weight.assign(7.0 * (np.arange(weight.shape[0]) % 21 == 0))
    bare = tf.function(lambda x: net.net(x)[1:3])
    calls = {
        "bare convolutions": lambda: bare(inputs),
        "SSDNet.detect, eager": lambda: net.detect(images),
    }
    exports = {
        "SavedModel export": ("saved", False),
        "LiteRT export, float32": ("float.tflite", False),
        "LiteRT export, int8": ("int8.tflite", True),
        "ONNX export": ("model.onnx", False),
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, (file, int8) in exports.items():
            ta.export(net, Path(folder) / file, images=images, int8=int8)
            calls[name] = partial(ta.load_detector(Path(folder) / file), images[0])
    return calls


def train_step(grid, boxes, labels):
    """Two steps of the default batch size, so that both sides see 8 images."""
    net = SSDNet(SSD300._replace(preprocessing="imagenet"))
    images, strategy = tf.random.uniform([4, 300, 300, 3], 0, 255), tf.distribute.get_strategy()
    halves = [ta.assign_targets(net.anchor_grid(), boxes[k::2], labels[k::2]) for k in range(2)]

    def steps(precision):
        step = _step_function(*_learner(net, ta.TrainSettings(precision=precision), 999), strategy)
        return lambda: [step((images, targets)) for targets in halves]

    return {f"ours, {precision}": steps(precision) for precision in ("float32", "mixed_bfloat16")}
