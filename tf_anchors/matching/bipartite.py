"""Gives each object an anchor of its own: the greedy bipartite matching, without sorting pairs.

The greedy rule pairs the free object and free anchor of highest IoU, again and again. Deferred
acceptance ends in the same pairs, in any order of turns: a waiting object claims the best anchor
that is free or whose holder it beats, and that holder goes back to waiting. Few objects clash, so
most take one turn.

On a grid, a turn looks at the cells around the object first, and at all anchors only if the best
might lie farther out.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_anchors.graph import Size
from tf_anchors.matching.geometry import corners
from tf_anchors.matching.nearby import nearby_anchors
from tf_anchors.matching.scene import Scene
from tf_anchors.matching.ties import Merit, beats, best_in_groups, best_in_rows, reaches

# For one anchor shape, IoU falls and distance grows with a cell's row rank and column rank. So no
# cell outside this window is better than both of the last two, which are its rim.
_WINDOW = [(0, 0), (0, 1), (1, 0), (1, 1), (0, 2), (2, 0)]
_RIM = 2
_WINDOW_TURNS, _FULL_TURNS = 32, 4  # how many objects take their turns together

# An anchor's holder is one of these two, or else an object's number plus `_FIRST_OBJECT`.
_FREE, _BLOCKED, _FIRST_OBJECT = 0, 1, 2


class _Claims(NamedTuple):
    holder: tf.Tensor  # [B * N + 1]. The last is a spare anchor, which takes the empty claims.
    anchor: tf.Tensor  # [P + 2] each holder's latest claim
    bar: Merit  # [P + 2] what it takes to beat each holder


class _Choice(NamedTuple):
    anchor: tf.Tensor  # [R] within the image
    found: tf.Tensor  # [R] bool


def bipartite(scene: Scene, wanting: tf.Tensor, blocked: tf.Tensor | None) -> tuple:
    """Matches the `[B * M]` wanting objects with the anchors that are not `[B * N]` blocked.

    Returns:
        Each object's anchor `[B * M]`, numbered across the batch, and whether it has one.
    """
    batch, per_image, count = scene.sizes
    total, objects = batch * count, batch * per_image
    if blocked is None:
        holder = tf.fill([total + 1], _FREE)
    else:
        holder = tf.pad(tf.where(blocked, _BLOCKED, _FREE), [[0, 1]])
    # Any overlap beats a free anchor, and none beats a blocked one.
    bar = Merit(
        tf.concat([[0.0, 2.0], tf.ones([objects])], 0), tf.fill([objects + _FIRST_OBJECT], -1.0)
    )
    claims = _Claims(holder, tf.fill([objects + _FIRST_OBJECT], total), bar)
    if scene.lattice is not None:
        claims = _take_turns(scene, claims, wanting, _choose_in_window, _WINDOW_TURNS)
    claims = _take_turns(scene, claims, wanting, _choose_anywhere, _FULL_TURNS)
    return claims.anchor[_FIRST_OBJECT:], _holding(claims)


def _holding(claims: _Claims) -> tf.Tensor:
    holds = tf.equal(tf.gather(claims.holder, claims.anchor), tf.range(tf.size(claims.anchor)))
    return holds[_FIRST_OBJECT:]


def _take_turns(
    scene: Scene, claims: _Claims, wanting: tf.Tensor, choose: Callable[..., _Choice], together: int
) -> _Claims:
    """Lets objects claim until each holds an anchor, or `choose` has found none for it."""
    together = tf.minimum(together, tf.size(wanting))

    def turn(claims: _Claims, searching: tf.Tensor, waiting: tf.Tensor) -> tuple:
        priority = tf.where(waiting, claims.bar.iou[_FIRST_OBJECT:], -1.0)
        highest, objects = tf.math.top_k(priority, together)
        anchor, found = choose(scene, claims, objects)
        active = highest >= 0
        claims = _claim(scene, claims, objects, anchor, found & active)
        goes_on = tf.gather(searching, objects) * tf.cast(found | ~active, tf.float32)
        searching = tf.tensor_scatter_nd_update(searching, objects[:, None], goes_on)
        return claims, searching, (searching > 0) & ~_holding(claims)

    start = claims, tf.cast(wanting, tf.float32), wanting & ~_holding(claims)
    shapes = tf.nest.map_structure(lambda _: tf.TensorShape([None]), start)
    return tf.while_loop(lambda *state: tf.reduce_any(state[2]), turn, start, shapes)[0]


def _choose_in_window(scene: Scene, claims: _Claims, objects: tf.Tensor) -> _Choice:
    _, per_image, count = scene.sizes
    shapes = scene.lattice.first.shape[0]
    places = np.array([(shape, *cell) for cell in _WINDOW for shape in range(shapes)])
    boxes = scene.boxes_of(objects)
    near = nearby_anchors(boxes, scene.lattice, places)
    merit = Merit.of(corners(boxes[:, None]), corners(tf.gather(scene.anchors, near.anchor)))
    holder = tf.gather(claims.holder, near.anchor + (objects // per_image * count)[:, None])
    can_win = _can_win(claims, objects, merit, holder)
    # The rim stands in for the cells beyond it, so it competes even if it cannot be won.
    rim = (np.arange(len(places)) >= len(places) - _RIM * shapes) & near.exists
    anchor = best_in_rows(merit._replace(iou=tf.where(can_win | rim, merit.iou, 0.0)), near.anchor)
    return _Choice(anchor, tf.reduce_any(can_win & tf.equal(near.anchor, anchor[:, None]), axis=1))


def _choose_anywhere(scene: Scene, claims: _Claims, objects: tf.Tensor) -> _Choice:
    batch, per_image, count = scene.sizes
    image = objects // per_image
    anchors = scene.anchors if scene.anchors.shape.rank == 2 else tf.gather(scene.anchors, image)
    merit = Merit.of(corners(scene.boxes_of(objects)[:, None]), corners(anchors))
    holder = tf.gather(claims.holder, (image * count)[:, None] + tf.range(count))
    can_win = _can_win(claims, objects, merit, holder)
    anchor = best_in_rows(merit._replace(iou=tf.where(can_win, merit.iou, 0.0)), tf.range(count))
    return _Choice(anchor, tf.reduce_any(can_win, axis=1))


def _can_win(claims: _Claims, objects: tf.Tensor, merit: Merit, holder: tf.Tensor) -> tf.Tensor:
    return beats(merit, claims.bar.take(holder), objects[:, None] + _FIRST_OBJECT < holder)


def _claim(
    scene: Scene, claims: _Claims, objects: tf.Tensor, anchor: tf.Tensor, active: tf.Tensor
) -> _Claims:
    batch, per_image, count = scene.sizes
    spare: Size = batch * count
    flat = objects // per_image * count + anchor
    own = tf.gather(
        tf.reshape(scene.anchors, [-1, 4]), anchor if scene.anchors.shape.rank == 2 else flat
    )
    merit = Merit.of(corners(scene.boxes_of(objects)), corners(own))
    anchor = tf.where(active, flat, spare)
    claimant = tf.where(active, objects + _FIRST_OBJECT, _FREE)

    previous = claims.bar.take(tf.gather(claims.holder, anchor))
    tied = reaches(previous.iou, merit.iou)
    bar = Merit(
        tf.where(active, tf.maximum(merit.iou, previous.iou), 0.0),
        tf.where(
            active,
            tf.where(tied, tf.minimum(merit.distance, previous.distance), merit.distance),
            -1.0,
        ),
    )
    holder = _put(claims.holder, anchor, claimant)
    winner = best_in_groups(merit, claimant, tf.gather(holder, anchor), tf.size(claims.anchor))
    return _Claims(
        _put(holder, anchor, winner),
        _put(claims.anchor, claimant, anchor),
        Merit(*(_put(old, claimant, new) for old, new in zip(claims.bar, bar, strict=True))),
    )


def _put(table: tf.Tensor, rows: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    return tf.tensor_scatter_nd_update(table, rows[:, None], values)
