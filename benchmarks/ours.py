"""This project's contenders."""

import numpy as np
import tensorflow as tf

import tf_anchors as ta
from benchmarks.cases import fpn
from benchmarks.contenders import (
    Contender,
    as_anchor_sizes,
    as_detections,
    as_sample,
    as_targets,
)
from benchmarks.modes import in_map, in_modes, with_gradients
from ssd_vgg_300 import SSD300, SSDNet


def anchor_grid(grid):
    return ta.AnchorGrid([ta.AnchorLevel(*level) for level in grid[0]], *grid[1:])


def assign_targets(grid, boxes, labels):
    grid = anchor_grid(grid)
    return in_modes(
        lambda *x: ta.assign_targets(grid, *x), boxes, labels, read=lambda x: as_targets(*x)
    )


def _one_at_a_time(function, boxes, labels, read):
    """Eager code has no `Dataset.map`, so there it is a Python loop."""
    pairs = zip(boxes, labels, strict=True)
    images = [(tf.constant(b[c > 0]), tf.constant(c[c > 0])) for b, c in pairs]
    loop = Contender(
        lambda: [function(*image) for image in images],
        lambda outputs: read(tf.nest.map_structure(lambda *x: np.stack(x), *outputs)),
    )
    return in_map(function, boxes, labels, read=read) | {"eager": loop}


def assign_targets_in_map(grid, boxes, labels):
    grid = anchor_grid(grid)
    return _one_at_a_time(
        lambda *x: ta.assign_targets(grid, *x), boxes, labels, lambda x: as_targets(*x)
    )


def bboxes_encode_in_map(grid, boxes, labels):
    net = SSDNet(SSD300._replace(width=0.01))
    layers = net.anchors(grid[2])

    def encode(boxes, labels):
        return tuple(map(tuple, net.bboxes_encode(labels, boxes, layers)))

    def read(outputs):
        classes, deltas, scores = (
            np.hstack([np.reshape(x, (len(boxes), -1)) for x in levels]) for levels in outputs
        )
        return as_targets(classes * (scores >= 0.5), deltas)

    return _one_at_a_time(encode, boxes, labels, read)


def match_atss(grid, boxes, labels, force):
    grid = anchor_grid(grid)
    return in_modes(
        lambda *x: ta.match_atss(grid, *x, force=force),
        *(boxes, labels),
        read=lambda x: {"objects": x.objects.numpy() + 1, "labels": x.labels.numpy()},
    )


def sample_targets(labels, wanted, **_):
    return in_modes(
        lambda labels, wanted, seed: ta.sample_targets(ta.Targets(labels, wanted), seed),
        *(labels, wanted, [1, 2]),
        read=lambda x: as_sample(x.labels),
    )


def _head_loss(loss):
    def total(logits, deltas, labels, wanted):
        return tf.add(*loss(logits, deltas, ta.Targets(labels, wanted)))

    return with_gradients(total, 2)


def multibox_loss(logits, deltas, labels, wanted, **_):
    return in_modes(_head_loss(ta.multibox_loss), logits, deltas, labels, wanted)


def rpn_loss(logits, deltas, labels, wanted, **_):
    return in_modes(_head_loss(ta.rpn_loss), logits, deltas, labels, wanted)


def focal_loss(logits, labels):
    return in_modes(with_gradients(ta.focal_loss, 1), logits, labels)


def giou_loss(anchors, boxes):
    return in_modes(with_gradients(lambda *x: tf.reduce_sum(ta.giou_loss(*x)), 1), boxes, anchors)


def _found(detections):
    return as_detections(detections.boxes, detections.scores, detections.labels)


def detect(anchors, logits, deltas, **_):
    anchors = tf.constant(anchors)
    return in_modes(lambda *x: ta.detect(*x, anchors), logits, deltas, read=_found)


def propose(grid, logits, deltas):
    grid = anchor_grid(grid)
    return in_modes(lambda *x: ta.propose(*x, grid), logits, deltas, read=_found)


def anchors(size, static):
    levels, shapes = ta.fpn_levels(), fpn(*size)[1:]

    def run(*given):
        return ta.AnchorGrid(levels, *(given or shapes)).boxes

    def read(boxes):
        return as_anchor_sizes(boxes.numpy() * np.tile(size, 2))

    return in_modes(run, *([] if static else shapes), read=read)


def pairwise_iou(anchors, boxes):
    return in_modes(ta.pairwise_iou, boxes, anchors)


def encode_boxes(anchors, boxes):
    return in_modes(ta.encode_boxes, boxes, anchors)


def decode_boxes(anchors, boxes):
    return in_modes(ta.decode_boxes, boxes, anchors)


def convert_boxes(boxes, **_):
    return in_modes(lambda x: ta.convert_boxes(x, "cxcywh", "xyxy"), boxes)
