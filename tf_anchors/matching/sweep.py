"""IoU matching with fixed shapes on any anchors: a sweep over the objects, a few at a time.

Each anchor keeps one int32, the best key so far. A key is the bits of an IoU, which sort as the
IoU does, with the object's number written over the lowest. So one maximum finds both, but too
coarsely for a close call. A key that comes close to the best therefore sets a flag, and the few
anchors that end up flagged are settled exactly afterwards.
"""

from collections.abc import Callable

import tensorflow as tf

from tf_anchors.graph import put, repeat_while
from tf_anchors.matching.bipartite import Choice, bipartite
from tf_anchors.matching.geometry import TINY, centre_distance, corners, iou
from tf_anchors.matching.matches import Describe, Force, Matches, Tables
from tf_anchors.matching.merit import Merit, best_in_rows, reaches
from tf_anchors.matching.scene import Scene

_UNROLLED = 4  # objects per step, which XLA fuses into one pass over the keys
_TIE_STEPS = 256  # more than the tolerance for ties, in steps of a float32
_SETTLED_TOGETHER = 16  # close calls per image and step


def match_by_sweep(scene: Scene, floor: tf.Tensor, force: Force, describe: Describe) -> Tables:
    """Describes each anchor's forced object, or else its best from `floor` up."""
    owner = _best_objects(scene, scene.boxes, floor)
    forced = tf.zeros_like(owner, tf.bool)
    if force == "bipartite":
        claims = bipartite(scene, scene.labels > 0, scene.usable, _first_choices(scene))
        holder = tf.reshape(claims.objects, tf.shape(owner))
        forced = holder >= 0
        owner = tf.where(forced, holder, owner)
    elif force == "ties":
        boxes = tf.where(scene.labels[..., None] > 0, scene.boxes, 0.0)
        forced = _tied_for_best(scene, boxes)
        owner = tf.where(forced, _best_objects(scene, boxes, tf.where(forced, TINY, 2.0)), owner)
    own = [tf.gather(tf.reshape(column, [-1]), owner) for column in corners(scene.boxes)]
    overlap = iou(own, scene.anchor_columns)
    found = forced | reaches(overlap, floor)
    if scene.usable is not None:
        found &= scene.usable
    tables = describe(scene, Matches(owner, scene.anchors, overlap, found, forced))
    return tuple(map(scene.marked, tables))


def _sweep(
    scene: Scene,
    boxes: tf.Tensor,
    visit: Callable[..., tf.Tensor],
    start: tf.Tensor,
    together: int = 1,
) -> tf.Tensor:
    """Folds `visit(state, number, corners [B, 1])` over the objects, up to the last real one."""
    end = scene.slots_in_use()
    table = tf.pad(tf.transpose(boxes, [1, 2, 0]), [[0, together], [0, 0], [0, 0]])  # [M, 4, B]

    def step(first: tf.Tensor, state: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        block = tf.slice(table, [first, 0, 0], [together, 4, tf.shape(table)[2]])
        for k, box in enumerate(tf.unstack(block[..., None], together)):
            state = visit(state, first + k, tf.unstack(box, 4))
        return first + together, state

    return repeat_while(lambda first, _: first < end, step, (tf.constant(0), start))[1]


def _best_objects(scene: Scene, boxes: tf.Tensor, floor: tf.Tensor) -> tf.Tensor:
    """Each anchor's best of these boxes, `[B, N]`. It is exact where the IoU reaches `floor`."""
    batch, per_image, count = scene.sizes
    powers = tf.constant([2**k for k in range(30)])
    flag = tf.reduce_min(tf.where(powers >= per_image, powers, powers[-1]))  # the bit above numbers
    close = 4 * flag + _TIE_STEPS  # each of two keys can be off by twice the flag

    def visit(best: tf.Tensor, number: tf.Tensor, box: list[tf.Tensor]) -> tf.Tensor:
        key = tf.bitcast(iou(box, scene.anchor_columns), tf.int32) & (-2 * flag) | number
        return tf.maximum(key, best) | tf.where(tf.abs(key - best) < close, flag, 0)

    best = _sweep(scene, boxes, visit, tf.zeros([batch, count], tf.int32), _UNROLLED)
    unsettled = tf.not_equal(best & flag, 0) & (best >= tf.bitcast(floor, tf.int32) - close)
    owner = tf.where(unsettled, -1, tf.minimum(best & (flag - 1), per_image - 1))
    return _settle(scene, boxes, owner) + tf.range(batch)[:, None] * per_image


def _settle(scene: Scene, boxes: tf.Tensor, owner: tf.Tensor) -> tf.Tensor:
    """Replaces each -1 of `[B, N]` by the anchor's best of the boxes, by the full rule for ties."""
    batch, per_image, count = scene.sizes
    image = tf.broadcast_to(tf.range(batch)[:, None], [batch, _SETTLED_TOGETHER])

    def step(owner: tf.Tensor) -> tuple[tf.Tensor]:
        # Deal the anchors into lanes, and take each lane's last that waits, or else anchor 0.
        waiting = tf.where(owner < 0, tf.range(count), 0)
        waiting = tf.pad(waiting, [[0, 0], [0, -count % _SETTLED_TOGETHER]])
        chosen = tf.reduce_max(tf.reshape(waiting, [batch, -1, _SETTLED_TOGETHER]), axis=1)
        own = scene.anchors_at(image * count + chosen)
        merit = Merit.of(corners(own[:, :, None]), corners(boxes[:, None]))  # [B, lanes, M]
        best = best_in_rows(merit, tf.range(per_image))
        return (tf.tensor_scatter_nd_update(owner, tf.stack([image, chosen], -1), best),)

    return repeat_while(lambda owner: tf.reduce_min(owner) < 0, step, (owner,))[0]


def _usable_iou(scene: Scene, box: list[tf.Tensor]) -> tf.Tensor:
    overlap = iou(box, scene.anchor_columns)
    return overlap if scene.usable is None else tf.where(scene.usable, overlap, 0.0)


def _first_choices(scene: Scene) -> Choice:
    """Each object's best usable anchor."""
    batch, per_image, count = scene.sizes

    def visit(best: tf.Tensor, number: tf.Tensor, box: list[tf.Tensor]) -> tf.Tensor:
        merit = Merit(_usable_iou(scene, box), centre_distance(box, scene.anchor_columns))
        anchor = best_in_rows(merit, tf.range(count))
        return put(
            best, number[None], tf.where(tf.reduce_max(merit.iou, axis=1) > 0, anchor, -1)[None]
        )

    best = _sweep(scene, scene.boxes, visit, tf.fill([per_image, batch], -1))
    objects, best = tf.range(batch * per_image), tf.reshape(tf.transpose(best), [-1])
    found = (best >= 0) & (scene.labels_of(objects) > 0)
    return Choice(objects, scene.first_anchor(objects) + tf.maximum(best, 0), found)


def _tied_for_best(scene: Scene, boxes: tf.Tensor) -> tf.Tensor:
    """`[B, N]` bool: the usable anchors that tie for the best of one of these boxes."""
    batch, _, count = scene.sizes

    def visit(tied: tf.Tensor, _number: tf.Tensor, box: list[tf.Tensor]) -> tf.Tensor:
        overlap = _usable_iou(scene, box)
        highest = tf.reduce_max(overlap, axis=1, keepdims=True)
        return tied | reaches(overlap, tf.maximum(highest, TINY))

    return _sweep(scene, boxes, visit, tf.zeros([batch, count], tf.bool))
