"""What a careful user writes with TensorFlow alone. A "baseline" has a column of its own."""

import numpy as np
import tensorflow as tf

from benchmarks.cases import anchors_of
from benchmarks.contenders import NO_FORCE, as_detections, as_targets
from benchmarks.modes import in_map, in_modes, with_gradients


def _all_pairs(grid):
    anchors = anchors_of(grid)
    a_top, a_left, a_bottom, a_right = map(tf.constant, anchors.T)  # each [N]
    a_height, a_width = a_bottom - a_top, a_right - a_left
    a_y, a_x, a_area = a_top + a_height / 2, a_left + a_width / 2, a_height * a_width

    def run(boxes, labels):
        top, left, bottom, right = tf.split(boxes, 4, axis=-1)  # each [B, M, 1]
        height = tf.nn.relu(tf.minimum(bottom, a_bottom) - tf.maximum(top, a_top))
        width = tf.nn.relu(tf.minimum(right, a_right) - tf.maximum(left, a_left))
        iou = height * width / ((bottom - top) * (right - left) + a_area - height * width)
        best, positive = tf.argmax(iou, 1, tf.int32), tf.reduce_max(iou, 1) >= 0.5
        top, left, bottom, right = tf.unstack(tf.gather(boxes, best, batch_dims=1), axis=-1)
        shift = [((left + right) / 2 - a_x) / a_width, ((top + bottom) / 2 - a_y) / a_height]
        growth = [tf.math.log((right - left) / a_width), tf.math.log((bottom - top) / a_height)]
        deltas = tf.where(positive[..., None], tf.stack(shift + growth, -1) * [10, 10, 5, 5], 0.0)
        return tf.where(positive, tf.gather(labels, best, batch_dims=1), 0), deltas

    return run


def assign_targets(grid, boxes, labels):
    options = {"read": lambda x: as_targets(*x), "differs": NO_FORCE}
    return {"baseline": in_modes(_all_pairs(grid), boxes, labels, **options)["XLA"]}


def assign_targets_in_map(grid, boxes, labels):
    match, options = _all_pairs(grid), {"read": lambda x: as_targets(*x), "differs": NO_FORCE}
    modes = in_map(lambda boxes, labels: match(boxes[None], labels[None]), boxes, labels, **options)
    return {"baseline": modes["XLA"]}


bboxes_encode_in_map = assign_targets_in_map


def _sorted_loss(logits, deltas, labels, wanted):
    entropy = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
    positive = labels > 0
    positives = tf.reduce_sum(tf.cast(positive, tf.int32), axis=1)
    hardness = tf.stop_gradient(tf.where(positive, -1.0, entropy))
    ranked = tf.sort(hardness, direction="DESCENDING")
    last = tf.minimum(3 * tf.maximum(positives, 1), tf.shape(labels)[1]) - 1
    used = positive | (hardness >= tf.gather(ranked, last, batch_dims=1)[:, None])
    error = tf.abs(deltas - wanted)
    smooth = tf.reduce_sum(tf.where(error < 1, 0.5 * error * error, error - 0.5), axis=-1)
    total = tf.reduce_sum(tf.where(used, entropy, 0.0) + tf.where(positive, smooth, 0.0))
    return total / tf.cast(tf.maximum(tf.reduce_sum(positives), 1), tf.float32)


def multibox_loss(logits, deltas, labels, wanted, **_):
    run = with_gradients(_sorted_loss, 2)
    return in_modes(run, logits, deltas, labels, wanted, library="sort-based")


def _centre_form(anchors):
    """`[4, N]`: y, x, height and width."""
    return tf.constant(np.hstack([(anchors[:, :2] + anchors[:, 2:]) / 2, _sides(anchors)]).T)


def _sides(boxes):
    return boxes[..., 2:] - boxes[..., :2]


def _decode(deltas, y, x, height, width):
    dx, dy, dw, dh = tf.unstack(deltas, axis=-1)
    y, x = y + dy * height, x + dx * width
    height, width = tf.exp(dh) * (height / 2), tf.exp(dw) * (width / 2)
    return tf.stack([y - height, x - width, y + height, x + width], -1)


def detect(anchors, logits, deltas, **_):
    centres = tf.unstack(_centre_form(anchors))

    def candidates(logits, deltas):
        boxes = _decode(deltas * [0.1, 0.1, 0.2, 0.2], *centres)
        return boxes[:, :, None], tf.nn.softmax(logits)[..., 1:]

    def contender(library, candidates):
        def run(*heads):
            return tf.image.combined_non_max_suppression(*candidates(*heads), 200, 200, 0.45, 0.01)

        def read(found):
            return as_detections(found[0], found[1], found[2] + 1)

        return in_modes(run, logits, deltas, library=library, modes=["plain graph"], read=read)

    return {
        **contender("combined NMS", candidates),
        **contender("combined NMS after XLA", tf.function(candidates, jit_compile=True)),
        "combined NMS, XLA": "the op has no XLA kernel, so only what comes before it compiles",
    }


def propose(grid, logits, deltas):
    centres = _centre_form(anchors_of(grid))

    def run(logits, deltas):
        logits, best = tf.math.top_k(logits[..., 0], 6000)
        anchors = tf.unstack(tf.gather(centres, best, axis=1))
        boxes = tf.clip_by_value(_decode(tf.gather(deltas, best, batch_dims=1), *anchors), 0, 1)
        large = tf.reduce_min(_sides(boxes) * grid[2], axis=-1) >= 16
        scores = tf.where(large, tf.sigmoid(logits), 0.0)
        boxes, scores = boxes[:, :, None], scores[..., None]
        return tf.image.combined_non_max_suppression(boxes, scores, 300, 300, 0.7, 0.0)

    modes = in_modes(run, logits, deltas, read=lambda found: as_detections(*found[:2]))
    return {"baseline": modes["plain graph"]}
