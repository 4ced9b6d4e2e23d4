"""Suppression that returns each class's boxes apart, as SSD-TensorFlow's does."""

import tensorflow as tf

from tf_anchors.graph import outside_xla, shape_of, under_xla
from tf_anchors.ops.nms import checked_count, suppress_sorted
from tf_anchors.ops.ranking import take, take_padded
from tf_anchors.ops.scoring import finite_boxes
from tf_anchors.ops.tiles import Queue, suppress_in_tiles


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
    keep = checked_count("keep_top_k", keep)
    boxes, finite = finite_boxes(boxes)
    scores = tf.where((scores >= least_score) & finite[..., None], scores, 0.0)
    batch, count, classes = shape_of(scores)
    width = min(top_k, count) if isinstance(count, int) else tf.minimum(top_k, count)
    # Each class becomes an image of its own, with one class.
    scores, rows = tf.math.top_k(tf.transpose(scores, [0, 2, 1]), width)
    scores = tf.reshape(scores, [batch * classes, width])
    boxes = take(boxes, tf.reshape(rows, [batch, classes * width]))
    boxes = tf.reshape(boxes, [batch * classes, width, 4])
    suppress = _in_tiles if under_xla() else _with_kernel
    scores, boxes = suppress(scores, boxes, iou_threshold, keep)
    if window is not None:
        boxes = tf.clip_by_value(boxes, tf.tile(window[:2], [2]), tf.tile(window[2:], [2]))
    boxes = tf.where(scores[..., None] > 0, boxes, 0.0)
    return tf.reshape(scores, [batch, classes, keep]), tf.reshape(boxes, [batch, classes, keep, 4])


def _in_tiles(
    scores: tf.Tensor, boxes: tf.Tensor, threshold: tf.Tensor, keep: int
) -> tuple[tf.Tensor, tf.Tensor]:
    found = suppress_in_tiles(
        Queue(scores, lambda rows: (take(scores, rows)[..., None], None), 0.0, keep),
        lambda candidates: (take(boxes, candidates.anchors), candidates.scores),
        threshold,
        keep=keep,
        by_class=False,
    )
    return found.scores, found.boxes


def _with_kernel(
    scores: tf.Tensor, boxes: tf.Tensor, threshold: tf.Tensor, keep: int
) -> tuple[tf.Tensor, tf.Tensor]:
    scores, places = suppress_sorted(scores, boxes, None, outside_xla(threshold), keep)
    return scores, take_padded(boxes, places)
