"""A matcher's inputs, checked: a batch of objects, and the anchors to match them with."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

import tensorflow as tf

from tf_anchors.anchors.grid import AnchorGrid, Lattice
from tf_anchors.graph import (
    Size,
    TensorLike,
    as_tensor,
    op,
    require,
    run_as_graph,
    shape_of,
    under_xla,
)
from tf_anchors.matching.assignment import IGNORED, INVALID
from tf_anchors.matching.geometry import as_boxes, corners
from tf_anchors.matching.merit import Merit

# No normalised box is this large or this far out, and nearly every box in pixels is.
_LONGEST_SIDE = 4.0
_FARTHEST = 16.0

_Fields = TypeVar("_Fields", bound=tuple)


@dataclass(frozen=True)
class Scene:
    """B images of M objects and N anchors.

    Matchers number both across the batch: object `b * M + m` and anchor `b * N + n`.
    """

    boxes: tf.Tensor  # [B, M, 4], zeros for padding
    labels: tf.Tensor  # [B, M], 0 for padding
    valid: tf.Tensor  # [B] bool: no bad value. Outside XLA, a bad value is an error.
    anchors: tf.Tensor  # [N, 4] or [B, N, 4]
    anchor_columns: list[tf.Tensor]  # their `corners`, taken once rather than in each loop
    sizes: tuple[Size, Size, Size]  # B, M and N
    lattice: Lattice | None  # if the anchors are a grid
    usable: tf.Tensor | None = None  # [B, N] bool, unless all anchors are

    def boxes_of(self, objects: tf.Tensor) -> tf.Tensor:
        """The `[..., 4]` boxes of objects that are numbered across the batch."""
        return tf.gather(tf.reshape(self.boxes, [-1, 4]), objects)

    def labels_of(self, objects: tf.Tensor) -> tf.Tensor:
        """Their labels."""
        return tf.gather(tf.reshape(self.labels, [-1]), objects)

    def anchors_at(self, anchors: tf.Tensor) -> tf.Tensor:
        """The `[..., 4]` boxes of anchors that are numbered across the batch."""
        return rows_at(self.anchors, anchors)

    def merit(self, objects: tf.Tensor, anchors: tf.Tensor) -> Merit:
        """Measures pairs of an object and an anchor, both numbered across the batch."""
        return Merit.of(corners(self.boxes_of(objects)), corners(self.anchors_at(anchors)))

    def first_anchor(self, objects: tf.Tensor) -> tf.Tensor:
        """The number of the first anchor of each object's image."""
        _, per_image, count = self.sizes
        return objects // per_image * count

    def slots_in_use(self) -> tf.Tensor:
        """How many of the M slots it takes to reach the last real object of any image."""
        real = tf.reduce_any(tf.not_equal(self.labels, 0), axis=0)
        return tf.reduce_max(tf.where(real, tf.range(tf.size(real)) + 1, 0))

    def padded_to(self, slots: Size) -> "Scene":
        """The same scene, with padding added so that M is `slots`."""
        batch, per_image, count = self.sizes
        more = [[0, 0], [0, slots - per_image]]
        boxes, labels = tf.pad(self.boxes, [*more, [0, 0]]), tf.pad(self.labels, more)
        return replace(self, boxes=boxes, labels=labels, sizes=(batch, slots, count))

    def marked(self, table: tf.Tensor) -> tf.Tensor:
        """A `[B, ...]` result, with `INVALID` or NaN throughout each image that has a bad value."""
        if not under_xla():  # where the checks have stopped the graph already
            return table
        valid = tf.reshape(self.valid, [-1] + [1] * (table.shape.rank - 1))
        return tf.where(valid, table, INVALID if table.dtype.is_integer else float("nan"))


def rows_at(anchors: tf.Tensor, numbers: tf.Tensor) -> tf.Tensor:
    """Looks up `[N, 4]` or `[B, N, 4]` anchors by their numbers across the batch."""
    if anchors.shape.rank == 2:
        return tf.gather(anchors, numbers % shape_of(anchors)[0])
    return tf.gather(tf.reshape(anchors, [-1, 4]), numbers)


def per_batch(
    function: Callable[[tf.Tensor, tf.Tensor], _Fields], boxes: tf.Tensor, labels: tf.Tensor
) -> _Fields:
    """Calls a function of a batch's boxes and labels, on a batch or on one image."""
    if boxes.shape.rank == 3:
        return function(boxes, labels)
    result = function(boxes[None], labels[None])
    return tf.nest.map_structure(lambda field: tf.squeeze(field, 0), result)


def checked_scene(
    boxes: tf.Tensor, labels: tf.Tensor, anchors: tf.Tensor, lattice: Lattice | None
) -> Scene:
    """The scene of `[B, M, 4]` boxes and `[B, M]` labels."""
    labels = _same_count(boxes, labels)
    if not boxes.shape[1]:  # so that there is always an object to gather, as XLA needs
        boxes, labels = tf.pad(boxes, [[0, 0], [0, 1], [0, 0]]), tf.pad(labels, [[0, 0], [0, 1]])
    real, good = _inspect(boxes, labels)
    valid = tf.reduce_all(good, axis=1)
    if lattice is None:
        anchors = check_anchors(anchors)
        valid &= ~anchors_in_pixels(anchors)
    real &= valid[:, None]
    boxes, labels = tf.where(real[..., None], boxes, 0.0), tf.where(real, labels, 0)
    batch, per_image, _ = shape_of(boxes)
    sizes = batch, per_image, shape_of(anchors)[-2]
    return Scene(boxes, labels, valid, anchors, corners(anchors), sizes, lattice)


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
    with tf.control_dependencies(_inspect(boxes, _same_count(boxes, labels), num_classes)):
        return tf.identity(boxes), tf.identity(labels)


def _same_count(boxes: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """Returns `labels`, after a run-time check if the shapes are not static."""
    if boxes.shape.is_fully_defined() and labels.shape.is_fully_defined():
        return labels
    shapes = tf.shape(boxes)[:-1], tf.shape(labels)
    same = tf.reduce_all(tf.equal(*shapes))
    return require(labels, same, "boxes is {} x 4 but labels is {}. Label each box.", *shapes)


def _inspect(
    boxes: tf.Tensor, labels: tf.Tensor, num_classes: int | None = None
) -> tuple[tf.Tensor, tf.Tensor]:
    """Which boxes are not padding, and which have no fault. Outside XLA a fault is an error."""
    ymin, xmin, ymax, xmax = corners(boxes)
    height, width = ymax - ymin, xmax - xmin
    shorter, longer = tf.minimum(height, width), tf.maximum(height, width)
    start, end = tf.maximum(ymin, xmin), tf.minimum(ymax, xmax)
    real = (shorter > 0) & (start < 1) & (end > 0)
    faults = {
        "is not finite. Fix it or remove it.": ~tf.math.is_finite(height + width),
        "is inverted. Give (ymin, xmin, ymax, xmax); see convert_boxes.": shorter < 0,
        "looks like pixels. Divide by the image size; see convert_boxes.": (
            (shorter > 0) & ((longer > _LONGEST_SIDE) | (start > _FARTHEST))
        ),
        "is labelled 0 or below -1. Classes start at 1, 0 is background, "
        "and -1 marks a region to ignore.": real & (labels < 1) & tf.not_equal(labels, IGNORED),
    }
    if num_classes is not None:
        faults[
            f"is labelled {{}}, and the last class is {num_classes - 1}. "
            "Give the net more classes, or renumber the labels."
        ] = real & (labels >= num_classes)

    # Faults count from 1, and each box has the first that applies, or 0.
    fault = tf.zeros_like(labels)
    for number, applies in reversed(list(enumerate(faults.values(), 1))):
        fault = tf.where(applies, number, fault)
    # One more row stands in for the culprit where there are no boxes.
    kinds, labels = (tf.pad(tf.reshape(x, [-1]), [[0, 1]]) for x in (fault, labels))
    boxes = tf.pad(tf.reshape(boxes, [-1, 4]), [[0, 1], [0, 0]])
    culprit = tf.argmax(tf.cast(kinds, tf.float32))  # a GPU has no argmax of int32
    kind, label, box = (tf.gather(x, culprit) for x in (kinds, labels, boxes))
    good = tf.equal(fault, 0)
    # XLA compiles no op on strings, so each fault has an assertion of its own.
    for number, text in enumerate(faults, 1):
        found = (box, label) if "{}" in text else (box,)
        good = require(good, tf.not_equal(kind, number), "The box {} " + text, *found)
    return real, good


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
