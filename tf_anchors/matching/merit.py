"""Which of several (object, anchor) pairs is best.

A grid is full of pairs whose IoUs are equal but for rounding, which differs between devices and
compilers. So near-equal IoUs tie, and the nearest centre wins, then the lowest index.
"""

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_anchors.graph import Size, TensorLike
from tf_anchors.matching.geometry import centre_distance, iou

IOU_TOLERANCE = 1e-5  # relative
DISTANCE_TOLERANCE = 1e-6  # of the image


class Merit(NamedTuple):
    """What pairs are judged by."""

    iou: tf.Tensor
    distance: tf.Tensor  # between the centres

    @classmethod
    def of(cls, a: Sequence[tf.Tensor], b: Sequence[tf.Tensor]) -> "Merit":
        """Measures two sets of `corners` that broadcast."""
        return cls(iou(a, b), centre_distance(a, b))

    def take(self, rows: tf.Tensor) -> "Merit":
        """`tf.gather` of both fields."""
        return Merit(tf.gather(self.iou, rows), tf.gather(self.distance, rows))

    def only(self, mask: tf.Tensor) -> "Merit":
        """The same, with an IoU of 0 for the pairs outside `mask`."""
        return Merit(tf.where(mask, self.iou, 0.0), self.distance)


def reaches(iou: tf.Tensor, level: TensorLike) -> tf.Tensor:
    """`iou >= level`, but for rounding."""
    return iou * (1 + IOU_TOLERANCE) >= level


def beats(a: Merit, b: Merit, lower_index: tf.Tensor) -> tf.Tensor:
    """Whether pair `a` is better than pair `b`, given whether its index is lower."""
    nearer = a.distance + DISTANCE_TOLERANCE < b.distance
    as_near = a.distance <= b.distance + DISTANCE_TOLERANCE
    wins_tie = nearer | (as_near & lower_index)
    return ~reaches(b.iou, a.iou) | (reaches(a.iou, b.iou) & wins_tie)


def best_in_rows(merit: Merit, index: tf.Tensor) -> tf.Tensor:
    """The `index` of the best pair along the last axis."""
    tied = reaches(merit.iou, tf.reduce_max(merit.iou, axis=-1, keepdims=True))
    distance = tf.where(tied, merit.distance, float("inf"))
    nearest = distance <= tf.reduce_min(distance, axis=-1, keepdims=True) + DISTANCE_TOLERANCE
    return tf.reduce_min(tf.where(nearest, index, tf.int32.max), axis=-1)


def best_in_groups(merit: Merit, index: tf.Tensor, group: tf.Tensor, groups: Size) -> tf.Tensor:
    """For each of a list of pairs, the `index` of the best pair in its group."""

    def lowest(values: tf.Tensor) -> tf.Tensor:
        return tf.gather(tf.math.unsorted_segment_min(values, group, groups), group)

    tied = reaches(merit.iou, -lowest(-merit.iou))
    distance = tf.where(tied, merit.distance, float("inf"))
    nearest = distance <= lowest(distance) + DISTANCE_TOLERANCE
    return lowest(tf.where(nearest, index, tf.int32.max))
