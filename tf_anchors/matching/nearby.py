"""The anchors of a grid that lie nearest to an object, in closed form."""

from typing import NamedTuple

import tensorflow as tf

from tf_anchors.anchors.grid import Lattice
from tf_anchors.compiling import stored
from tf_anchors.graph import TensorLike, as_tensor
from tf_anchors.matching.geometry import centre_form
from tf_anchors.matching.merit import DISTANCE_TOLERANCE


class Nearby(NamedTuple):
    """K anchors near each of P objects."""

    anchor: tf.Tensor  # [P, K] its index in the grid
    dy: tf.Tensor  # [P, K] from the object's centre to the anchor's
    dx: tf.Tensor  # [P, K]
    exists: tf.Tensor  # [K] bool. On a map that is too small, the farthest row or column stands in.


def nearby_anchors(boxes: tf.Tensor, lattice: Lattice, places: TensorLike) -> Nearby:
    """Finds the same places around each of `[P, 4]` boxes.

    Args:
        boxes: `[P, 4]`.
        lattice: The grid.
        places: `[K, 3]` ints. `(s, i, j)` is the anchor of shape `s` in the object's `i`-th nearest
            row and `j`-th nearest column, from 0. The lower of two equally near comes first.
    """
    shapes, *ranks = tf.unstack(as_tensor(places, tf.int32), 3, axis=1)
    anchor, offsets, exists = tf.gather(lattice.first, shapes), [], True
    for axis, centre in enumerate(centre_form(boxes)[:2]):
        origin, step, cells, pitch = (
            tf.gather(field[axis], shapes)
            for field in (lattice.origin, lattice.step, lattice.cells, lattice.pitch)
        )
        rank = tf.cast(ranks[axis], tf.float32)
        position = (centre[:, None] - (origin + DISTANCE_TOLERANCE / 2)) / step
        line = _nth_nearest(position, tf.minimum(rank, cells - 1), cells)
        anchor += tf.cast(line, tf.int32) * pitch
        offsets.append(line * step + origin - centre[:, None])
        exists &= cells > rank
    return Nearby(stored(anchor), offsets[0], offsets[1], exists)


def _nth_nearest(position: tf.Tensor, rank: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    """Of the whole numbers below `count`, the one that is `rank`-th nearest to `position`.

    The `rank + 1` nearest are a run centred on `position`, or pushed against an end. The one
    sought is the farther end of that run.
    """
    centred = position - rank * 0.5
    start = tf.clip_by_value(tf.math.ceil(centred - 0.5), 0.0, count - 1 - rank)
    return tf.where(start >= centred, start + rank, start)
