"""Suppression that returns each class's boxes apart, as SSD-TensorFlow's does."""

import tensorflow as tf

from tf_anchors.graph import shape_of, under_xla
from tf_anchors.ops.detection import usable_candidates
from tf_anchors.ops.nms import suppress_in_tiles, suppress_sorted, take


def suppress_per_class(
    scores: tf.Tensor,
    boxes: tf.Tensor,
    least_score: tf.Tensor,
    iou_threshold: tf.Tensor,
    window: tf.Tensor | None,
    *,
    top_k: int,
    keep: int,
) -> tuple[tf.Tensor, tf.Tensor]:
    """Greedy non-maximum suppression of each class's `top_k` best boxes.

    Args:
        scores: `[B, N, C]`, with no background column.
        boxes: `[B, N, 4]`.
        least_score: The lowest score to keep.
        iou_threshold: A box is suppressed by a better one that it overlaps more than this.
        window: `[4]` to clip the results to, or None.
        top_k: How many boxes of each class go in.
        keep: K, how many come out.

    Returns:
        Scores `[B, C, K]` and boxes `[B, C, K, 4]`, zero padded.
    """
    scores, boxes = usable_candidates(scores, boxes, scores >= least_score)
    batch, count, classes = shape_of(scores)
    width = tf.minimum(top_k, count)
    # Each class becomes an image of its own, with one class.
    scores, rows = tf.math.top_k(tf.transpose(scores, [0, 2, 1]), width)
    scores = tf.reshape(scores, [-1, width, 1])
    boxes = tf.reshape(take(boxes, tf.reshape(rows, [batch, -1])), [-1, width, 4])
    if under_xla():
        scores, places = suppress_in_tiles(scores, boxes, iou_threshold, keep)
    else:
        scores, places = suppress_sorted(scores[..., 0], boxes, None, iou_threshold, keep)
    boxes = take(boxes, tf.minimum(places, width - 1))
    if window is not None:
        boxes = tf.clip_by_value(boxes, tf.tile(window[:2], [2]), tf.tile(window[2:], [2]))
    boxes = tf.where(scores[..., None] > 0, boxes, 0.0)
    return tf.reshape(scores, [batch, classes, keep]), tf.reshape(boxes, [batch, classes, keep, 4])
