"""Brings objects and anchors into one form, and finds the bad values among them."""

from typing import NamedTuple

import tensorflow as tf

from tf_anchors.anchors.grid import AnchorGrid
from tf_anchors.graph import Size, TensorLike, as_tensor, op, require, run_as_graph
from tf_anchors.matching.assignment import IGNORED
from tf_anchors.matching.geometry import as_boxes, corners

# No normalised box is this large or this far out, and nearly every box in pixels is.
_LONGEST_SIDE = 4.0
_FARTHEST = 16.0

_NOT_FINITE, _INVERTED, _IN_PIXELS, _NOT_A_CLASS, _PAST_THE_CLASSES = range(1, 6)
_MESSAGES = {
    _NOT_FINITE: "is not finite. Fix it or remove it.",
    _INVERTED: "is inverted. Give (ymin, xmin, ymax, xmax); see convert_boxes.",
    _IN_PIXELS: "looks like pixels. Divide by the image size; see convert_boxes.",
    _NOT_A_CLASS: "is labelled 0 or below -1. Classes start at 1, 0 is background, "
    "and -1 marks a region to ignore.",
}


class Culprit(NamedTuple):
    """The object that an error shows."""

    fault: tf.Tensor  # 0 if no object has one
    box: tf.Tensor
    label: tf.Tensor

    @classmethod
    def among(cls, faults: tf.Tensor, boxes: tf.Tensor, labels: tf.Tensor) -> "Culprit":
        """Picks one by the `faults` from `inspect_objects`."""
        # One more row stands in for the culprit where there are no boxes.
        faults, labels = (tf.pad(tf.reshape(x, [-1]), [[0, 1]]) for x in (faults, labels))
        boxes = tf.pad(tf.reshape(boxes, [-1, 4]), [[0, 1], [0, 0]])
        row = tf.argmax(tf.cast(faults, tf.float32))  # a GPU has no argmax of int32
        return cls(*(tf.gather(x, row) for x in (faults, boxes, labels)))

    def checked(self) -> tf.Tensor:
        """A tensor to wait for, which fails if the box or its label is bad."""
        fault = self.fault
        # XLA compiles no op on strings, so each fault has an assertion of its own.
        for kind, text in _MESSAGES.items():
            fault = require(fault, tf.not_equal(self.fault, kind), "The box {} " + text, self.box)
        return fault


def inspect_objects(
    boxes: tf.Tensor, labels: tf.Tensor, num_classes: int | None = None
) -> tuple[tf.Tensor, tf.Tensor]:
    """Which boxes are not padding, and each one's first fault, or 0 for none."""
    ymin, xmin, ymax, xmax = corners(boxes)
    height, width = ymax - ymin, xmax - xmin
    shorter, longer = tf.minimum(height, width), tf.maximum(height, width)
    start, end = tf.maximum(ymin, xmin), tf.minimum(ymax, xmax)
    real = (shorter > 0) & (start < 1) & (end > 0)
    applies = {
        _NOT_FINITE: ~tf.math.is_finite(height + width),
        _INVERTED: shorter < 0,
        _IN_PIXELS: (shorter > 0) & ((longer > _LONGEST_SIDE) | (start > _FARTHEST)),
        _NOT_A_CLASS: real & (labels < 1) & tf.not_equal(labels, IGNORED),
    }
    if num_classes is not None:
        applies[_PAST_THE_CLASSES] = real & (labels >= num_classes)
    faults = tf.zeros_like(labels)
    for kind in reversed(applies):
        faults = tf.where(applies[kind], kind, faults)
    return real, faults


@op
def check_objects(
    boxes: TensorLike, labels: TensorLike, num_classes: int | None = None
) -> tuple[tf.Tensor, tf.Tensor]:
    """Makes the matchers' checks, for use ahead of a step that XLA compiles, which drops them.

    Args:
        boxes: Normalised `[M, 4]`, padded `[B, M, 4]`, or ragged `[B, (M), 4]`.
        labels: `[M]` or `[B, M]`.
        num_classes: Background included. If given, an object's label must be below it.

    Returns:
        The boxes and labels as dense float32 and int32 tensors that wait for the checks.

    >>> check_objects([[0, 0, 1, 1]], [4], num_classes=4)  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    ValueError: The box 0 0 1 1 is labelled 4, and the last class is 3. ...
    """
    return run_as_graph(_check_objects, *as_objects(boxes, labels), num_classes=num_classes)


def _check_objects(
    boxes: tf.Tensor, labels: tf.Tensor, *, num_classes: int | None
) -> tuple[tf.Tensor, tf.Tensor]:
    labels = one_label_each(boxes, labels)
    culprit = Culprit.among(inspect_objects(boxes, labels, num_classes)[1], boxes, labels)
    checked = culprit.checked()
    if num_classes is not None:
        message = (
            f"The box {{}} is labelled {{}}, and the last class is {num_classes - 1}. "
            "Give the net more classes, or renumber the labels."
        )
        known = tf.not_equal(culprit.fault, _PAST_THE_CLASSES)
        checked = require(checked, known, message, culprit.box, culprit.label)
    with tf.control_dependencies([checked]):
        return tf.identity(boxes), tf.identity(labels)


def one_label_each(boxes: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """Returns `labels`, after a run-time check if the shapes are not static."""
    if boxes.shape.is_fully_defined() and labels.shape.is_fully_defined():
        return labels
    shapes = tf.shape(boxes)[:-1], tf.shape(labels)
    same = tf.reduce_all(tf.equal(*shapes))
    return require(labels, same, "boxes is {} x 4 but labels is {}. Label each box.", *shapes)


def as_boxes_of_objects(boxes: TensorLike) -> tf.Tensor:
    """Boxes as a dense tensor that passes no gradient."""
    if isinstance(boxes, tf.RaggedTensor):
        boxes = boxes.to_tensor(shape=[None, None, 4])
    return tf.stop_gradient(as_boxes(boxes))


def as_objects(boxes: TensorLike, labels: TensorLike) -> tuple[tf.Tensor, tf.Tensor]:
    """Boxes and labels as dense tensors whose static shapes agree."""
    if isinstance(labels, tf.RaggedTensor):
        labels = labels.to_tensor()
    boxes, labels = as_boxes_of_objects(boxes), as_tensor(labels, tf.int32)
    if boxes.shape.rank not in (2, 3) or not boxes.shape[:-1].is_compatible_with(labels.shape):
        raise ValueError(
            f"boxes has shape {boxes.shape} and labels {labels.shape}. "
            "Give [M, 4] and [M], or [B, M, 4] and [B, M]."
        )
    return boxes, labels


def padded_objects(
    boxes: tf.Tensor, labels: tf.Tensor, rooms: list[int]
) -> tuple[tf.Tensor, tf.Tensor]:
    """Pads the objects to the first of these rising numbers that holds them.

    XLA compiles once for each number that it meets.
    """
    count = tf.shape(labels)[-1]
    spare = tf.reduce_min(tf.where(count <= rooms, rooms, rooms[-1])) - count
    return with_padding(boxes, labels, spare)


def with_padding(boxes: tf.Tensor, labels: tf.Tensor, slots: Size) -> tuple[tf.Tensor, tf.Tensor]:
    """The objects, and that many empty slots after each image's."""
    more = [[0, 0]] * (boxes.shape.rank - 2) + [[0, slots]]
    return tf.pad(boxes, [*more, [0, 0]]), tf.pad(labels, more)


def as_anchors(anchors: AnchorGrid | TensorLike) -> tf.Tensor:
    """A grid's boxes, or the value as a float32 `[N, 4]` or `[B, N, 4]` tensor."""
    boxes = as_boxes(anchors, "anchors")
    if boxes.shape.rank not in (2, 3):
        raise ValueError(f"anchors must be an AnchorGrid, [N, 4] or [B, N, 4], not {boxes.shape}.")
    return boxes


def anchors_in_pixels(anchors: tf.Tensor) -> tf.Tensor:
    """Whether `[..., 4]` anchors reach much farther than normalised ones do: a scalar bool.

    A few normalised anchors may, such as a pyramid's largest on a small image. So the test is on
    the mean of the coordinates that are not padding. In pixels that is near half the image's side.
    An anchor that is not finite fails the test too.
    """
    count = tf.reduce_sum(tf.sign(tf.abs(anchors)))
    return ~(tf.reduce_sum(anchors) <= _LONGEST_SIDE * count)


def check_anchors(anchors: tf.Tensor) -> tf.Tensor:
    """Returns `anchors`, once they are seen not to be in pixels. XLA drops the check."""
    return require(
        anchors,
        ~anchors_in_pixels(anchors),
        "The anchors reach {}, so they are in pixels or not finite. "
        "Give the grid or its boxes, or divide by the image size; see convert_boxes.",
        tf.reduce_max(anchors),
    )
