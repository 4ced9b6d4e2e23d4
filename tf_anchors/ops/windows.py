"""Finds the anchors that overlap an object well, without looking at the rest of the grid.

Overlap is a row term times a column term, and each term falls with the distance between
centres. So an anchor shape does best in the cell nearest to the object, and the cells where it
reaches a given IoU lie in a window around that one.
"""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from tf_anchors.anchors.grid import Lattice
from tf_anchors.ops.boxes import centre_form
from tf_anchors.ops.pairs import true_positions

# Windows come from centres and sizes, and IoUs from rounded corners. This much overlap, as a
# fraction of the image, covers the difference, so that a window is never too small.
_SLACK = 1e-6


class ShapeFit(NamedTuple):
    """How P objects fit S anchor shapes. The first axis of `[2, P, S]` is (y, x)."""

    iou: tf.Tensor  # [P, S] in the nearest cell, the best that the shape can do
    areas: tf.Tensor  # [P, S] of the object and the anchor together
    position: tf.Tensor  # [2, P, S] the object's centre, in cells
    reach: tf.Tensor  # [2, P, S] the distance between centres at which overlap ends
    overlap: tf.Tensor  # [2, P, S] in the nearest cell


def fit_shapes(boxes: tf.Tensor, lattice: Lattice, slack: float = 0.0) -> ShapeFit:
    """Puts each anchor shape in the cell nearest to each of `[P, 4]` boxes."""
    y, x, height, width = centre_form(boxes)
    centre, size = tf.stack([y, x])[..., None], tf.stack([height, width])[..., None]  # [2, P, 1]
    shape, step, origin, cells = (field[:, None] for field in lattice[:4])  # [2, 1, S]
    position = (centre - origin) / step
    nearest = tf.minimum(tf.nn.relu(tf.floor(position + 0.5)), cells - 1)
    reach = size * 0.5 + shape * 0.5
    overlap = tf.minimum(tf.minimum(size, shape), reach - tf.abs(position - nearest) * step)
    overlap = tf.nn.relu(overlap + slack)
    shared = overlap[0] * overlap[1]
    areas = (height * width)[:, None] + lattice.size[0] * lattice.size[1]
    return ShapeFit(shared / (areas - shared), areas, position, reach, overlap)


def search_windows(
    boxes: tf.Tensor, lattice: Lattice, floor_for: Callable[[tf.Tensor], tf.Tensor]
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Lists the anchors in each object's windows.

    Args:
        boxes: `[P, 4]`.
        lattice: The grid.
        floor_for: Given each object's best IoU `[P]`, the lowest IoU that is of interest `[P]`.

    Returns:
        Rows of `boxes` `[T]` and anchors `[T]`, among which is every pair that reaches its
        object's floor, and those floors `[P]`.
    """
    fit = fit_shapes(boxes, lattice, _SLACK)
    floor = floor_for(tf.reduce_max(fit.iou, axis=1))
    level = floor * 0.9999  # below the floor by more than the tolerance for ties

    # One window for each of the L (object, shape) pairs that can reach the floor.
    live = tf.cast(true_positions(tf.reshape(fit.iou > level[:, None], [-1])), tf.int32)
    shapes = tf.size(lattice.first)
    row, shape = live // shapes, live % shapes
    position, reach, overlap = (tf.gather(tf.reshape(x, [2, -1]), live, axis=1) for x in fit[2:])
    step, cells, pitch = (
        tf.gather(x, shape, axis=1) for x in (lattice.step, lattice.cells, lattice.pitch)
    )
    shared = tf.gather(level / (1 + level), row) * tf.gather(tf.reshape(fit.areas, [-1]), live)
    radius = (reach + _SLACK - shared / tf.reverse(overlap, [0])) / step  # [2, L] in cells
    low = tf.minimum(tf.nn.relu(tf.math.ceil(position - radius)), cells - 1)
    high = tf.maximum(tf.minimum(tf.floor(position + radius), cells - 1), low)
    rows, columns = tf.unstack(tf.cast(high - low + 1, tf.int32), 2)
    corner = tf.gather(lattice.first, shape) + tf.reduce_sum(tf.cast(low, tf.int32) * pitch, 0)

    window, cell = _unroll(rows * columns)
    columns = tf.gather(columns, window)
    down = tf.truncatediv(cell, columns)
    anchor = tf.gather(corner, window) + down * tf.gather(pitch[0], window)
    anchor += (cell - down * columns) * tf.gather(pitch[1], window)
    return tf.gather(row, window), anchor, floor


def _unroll(counts: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """For counts (2, 3): the groups (0, 0, 1, 1, 1) and the places in them (0, 1, 0, 1, 2)."""
    places = tf.ragged.range(counts, row_splits_dtype=tf.int32).flat_values
    return tf.cumsum(tf.cast(tf.equal(places, 0), tf.int32)) - 1, places
