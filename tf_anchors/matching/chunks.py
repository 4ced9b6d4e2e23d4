"""IoU matching on a grid with fixed shapes, for XLA: the windows' cells, a fixed number at a time.

Work follows the number of cells that can match, and memory the size of the result.
"""

from typing import NamedTuple

import tensorflow as tf

from tf_anchors.anchors.grid import Lattice
from tf_anchors.graph import Size, put, repeat_while
from tf_anchors.matching.bipartite import FREE, bipartite
from tf_anchors.matching.blocks import exchange, fold_rows
from tf_anchors.matching.matches import Describe, Matches, Tables
from tf_anchors.matching.merit import best_in_groups, reaches
from tf_anchors.matching.scene import Scene
from tf_anchors.matching.windows import SLACK, Windows, can_reach, find_windows, fit_shapes

_NOBODY = -1


class _State(NamedTuple):
    # `Claims.holder`. An anchor that is free there holds -1 - its best object so far, its owner.
    holder: tf.Tensor
    tables: Tables  # each [B * N, ...]


def match_by_chunks(
    scene: Scene, lattice: Lattice, floor: tf.Tensor, force: bool, describe: Describe
) -> Tables:
    """Describes each anchor's bipartite match, or else its best object from `floor` up."""
    batch, per_image, count = scene.sizes
    claims = bipartite(scene, (scene.labels > 0) & force, scene.usable)
    everyone, own = tf.range(batch * per_image), tf.where(claims.holding, claims.anchors, 0)
    forced = describe(scene, Matches.of(scene, everyone, own, claims.holding, forced=True))

    block = scene.block_size()
    size = 3 * block + 32  # windows or cells at a time: an object has about 3 and 6

    def add_objects(state: _State, objects: tf.Tensor, real: tf.Tensor) -> _State:
        boxes = tf.where(real[:, None], scene.boxes_of(objects), 0.0)
        fit = fit_shapes(boxes, lattice, SLACK)

        def add_windows(state: _State, kept: tf.Tensor, real: tf.Tensor) -> _State:
            windows = find_windows(fit, lattice, kept, tf.where(real, floor, 2.0))

            def add_cells(first: tf.Tensor, state: _State) -> tuple[tf.Tensor, _State]:
                row, anchor = _pairs_from(windows, first, size)
                rival = tf.gather(objects, row)
                state = add_pairs(state, rival, anchor + scene.first_anchor(rival))
                return first + size, state

            start = tf.constant(0), state
            return repeat_while(lambda first, _: first < windows.cell_count, add_cells, start)[1]

        return fold_rows(can_reach(fit, floor), size, add_windows, state)

    def add_pairs(state: _State, rival: tf.Tensor, anchor: tf.Tensor) -> _State:
        holder, winner = _contest(scene, state.holder, anchor, rival, floor)
        found = tf.not_equal(winner, _NOBODY)
        matches = Matches.of(scene, tf.maximum(winner, 0), anchor, found, forced=False)
        rows = zip(state.tables, describe(scene, matches), strict=True)
        return _State(holder, tuple(put(table, anchor, values) for table, values in rows))

    def blank(values: tf.Tensor) -> tf.Tensor:
        depth = values.shape[1:]
        table = scene.marked(tf.zeros([batch, count, *depth], values.dtype))
        return tf.reshape(table, [-1, *depth])

    def with_forced(table: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
        # The chunks leave zeros at the forced anchors, and an object with none adds zeros.
        table = tf.tensor_scatter_nd_add(table, own[:, None], values)
        return tf.reshape(table, [batch, count, *values.shape[1:]])

    state = _State(claims.holder, tuple(map(blank, forced)))
    state = fold_rows(tf.not_equal(tf.reshape(scene.labels, [-1]), 0), block, add_objects, state)
    return tuple(map(with_forced, state.tables, forced))


def _pairs_from(windows: Windows, first: tf.Tensor, size: Size) -> tuple[tf.Tensor, tf.Tensor]:
    """The rows and anchors of `size` cells. Past the last cell, that one is repeated."""
    cells = tf.minimum(first + tf.range(size), windows.cell_count - 1)
    # A cell's window is the number of windows that have ended. XLA's searchsorted is quadratic.
    ended = tf.where(windows.end < windows.cell_count, tf.maximum(windows.end - first, 0), size)
    ends_here = tf.math.unsorted_segment_sum(tf.ones_like(ended), tf.minimum(ended, size), size + 1)
    return windows.pairs(tf.cumsum(ends_here[:-1]), cells)


def _contest(
    scene: Scene, holder: tf.Tensor, anchor: tf.Tensor, rival: tf.Tensor, floor: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Sets `[R]` rivals against their anchors' owners. Returns all holders, and the new owners."""
    size = tf.size(anchor)
    # Whichever row's number lands on an anchor names the group of the rows that share it.
    holder, former = exchange(holder, anchor, tf.range(size))
    group, unclaimed = tf.gather(holder, anchor), former <= FREE
    objects = tf.concat([rival, tf.maximum(_NOBODY - former, _NOBODY)], 0)
    merit = scene.merit(tf.maximum(objects, 0), tf.tile(anchor, [2]))
    objects = tf.where(reaches(merit.iou, floor), objects, _NOBODY)
    merit = merit.only(tf.not_equal(objects, _NOBODY))
    winner = best_in_groups(merit, objects, tf.tile(group, [2]), size)[:size]
    holder = put(holder, anchor, tf.where(unclaimed, _NOBODY - winner, former))
    return holder, tf.where(unclaimed, winner, _NOBODY)
