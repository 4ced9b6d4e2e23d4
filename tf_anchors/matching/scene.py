"""What a matcher searches: a batch of checked objects, and the anchors to match them with."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import tensorflow as tf

from tf_anchors.anchors.grid import Lattice
from tf_anchors.compiling import can_compile, compiled
from tf_anchors.graph import Size, shape_of, under_xla
from tf_anchors.matching.assignment import INVALID
from tf_anchors.matching.geometry import corners
from tf_anchors.matching.inputs import (
    Culprit,
    anchors_in_pixels,
    check_anchors,
    inspect_objects,
    one_label_each,
    padded_objects,
    with_padding,
)
from tf_anchors.matching.merit import Merit

_SLOTS = [4**k for k in range(3, 16)]  # what an open number of objects is padded to
_LARGEST_BLOCK = 1024

_Result = TypeVar("_Result")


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

    def block_size(self) -> tf.Tensor:
        """How many objects XLA takes at a time. Small blocks suit padding, and large crowds."""
        batch, per_image, _ = self.sizes
        few = tf.maximum(4 * batch + 4, batch * per_image // 12)
        return tf.clip_by_value(tf.minimum(few, batch * per_image), 1, _LARGEST_BLOCK)

    def marked(self, table: tf.Tensor) -> tf.Tensor:
        """A `[B, ...]` result, with `INVALID` or NaN throughout each image that has a bad value."""
        if not under_xla():  # where a check stops the graph
            return table
        valid = tf.reshape(self.valid, [-1] + [1] * (table.shape.rank - 1))
        return tf.where(valid, table, INVALID if table.dtype.is_integer else float("nan"))


def rows_at(anchors: tf.Tensor, numbers: tf.Tensor) -> tf.Tensor:
    """Looks up `[N, 4]` or `[B, N, 4]` anchors by their numbers across the batch."""
    if anchors.shape.rank == 2:
        return tf.gather(anchors, numbers % shape_of(anchors)[0])
    return tf.gather(tf.reshape(anchors, [-1, 4]), numbers)


def search_scene(
    search: Callable[[Scene], _Result],
    boxes: tf.Tensor,
    labels: tf.Tensor,
    anchors: tf.Tensor,
    lattice: Lattice | None,
) -> _Result:
    """Calls `search` on a batch or on one image, and checks the objects and the anchors.

    A plain graph that fixes the batch size and the anchors makes this one XLA call, which is
    followed by the assertions alone.

    Args:
        search: Gives tensors with a batch axis. For one image, the result loses that axis.
        boxes: `[B, M, 4]` or `[M, 4]`.
        labels: `[B, M]` or `[M]`.
        anchors: `[N, 4]` or `[B, N, 4]`.
        lattice: If the anchors are a grid.
    """
    one_image, sound = boxes.shape.rank == 2, True
    labels = one_label_each(boxes, labels)
    if lattice is None:  # out here, a graph works out both only once for constant anchors
        sound, anchors = ~anchors_in_pixels(anchors), check_anchors(anchors)

    def run(boxes: tf.Tensor, labels: tf.Tensor) -> tuple[_Result, Culprit]:
        if one_image:
            boxes, labels = boxes[None], labels[None]
        scene, culprit = _scene_of(boxes, labels, anchors, lattice, sound)
        result = search(scene)
        if one_image:
            result = tf.nest.map_structure(lambda field: tf.squeeze(field, 0), result)
        return result, culprit

    if can_compile(boxes.shape[:-2], anchors.shape):
        if boxes.shape[-2] is None:
            boxes, labels = padded_objects(boxes, labels, _SLOTS)
        result, culprit = compiled(run)(boxes, labels)
    else:
        result, culprit = run(boxes, labels)
    with tf.control_dependencies([culprit.checked()]):
        return tf.nest.map_structure(tf.identity, result)


def _scene_of(
    boxes: tf.Tensor,
    labels: tf.Tensor,
    anchors: tf.Tensor,
    lattice: Lattice | None,
    sound: tf.Tensor | bool,
) -> tuple[Scene, Culprit]:
    """An image with a bad value, or without `sound` anchors, has no objects: a search is safe."""
    if not boxes.shape[1]:  # so that there is always an object to gather, as XLA needs
        boxes, labels = with_padding(boxes, labels, 1)
    real, faults = inspect_objects(boxes, labels)
    culprit = Culprit.among(faults, boxes, labels)
    valid = tf.reduce_all(tf.equal(faults, 0), axis=1) & sound
    real &= valid[:, None]
    boxes, labels = tf.where(real[..., None], boxes, 0.0), tf.where(real, labels, 0)
    batch, per_image, _ = shape_of(boxes)
    sizes = batch, per_image, shape_of(anchors)[-2]
    return Scene(boxes, labels, valid, anchors, corners(anchors), sizes, lattice), culprit
