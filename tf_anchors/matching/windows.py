"""Finds the anchors that overlap an object well, without looking at the rest of the grid.

Overlap is a row term times a column term, and each term falls with the distance between
centres. So an anchor shape does best in the cell nearest to the object, and the cells where it
reaches a given IoU lie in a window around that one.
"""

from typing import NamedTuple

import tensorflow as tf

from tf_anchors.anchors.grid import Lattice
from tf_anchors.graph import shape_of
from tf_anchors.matching.geometry import TINY, centre_form

# Windows come from centres and sizes, and IoUs from rounded corners. This much overlap, as a
# fraction of the image, covers the difference, so that a window is never too small.
SLACK = 1e-6
_BELOW = 0.9999  # of a floor: below it by more than a tie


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


class Windows(NamedTuple):
    """W rectangles of cells, each for one object and one anchor shape. Each field is `[W]`."""

    row: tf.Tensor  # of the boxes
    corner: tf.Tensor  # the anchor in the first cell
    columns: tf.Tensor
    row_pitch: tf.Tensor  # how far the anchor's index moves per row
    column_pitch: tf.Tensor
    start: tf.Tensor  # the cells of all windows are numbered, one window after another
    end: tf.Tensor

    @property
    def cell_count(self) -> tf.Tensor:
        """How many cells there are in all."""
        return tf.reduce_sum(self.end[-1:])

    def pairs(self, window: tf.Tensor, cell: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The box's row and the anchor for some numbered cells, given the windows they lie in."""
        own = Windows(*tf.unstack(tf.gather(tf.stack(self, axis=1), window), len(self), axis=1))
        place = cell - own.start
        # Floats are divided many at a time, and ints one by one. Float64 is exact for any int32.
        rows_before = (tf.cast(place, tf.float64) + 0.5) / tf.cast(own.columns, tf.float64)
        down = tf.cast(rows_before, tf.int32)
        across = place - down * own.columns
        return own.row, own.corner + down * own.row_pitch + across * own.column_pitch


def can_reach(fit: ShapeFit, floor: tf.Tensor) -> tf.Tensor:
    """`[P * S]` bool: the (object, shape) pairs that can reach a floor, `[P]` or a scalar."""
    return tf.reshape(fit.iou > tf.reshape(floor, [-1, 1]) * _BELOW, [-1])


def find_windows(fit: ShapeFit, lattice: Lattice, kept: tf.Tensor, floor: tf.Tensor) -> Windows:
    """Windows that hold every anchor of a shape whose IoU with an object reaches a floor.

    Args:
        fit: From `fit_shapes` with `SLACK`, for P objects.
        lattice: The grid.
        kept: `[W]` (object, shape) pairs, as places in `can_reach`.
        floor: `[W]`. A pair whose floor is above 1 gets no cells.
    """
    shapes = shape_of(fit.iou)[1]
    row, shape = kept // shapes, kept % shapes
    # IoU = shared / (areas - shared), so this is the area that an anchor must share.
    level = floor * _BELOW
    shared = level / (1 + level) * tf.gather(tf.reshape(fit.areas, [-1]), kept)
    position, reach, overlap = (
        tf.gather(tf.reshape(x, [2, -1]), kept, axis=1)
        for x in (fit.position, fit.reach, fit.overlap)
    )
    step, cells, pitch = (
        tf.gather(x, shape, axis=1) for x in (lattice.step, lattice.cells, lattice.pitch)
    )

    # With the best overlap across, this much overlap is needed along each axis.
    needed = shared / tf.maximum(tf.reverse(overlap, [0]), TINY)
    radius = (reach + SLACK - needed) / step  # in cells
    low = tf.minimum(tf.nn.relu(tf.math.ceil(position - radius)), cells - 1)
    high = tf.maximum(tf.minimum(tf.floor(position + radius), cells - 1), low)
    rows, columns = tf.unstack(tf.cast(high - low + 1, tf.int32), 2)
    top, left = tf.unstack(tf.cast(low, tf.int32), 2)
    row_pitch, column_pitch = tf.unstack(pitch, 2)
    corner = tf.gather(lattice.first, shape) + top * row_pitch + left * column_pitch
    count = tf.where(floor > 1, 0, rows * columns)
    end = tf.cumsum(count)
    return Windows(row, corner, columns, row_pitch, column_pitch, end - count, end)
