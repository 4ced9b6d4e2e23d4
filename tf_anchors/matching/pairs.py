"""IoU matching with plain ops, on a list of only the (object, anchor) pairs that can matter.

The list's length depends on the values, so XLA cannot compile this.
"""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from tf_anchors.anchors.grid import Lattice
from tf_anchors.graph import Size, outside_xla, true_positions
from tf_anchors.matching.bipartite import Choice, bipartite
from tf_anchors.matching.geometry import TINY, corners, iou
from tf_anchors.matching.matches import Describe, Force, Matches, Tables
from tf_anchors.matching.merit import Merit, best_in_groups, reaches
from tf_anchors.matching.scene import Scene
from tf_anchors.matching.windows import SLACK, can_reach, find_windows, fit_shapes

_SHARE = 0.99  # of an object's best IoU: its pairs are listed from here, or from the threshold
_BLOCK = 2**18  # pairs held at once where all pairs are measured


class _Pairs(NamedTuple):
    """Each field is `[R]`. Objects and anchors are numbered across the batch."""

    object: tf.Tensor
    anchor: tf.Tensor
    merit: Merit

    @classmethod
    def of(cls, scene: Scene, objects: tf.Tensor, anchors: tf.Tensor) -> "_Pairs":
        return cls(objects, anchors, scene.merit(objects, anchors))

    def keep(self, mask: tf.Tensor) -> "_Pairs":
        rows = true_positions(mask)
        return tf.nest.map_structure(lambda field: tf.gather(field, rows), self)

    def joined(self, other: "_Pairs") -> "_Pairs":
        return tf.nest.map_structure(lambda *fields: tf.concat(fields, 0), self, other)

    def wins_anchor(self) -> tf.Tensor:
        """`[R]` bool: the pairs of each anchor's best object."""
        anchors, group = tf.unique(self.anchor)
        best = best_in_groups(self.merit, self.object, group, tf.size(anchors))
        return tf.equal(self.object, best)


def match_by_pairs(scene: Scene, floor: tf.Tensor, force: Force, describe: Describe) -> Tables:
    """Describes each anchor's forced object, or else its best from `floor` up."""
    batch, _, count = scene.sizes
    objects = outside_xla(true_positions(tf.not_equal(tf.reshape(scene.labels, [-1]), 0)))
    if scene.lattice is None:
        listed = _search_all(scene, objects, floor)
    else:
        listed = _search_grid(scene, scene.lattice, objects, floor)
    pairs, forced_count = listed.keep(reaches(listed.merit.iou, floor)), 0
    if force is not None:
        forced = (_force_bipartite if force == "bipartite" else _force_ties)(scene, listed)
        pairs, forced_count = forced.joined(pairs), tf.size(forced.object)

    # The forced pairs come first. Each competes for its anchor as an object -1 that beats all.
    is_forced = tf.range(tf.size(pairs.object)) < forced_count
    merit = pairs.merit._replace(iou=tf.where(is_forced, 2.0, pairs.merit.iou))
    rivals = _Pairs(tf.where(is_forced, -1, pairs.object), pairs.anchor, merit)
    rows = true_positions(rivals.wins_anchor())
    objects, anchors, overlap = (
        tf.gather(field, rows) for field in (pairs.object, pairs.anchor, pairs.merit.iou)
    )
    boxes = scene.anchors_at(anchors)
    matches = Matches(objects, boxes, overlap, tf.constant(True), rows < forced_count)

    def table_of(values: tf.Tensor) -> tf.Tensor:
        depth = values.shape[1:]
        flat = tf.scatter_nd(anchors[:, None], values, [batch * count, *depth])
        return tf.reshape(flat, [batch, count, *depth])

    return tuple(map(table_of, describe(scene, matches)))


def _search_grid(scene: Scene, lattice: Lattice, objects: tf.Tensor, floor: tf.Tensor) -> _Pairs:
    """The usable pairs of `[P]` objects that reach `floor`, or come close to the object's best."""
    fit = fit_shapes(scene.boxes_of(objects), lattice, SLACK)
    floors = tf.minimum(tf.reduce_max(fit.iou, axis=1) * _SHARE, floor)
    kept = true_positions(can_reach(fit, floors))
    windows = find_windows(fit, lattice, kept, tf.gather(floors, kept // tf.size(lattice.first)))
    cells = tf.range(windows.cell_count)
    row, anchor = windows.pairs(tf.searchsorted(windows.end, cells, side="right"), cells)
    anchor += tf.gather(scene.first_anchor(objects), row)
    pairs = _Pairs.of(scene, tf.gather(objects, row), anchor)
    wanted = reaches(pairs.merit.iou, tf.gather(tf.maximum(floors, TINY), row))
    if scene.usable is not None:
        wanted &= tf.gather(tf.reshape(scene.usable, [-1]), anchor)
    return pairs.keep(wanted)


def _search_all(scene: Scene, objects: tf.Tensor, floor: tf.Tensor) -> _Pairs:
    """The same, from all anchors. Here an object's best is its best usable anchor."""
    _, per_image, count = scene.sizes
    weights = None if scene.usable is None else tf.cast(scene.usable, tf.float32)

    def search(objects: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        image, columns = objects // per_image, scene.anchor_columns
        if scene.anchors.shape.rank == 3:
            columns = [tf.gather(column, image) for column in columns]
        table = iou(corners(scene.boxes_of(objects)[:, None]), columns)  # [rows, N]
        if weights is not None:
            table *= tf.gather(weights, image)
        floors = tf.minimum(tf.reduce_max(table, axis=1, keepdims=True) * _SHARE, floor)
        row, anchor = _true_cells(reaches(table, tf.maximum(floors, TINY)))
        return tf.gather(objects, row), tf.gather(image, row) * count + anchor

    return _Pairs.of(scene, *_in_blocks(search, objects, count))


def _force_bipartite(scene: Scene, pairs: _Pairs) -> _Pairs:
    """Each object's own anchor. In most batches that is its first choice."""
    wanting = scene.labels > 0
    best = best_in_groups(pairs.merit, pairs.anchor, pairs.object, tf.size(wanting))
    first = pairs.keep(tf.equal(pairs.anchor, best) & (scene.labels_of(pairs.object) > 0))

    def settle_clashes() -> _Pairs:
        choice = Choice(first.object, first.anchor, tf.ones_like(first.object, tf.bool))
        claims = bipartite(scene, wanting, scene.usable, choice)
        objects = true_positions(claims.holding)
        return _Pairs.of(scene, objects, tf.gather(claims.anchors, objects))

    served, wanted = tf.size(tf.unique(first.anchor).y), tf.reduce_sum(tf.cast(wanting, tf.int32))
    return tf.cond((served < wanted) & (scene.sizes[2] > 0), settle_clashes, lambda: first)


def _force_ties(scene: Scene, pairs: _Pairs) -> _Pairs:
    """The anchors that tie for some object's best, each with its own best object."""
    _, per_image, count = scene.sizes
    wanting = tf.reshape(scene.labels, [-1]) > 0

    def highest(pairs: _Pairs) -> tf.Tensor:
        return tf.math.unsorted_segment_max(pairs.merit.iou, pairs.object, tf.size(wanting))

    if scene.lattice is not None:  # a mask may hide all that lies in an object's windows
        unlisted = true_positions(wanting & (highest(pairs) < 0))
        pairs = pairs.joined(_search_all(scene, unlisted, tf.constant(1.0)))
    tied = reaches(pairs.merit.iou, tf.gather(highest(pairs), pairs.object))
    anchors = tf.unique(pairs.keep(tied & tf.gather(wanting, pairs.object)).anchor).y
    columns = corners(tf.where(scene.labels[..., None] > 0, scene.boxes, 0.0))

    def rivals(anchors: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        image = anchors // count
        own = [tf.gather(column, image) for column in columns]
        table = iou(own, corners(scene.anchors_at(anchors)[:, None]))  # [rows, M]
        row, column = _true_cells(reaches(table, tf.reduce_max(table, axis=1, keepdims=True)))
        return tf.gather(image, row) * per_image + column, tf.gather(anchors, row)

    pairs = _Pairs.of(scene, *_in_blocks(rivals, anchors, per_image))
    return pairs.keep(pairs.wins_anchor())


def _true_cells(mask: tf.Tensor) -> list[tf.Tensor]:
    return tf.unstack(tf.cast(tf.where(mask), tf.int32), 2, axis=1)


def _in_blocks(
    search: Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor]], rows: tf.Tensor, width: Size
) -> list[tf.Tensor]:
    """Runs `search` on a few `rows` of a wide table at a time, and joins the pairs it finds."""
    height = tf.maximum(_BLOCK // tf.maximum(width, 1), 1)
    blocks = tf.maximum((tf.size(rows) + height - 1) // height, 1)

    def add(block: tf.Tensor, found: tf.TensorArray) -> tuple[tf.Tensor, tf.TensorArray]:
        pairs = search(rows[block * height : (block + 1) * height])
        return block + 1, found.write(block, tf.stack(pairs, axis=1))

    start = 0, tf.TensorArray(tf.int32, blocks, infer_shape=False, element_shape=[None, 2])
    _, found = tf.while_loop(lambda block, _: block < blocks, add, start, parallel_iterations=2)
    return tf.unstack(found.concat(), 2, axis=1)
