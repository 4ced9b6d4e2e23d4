"""IoU matching on a grid with fixed shapes, for XLA: the windows' cells, a fixed number at a time.

Work follows the number of cells that can match, and memory the size of the result.
"""

from typing import NamedTuple

import tensorflow as tf

from tf_anchors.anchors.grid import Lattice
from tf_anchors.graph import Size, put, repeat_while
from tf_anchors.matching.bipartite import bipartite
from tf_anchors.matching.matches import Describe, Matches, Tables
from tf_anchors.matching.merit import best_in_groups, reaches
from tf_anchors.matching.scene import Scene
from tf_anchors.matching.windows import SLACK, Windows, find_windows, fit_shapes

_BLOCK_OBJECTS = 640
_CELLS_PER_OBJECT, _MORE_CELLS = 2, 64  # in a chunk
_NOBODY = -1


class _State(NamedTuple):
    owner: tf.Tensor  # [B * N] each anchor's best object so far
    tables: Tables  # each [B * N, ...]


def match_by_chunks(
    scene: Scene, lattice: Lattice, floor: tf.Tensor, force: bool, describe: Describe
) -> Tables:
    """Describes each anchor's bipartite match, or else its best object from `floor` up."""
    batch, per_image, count = scene.sizes
    claims = bipartite(scene, (scene.labels > 0) & force, scene.usable)
    everyone, own = tf.range(batch * per_image), tf.where(claims.holding, claims.anchors, 0)
    forced = describe(scene, Matches.of(scene, everyone, own, claims.holding, forced=True))

    # A block is the next few objects of every image. The blocks end at the last real object.
    width = tf.minimum(per_image, _BLOCK_OBJECTS // tf.maximum(batch, 1) + 1)
    size, end = _CELLS_PER_OBJECT * batch * width + _MORE_CELLS, scene.slots_in_use()

    def add_block(slot: tf.Tensor, state: _State) -> tuple[tf.Tensor, _State]:
        slots = tf.minimum(slot + tf.range(width), per_image - 1)
        objects = tf.reshape(tf.range(batch)[:, None] * per_image + slots, [-1])
        windows = find_windows(fit_shapes(scene.boxes_of(objects), lattice, SLACK), lattice, floor)

        def add_chunk(cell: tf.Tensor, state: _State) -> tuple[tf.Tensor, _State]:
            row, anchor = _pairs_from(windows, cell, size)
            rival = tf.gather(objects, row)
            return cell + size, add_pairs(state, rival, anchor + scene.first_anchor(rival))

        start = tf.constant(0), state
        _, state = repeat_while(lambda cell, _: cell < windows.cell_count, add_chunk, start)
        return slot + width, state

    def add_pairs(state: _State, rival: tf.Tensor, anchor: tf.Tensor) -> _State:
        owner, winner = _contest(scene, state.owner, anchor, rival, floor)
        found = tf.not_equal(winner, _NOBODY) & claims.is_free(anchor)
        matches = Matches.of(scene, tf.maximum(winner, 0), anchor, found, forced=False)
        rows = zip(state.tables, describe(scene, matches), strict=True)
        return _State(owner, tuple(put(table, anchor, values) for table, values in rows))

    def blank(values: tf.Tensor) -> tf.Tensor:
        depth = values.shape[1:]
        table = scene.marked(tf.zeros([batch, count, *depth], values.dtype))
        return tf.reshape(table, [-1, *depth])

    def with_forced(table: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
        # The chunks leave zeros at the forced anchors, and an object with none adds zeros.
        table = tf.tensor_scatter_nd_add(table, own[:, None], values)
        return tf.reshape(table, [batch, count, *values.shape[1:]])

    state = _State(tf.fill([batch * count], _NOBODY), tuple(map(blank, forced)))
    _, state = repeat_while(lambda slot, _: slot < end, add_block, (tf.constant(0), state))
    return tuple(map(with_forced, state.tables, forced))


def _pairs_from(windows: Windows, first: tf.Tensor, size: Size) -> tuple[tf.Tensor, tf.Tensor]:
    """The rows and anchors of `size` cells. Past the last cell, that one is repeated."""
    cells = tf.minimum(first + tf.range(size), windows.cell_count - 1)
    # A cell's window is the number of windows that have ended. XLA's searchsorted is quadratic.
    ended = tf.where(windows.end < windows.cell_count, tf.maximum(windows.end - first, 0), size)
    ends_here = tf.math.unsorted_segment_sum(tf.ones_like(ended), tf.minimum(ended, size), size + 1)
    return windows.pairs(tf.cumsum(ends_here[:-1]), cells)


def _contest(
    scene: Scene, owner: tf.Tensor, anchor: tf.Tensor, rival: tf.Tensor, floor: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Sets `[R]` rivals against their anchors' owners. Returns all owners, and these anchors'."""
    size = tf.size(anchor)
    objects = tf.concat([rival, tf.gather(owner, anchor)], 0)
    merit = scene.merit(tf.maximum(objects, 0), tf.tile(anchor, [2]))
    objects = tf.where(reaches(merit.iou, floor), objects, _NOBODY)
    merit = merit.only(tf.not_equal(objects, _NOBODY))
    # Whichever row's number lands on an anchor names the group of the rows that share it.
    owner = put(owner, anchor, tf.range(size))
    winner = best_in_groups(merit, objects, tf.tile(tf.gather(owner, anchor), [2]), size)[:size]
    return put(owner, anchor, winner), winner
