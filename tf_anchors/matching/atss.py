"""Adaptive training sample selection (Zhang et al., 2020), without measuring all pairs.

An object's candidates are the anchors of each level with the nearest centres. Count rows and
columns from the nearest, from 1: the cell in row i and column j has i * j cells that are at least
as near. So the k nearest cells all have i * j <= k, which for k = 9 is 23 cells, whatever the map.
"""

import itertools
from typing import Literal

import numpy as np
import tensorflow as tf

from tf_anchors.anchors.grid import AnchorGrid, Lattice
from tf_anchors.graph import (
    TensorLike,
    as_tensor,
    op,
    possible_rows,
    put,
    run_as_graph,
)
from tf_anchors.matching.assignment import Assignment
from tf_anchors.matching.bipartite import bipartite
from tf_anchors.matching.geometry import corners
from tf_anchors.matching.inputs import as_objects
from tf_anchors.matching.merit import DISTANCE_TOLERANCE, Merit, best_in_groups, reaches
from tf_anchors.matching.nearby import nearby_anchors
from tf_anchors.matching.scene import Scene, search_scene

_MARGIN = 0.01  # pixels: how far inside its object a positive anchor's centre must lie
_NOWHERE = (0, 2**30, 0)  # a place in no map


@op
def match_atss(
    grid: AnchorGrid,
    boxes: TensorLike,
    labels: TensorLike,
    *,
    top_k: int = 9,
    force: Literal["best"] | None = "best",
) -> Assignment:
    """Matches anchors with objects by ATSS, which sets an IoU threshold for each object.

    An object's candidates are the `top_k` anchors of each level whose centres are nearest to its
    own; the lowest index wins a tie. Those whose IoU is at least the candidates' mean plus sample
    deviation, and whose centre is inside the object, are positive. An anchor that several objects
    want goes to the one of highest IoU.

    Args:
        grid: The anchors, with any number per cell.
        boxes: Normalised `[M, 4]`, padded `[B, M, 4]`, or ragged `[B, (M), 4]`. A box with no
            area, or wholly outside the image, is padding.
        labels: `[M]` or `[B, M]`: a class from 1, or -1 for a region whose anchors are ignored.
        top_k: Candidates per level.
        force: `"best"` gives each object that ends with no anchor the best one that is not yet
            positive. None is the paper's rule, which can leave out small and crowded objects.

    Returns:
        An `Assignment`, with a batch axis if `boxes` has one.

    >>> from tf_anchors import AnchorLevel
    >>> grid = AnchorGrid([AnchorLevel([(16, 16)], stride=8)], [(1, 4)], (8, 32))
    >>> match_atss(grid, [[0, 0.4, 1, 0.9]], [3]).labels.numpy().tolist()
    [0, 0, 3, 0]
    """
    if not isinstance(grid, AnchorGrid):
        raise ValueError(
            f"ATSS works level by level, so it needs an AnchorGrid, not a {type(grid).__name__}. "
            "For a list of boxes, use match_iou."
        )
    if not isinstance(top_k, int | np.integer) or top_k < 1:
        raise ValueError(f"top_k must be a positive whole number, not {top_k!r}.")
    if force not in ("best", None):
        raise ValueError(f"force must be 'best' or None, not {force!r}.")
    return run_as_graph(
        _match,
        *as_objects(boxes, labels),
        grid.boxes,
        grid.lattice,
        as_tensor(tf.stack(grid.img_shape)),
        per_cell=tuple(len(level.sizes) for level in grid.levels),
        top_k=int(top_k),
        force=force is not None,
    )


def _match(
    boxes: tf.Tensor,
    labels: tf.Tensor,
    anchors: tf.Tensor,
    lattice: Lattice,
    img_shape: tf.Tensor,
    *,
    per_cell: tuple[int, ...],
    top_k: int,
    force: bool,
) -> Assignment:
    def search(scene: Scene) -> Assignment:
        real = tf.not_equal(tf.reshape(scene.labels, [-1]), 0)
        objects = possible_rows(real)
        boxes = scene.boxes_of(objects)
        anchor, exists = _candidates(boxes, lattice, img_shape, per_cell, top_k)
        merit = _positives(boxes, tf.gather(anchors, anchor), exists, img_shape)
        anchor += scene.first_anchor(objects)[:, None]
        objects = tf.broadcast_to(objects[:, None], tf.shape(anchor))
        rows = possible_rows(tf.reshape(merit.iou > 0, [-1]))
        objects, anchor, merit = tf.nest.map_structure(
            lambda field: tf.gather(tf.reshape(field, [-1]), rows), (objects, anchor, merit)
        )
        return _assign(scene, objects, anchor, merit, force)

    return search_scene(search, boxes, labels, anchors, lattice)


def _places(per_cell: tuple[int, ...], top_k: int) -> np.ndarray:
    """`[L, W, 3]`: for each level, every place that can hold one of its `top_k` nearest anchors."""
    levels = []
    for first, count in zip(itertools.accumulate(per_cell, initial=0), per_cell, strict=False):
        cells = [(i, j) for i in range(top_k) for j in range(top_k // (i + 1))]
        levels.append(
            [
                (first + shape, i, j)
                for i, j in cells
                for shape in range(count)
                if ((i + 1) * (j + 1) - 1) * count + shape < top_k
            ]
        )
    width = max(map(len, levels))
    return np.array([level + [_NOWHERE] * (width - len(level)) for level in levels])


def _candidates(
    boxes: tf.Tensor, lattice: Lattice, img_shape: tf.Tensor, per_cell: tuple[int, ...], top_k: int
) -> tuple[tf.Tensor, tf.Tensor]:
    """The `[P, L * top_k]` candidates of `[P, 4]` boxes, and which exist: a map may have fewer."""
    places = _places(per_cell, top_k)
    levels, width, _ = places.shape
    near = nearby_anchors(boxes, lattice, places.reshape(-1, 3))
    height_share, width_share = tf.unstack(img_shape / tf.reduce_max(img_shape), 2)
    distance = tf.sqrt(tf.square(near.dy * height_share) + tf.square(near.dx * width_share))
    distance = tf.reshape(tf.where(near.exists, distance, float("inf")), [-1, width])
    anchor = tf.reshape(tf.where(near.exists, near.anchor, tf.int32.max), [-1, width])

    # All that are clearly nearer than the last place come first, then its ties by lowest index.
    last = -tf.math.top_k(-distance, top_k).values[:, -1:]
    order = tf.where(distance <= last + DISTANCE_TOLERANCE, anchor, tf.int32.max)
    order = tf.where(distance < last - DISTANCE_TOLERANCE, -1, order)
    chosen = tf.gather(anchor, tf.math.top_k(-order, top_k).indices, batch_dims=1)
    chosen = tf.reshape(chosen, [-1, levels * top_k])
    exists = chosen < tf.int32.max
    return tf.where(exists, chosen, 0), exists


def _positives(
    boxes: tf.Tensor, candidates: tf.Tensor, exists: tf.Tensor, img_shape: tf.Tensor
) -> Merit:
    """Measures `[P, K, 4]` candidates. The IoU is 0 for those that the object does not want."""
    box, anchor = corners(boxes[:, None]), corners(candidates)
    merit = Merit.of(box, anchor)
    weight = tf.cast(exists, tf.float32)
    count = tf.reduce_sum(weight, axis=1, keepdims=True)
    mean = tf.reduce_sum(merit.iou * weight, axis=1, keepdims=True) / count
    squares = tf.reduce_sum(tf.square(merit.iou - mean) * weight, axis=1, keepdims=True)
    deviation = tf.sqrt(squares / tf.maximum(count - 1, 1))

    wanted = exists & reaches(merit.iou, mean + deviation)
    for axis in (0, 1):
        centre = (anchor[axis] + anchor[axis + 2]) * 0.5
        depth = tf.minimum(centre - box[axis], box[axis + 2] - centre)
        wanted &= depth > _MARGIN / img_shape[axis]
    return merit.only(wanted)


def _assign(
    scene: Scene, objects: tf.Tensor, anchors: tf.Tensor, merit: Merit, force: bool
) -> Assignment:
    """Settles `[R]` pairs that objects want. Both are numbered across the batch."""
    batch, per_image, count = scene.sizes

    def table_of(anchors: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
        return tf.reshape(tf.scatter_nd(anchors[:, None], values, [batch * count]), [batch, count])

    # Whichever row's number lands on an anchor names the group of the rows that share it.
    rows = tf.range(tf.size(anchors))
    group = tf.gather(put(tf.zeros([batch * count], tf.int32), anchors, rows), anchors)
    winner = best_in_groups(merit, objects, group, tf.size(rows))
    won = (merit.iou > 0) & tf.equal(objects, winner)
    label = tf.where(won, scene.labels_of(objects), 0)
    labels, positive, overlap = table_of(anchors, label), label > 0, merit.iou

    if force:
        everyone = tf.range(batch * per_image)
        wins = tf.scatter_nd(objects[:, None], tf.cast(won, tf.int32), tf.shape(everyone))
        left_out = (tf.reshape(scene.labels, [-1]) > 0) & tf.equal(wins, 0)
        claims = bipartite(scene, left_out, usable=labels <= 0)
        extra = tf.where(claims.holding, claims.anchors, 0)
        own_label = tf.where(claims.holding, scene.labels_of(everyone), 0)
        forced = table_of(extra, own_label)
        labels = tf.where(forced > 0, forced, labels)
        objects, anchors = tf.concat([objects, everyone], 0), tf.concat([anchors, extra], 0)
        positive = tf.concat([positive, claims.holding], 0)
        overlap = tf.concat([overlap, scene.merit(everyone, extra).iou], 0)

    number = table_of(anchors, tf.where(positive, objects % per_image + 1, 0))
    overlap = table_of(anchors, tf.where(positive, overlap, 0.0))
    return Assignment(number - 1, scene.marked(labels), scene.marked(overlap))
