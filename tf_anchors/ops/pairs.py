"""Candidate (object, anchor) pairs, as a list or as a full table, behind the same methods.

Objects and anchors are numbered across the batch: `b * M + m` and `b * N + n`. A "side" says
whether to group pairs by object or by anchor.
"""

from typing import Literal, NamedTuple, TypeAlias

import tensorflow as tf

from tf_anchors.graph import Size, shape_of
from tf_anchors.ops.boxes import corners, iou

Side: TypeAlias = Literal["object", "anchor"]


class Matches(NamedTuple):
    """Chosen pairs, each field `[R]`. An IoU that is not positive marks an empty place."""

    object: tf.Tensor
    anchor: tf.Tensor
    iou: tf.Tensor

    def spread(self, values: tf.Tensor, total: Size) -> tf.Tensor:
        """`[total, ...]` zeros, with `[R, ...]` values added to their anchors' rows."""
        return tf.scatter_nd(self.anchor[:, None], values, [total, *values.shape[1:]])

    def joined(self, other: "Matches") -> "Matches":
        """These matches, and then the others."""
        return Matches(*(tf.concat(fields, 0) for fields in zip(self, other, strict=True)))


def measure(a: list[tf.Tensor], b: list[tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
    """The IoU of two sets of `corners`, and minus the distance between their centres."""
    dy, dx = (a[0] + a[2]) - (b[0] + b[2]), (a[1] + a[3]) - (b[1] + b[3])
    return iou(a, b), tf.sqrt(dy * dy + dx * dx) * -0.5


def true_positions(mask: tf.Tensor) -> tf.Tensor:
    """The indices at which a `[R]` mask is true."""
    return tf.squeeze(tf.where(mask), 1)


class PairList(NamedTuple):
    """Only the pairs that can matter. Work grows with their number, which XLA cannot know."""

    object: tf.Tensor  # [R]
    anchor: tf.Tensor  # [R]
    iou: tf.Tensor  # [R]
    nearness: tf.Tensor  # [R]
    slot: tf.Tensor  # [R] the anchors in use, renumbered from 0, so that tables stay short
    objects: tf.Tensor  # how many objects there are
    slots: tf.Tensor

    @classmethod
    def of(
        cls,
        objects: tf.Tensor,
        object: tf.Tensor,
        anchor: tf.Tensor,
        iou: tf.Tensor,
        nearness: tf.Tensor,
    ) -> "PairList":
        """Lists the given pairs, of that many objects."""
        used, slot = tf.unique(anchor)
        return cls(object, anchor, iou, nearness, slot, objects, tf.size(used))

    def keep(self, mask: tf.Tensor) -> "PairList":
        """The pairs for which `mask` is true."""
        rows = true_positions(mask)
        return self._replace(**{x: tf.gather(getattr(self, x), rows) for x in self._fields[:5]})

    def highest(self, values: tf.Tensor, side: Side) -> tf.Tensor:
        """A table of the highest value in each group. An empty group gets a negative number."""
        if side == "object":
            return tf.math.unsorted_segment_max(values, self.object, self.objects)
        return tf.math.unsorted_segment_max(values, self.slot, self.slots)

    def look_up(self, table: tf.Tensor, side: Side) -> tf.Tensor:
        """Each pair's entry in a table from `highest`."""
        return tf.gather(table, self.object if side == "object" else self.slot)

    def exist(self) -> tf.Tensor:
        """Whether any pair is left."""
        return tf.size(self.iou) > 0

    def matches(self) -> Matches:
        """These pairs. In a `PairTable`, no anchor may have two."""
        return Matches(self.object, self.anchor, self.iou)


class PairTable(NamedTuple):
    """All pairs, with IoU 0 for those that are out. Shapes are fixed. Methods as in `PairList`."""

    object: tf.Tensor  # [B, M, 1]
    anchor: tf.Tensor  # [B, 1, N]
    iou: tf.Tensor  # [B, M, N]
    nearness: tf.Tensor  # [B, M, N]

    @classmethod
    def of(cls, boxes: tf.Tensor, anchors: tf.Tensor) -> "PairTable":
        """Pairs `[B, M, 4]` objects with `[N, 4]` anchors."""
        (batch, objects, _), (count, _) = shape_of(boxes), shape_of(anchors)
        return cls(
            tf.reshape(tf.range(batch * objects), [batch, objects, 1]),
            tf.reshape(tf.range(batch * count), [batch, 1, count]),
            *measure(corners(boxes[:, :, None]), corners(anchors)),
        )

    def keep(self, mask: tf.Tensor) -> "PairTable":
        return self._replace(iou=tf.where(mask, self.iou, 0.0))

    def highest(self, values: tf.Tensor, side: Side) -> tf.Tensor:
        masked = tf.where(self.iou > 0, values, values.dtype.min)
        return tf.reduce_max(masked, axis=2 if side == "object" else 1, keepdims=True)

    def look_up(self, table: tf.Tensor, side: Side) -> tf.Tensor:
        return table

    def exist(self) -> tf.Tensor:
        return tf.reduce_any(self.iou > 0)

    def matches(self) -> Matches:
        object = tf.maximum(self.highest(self.object, "anchor"), 0)
        fields = object, self.anchor, tf.nn.relu(tf.reduce_max(self.iou, axis=1))
        return Matches(*(tf.reshape(field, [-1]) for field in fields))


Pairs: TypeAlias = PairList | PairTable
