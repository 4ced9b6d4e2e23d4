"""The box geometry that matching needs. Boxes are `(ymin, xmin, ymax, xmax)`."""

from collections.abc import Sequence

import tensorflow as tf

from tf_anchors.anchors.grid import AnchorGrid
from tf_anchors.compiling import stored
from tf_anchors.graph import TensorLike, as_tensor

TINY = 1e-30
"""Stands in for zero under a division or a logarithm."""


def as_boxes(boxes: AnchorGrid | TensorLike, name: str = "boxes") -> tf.Tensor:
    """A grid's boxes, or the value as a float32 `[..., 4]` tensor."""
    if isinstance(boxes, AnchorGrid):
        return boxes.boxes
    tensor = as_tensor(boxes)
    if tensor.shape.rank == 1 and tensor.shape[0] == 0:
        return tf.reshape(tensor, [0, 4])
    if not tensor.shape.rank or tensor.shape[-1] not in (4, None):
        raise ValueError(f"{name} must have shape [..., 4] and a known rank, not {tensor.shape}.")
    return tensor


def corners(boxes: tf.Tensor) -> list[tf.Tensor]:
    """The four columns of `[..., 4]`. Arithmetic on them avoids slow broadcasts over that axis."""
    return tf.unstack(boxes, 4, axis=-1)


def centre_form(boxes: tf.Tensor) -> list[tf.Tensor]:
    """`[..., 4]` boxes as centre y, centre x, height and width, each `[...]`."""
    ymin, xmin, ymax, xmax = corners(boxes)
    return [(ymin + ymax) * 0.5, (xmin + xmax) * 0.5, ymax - ymin, xmax - xmin]


def iou(a: Sequence[tf.Tensor], b: Sequence[tf.Tensor]) -> tf.Tensor:
    """The IoU of two sets of `corners` that broadcast. A box with no area gives 0."""
    height = tf.nn.relu(tf.minimum(a[2], b[2]) - tf.maximum(a[0], b[0]))
    width = tf.nn.relu(tf.minimum(a[3], b[3]) - tf.maximum(a[1], b[1]))
    overlap = height * width
    areas = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1])
    return overlap / tf.maximum(areas - overlap, TINY)


def iou_table(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    """The `[..., M, N]` IoUs of `[..., M, 4]` boxes with `[..., N, 4]` boxes."""
    rows = [tf.expand_dims(column, -1) for column in corners(a)]
    return iou(rows, [tf.expand_dims(stored(column), -2) for column in corners(b)])


def centre_distance(a: Sequence[tf.Tensor], b: Sequence[tf.Tensor]) -> tf.Tensor:
    """The distance between the centres of two sets of `corners` that broadcast."""
    dy = (a[0] + a[2]) - (b[0] + b[2])
    dx = (a[1] + a[3]) - (b[1] + b[3])
    return tf.sqrt(dy * dy + dx * dx) * 0.5
