"""What the IoU searches find, and how it becomes tables with a row for each anchor."""

from collections.abc import Callable
from typing import Literal, NamedTuple, TypeAlias

import tensorflow as tf

from tf_anchors.matching.scene import Scene

Force: TypeAlias = Literal["bipartite", "ties"] | None
Tables: TypeAlias = tuple[tf.Tensor, ...]


class Matches(NamedTuple):
    """Anchors with their objects. The fields broadcast, to `[R]` or to `[B, N]`."""

    object: tf.Tensor  # numbered across the batch
    anchor_box: tf.Tensor  # [..., 4]
    iou: tf.Tensor
    found: tf.Tensor  # bool. Where it is false, the anchor has no object.
    forced: tf.Tensor  # bool

    @classmethod
    def of(
        cls, scene: Scene, objects: tf.Tensor, anchors: tf.Tensor, found: tf.Tensor, forced: bool
    ) -> "Matches":
        """Measures `[R]` objects against `[R]` anchors, both numbered across the batch."""
        overlap = scene.merit(objects, anchors).iou
        return cls(objects, scene.anchors_at(anchors), overlap, found, tf.constant(forced))


Describe: TypeAlias = Callable[[Scene, Matches], Tables]
"""Gives what a caller wants to know of each match, such as its label, and zeros where not `found`.

Few anchors have an object. So a search describes only those, and writes the results into tables of
zeros, which is several times as fast as working out every anchor's.
"""
