"""The generalised IoU loss."""

import tensorflow as tf

from tf_anchors.graph import TensorLike, op, require, run_as_graph
from tf_anchors.ops.boxes import as_boxes, corners

_LEAST_AREA = 1e-12  # far below a pixel's, and its square is still a float32


@op
def giou_loss(a: TensorLike, b: TensorLike) -> tf.Tensor:
    """One minus the generalised IoU of each pair of boxes.

    It is 0 for equal boxes and nears 2 for distant ones, so it has a gradient even where they do
    not overlap. Boxes with no area give finite values and gradients. A box with a NaN gives NaN.

    Args:
        a: `[..., 4]`, such as the output of `decode_boxes`.
        b: `[..., 4]`; broadcasts against `a`.

    Returns:
        `[...]`.

    >>> giou_loss([0, 0, 1, 1], [[0, 0, 1, 0.5], [0, 3, 1, 4]]).numpy().tolist()
    [0.5, 1.5]
    """
    a, b = as_boxes(a, "a"), as_boxes(b, "b")
    try:
        tf.broadcast_static_shape(a.shape, b.shape)
    except ValueError:
        raise ValueError(f"a is {a.shape} and b is {b.shape}. Give the boxes in pairs.") from None
    return run_as_graph(_giou_loss, a, b)


def _giou_loss(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    a_top, a_left, a_bottom, a_right = corners(a)
    b_top, b_left, b_bottom, b_right = corners(b)
    overlap_height = tf.nn.relu(tf.minimum(a_bottom, b_bottom) - tf.maximum(a_top, b_top))
    overlap_width = tf.nn.relu(tf.minimum(a_right, b_right) - tf.maximum(a_left, b_left))
    hull_height = tf.maximum(a_bottom, b_bottom) - tf.minimum(a_top, b_top)
    hull_width = tf.maximum(a_right, b_right) - tf.minimum(a_left, b_left)
    overlap, hull = overlap_height * overlap_width, hull_height * hull_width
    union = _checked_area(a) + _checked_area(b) - overlap
    return 1 - _share(overlap, union) + _share(hull - union, hull)


def _share(part: tf.Tensor, whole: tf.Tensor) -> tf.Tensor:
    """`part / whole`, but 0 with no gradient where the whole has no area."""
    return part / tf.where(whole < _LEAST_AREA, float("inf"), whole)


def _checked_area(boxes: tf.Tensor) -> tf.Tensor:
    """An inverted box is an error, and under XLA has an area of NaN."""
    top, left, bottom, right = corners(boxes)
    height, width = bottom - top, right - left
    inverted = (height < 0) | (width < 0)
    shortest = tf.reduce_min(tf.where(inverted, tf.minimum(height, width), 0.0))
    area = height * width * tf.where(inverted, float("nan"), 1.0)
    message = "A box is inverted, with a side of {}. Give (ymin, xmin, ymax, xmax)."
    return require(area, shortest >= 0, message, shortest)
