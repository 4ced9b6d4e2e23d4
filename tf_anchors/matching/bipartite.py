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

import tensorflow as tf

from tf_anchors.anchors.grid import Lattice
from tf_anchors.graph import (
    Size,
    outside_xla,
    put,
    repeat_while,
    true_positions,
    under_xla,
)
from tf_anchors.matching.blocks import exchange, fold_rows
from tf_anchors.matching.geometry import TINY, centre_distance, corners, iou
from tf_anchors.matching.merit import Merit, beats, best_in_groups, best_in_rows, reaches
from tf_anchors.matching.nearby import nearby_anchors
from tf_anchors.matching.scene import Scene

# Cells by the ranks of their row and column. For one anchor shape, IoU falls and distance grows
# with both ranks. So each cell outside this window is worse than one of the last two, its rim.
_WINDOW = [(0, 0), (0, 1), (1, 0), (1, 1), (0, 2), (2, 0)]
_RIM = 2

# An anchor's holder is an object's number plus `_FIRST_OBJECT`, or else one of these two.
FREE, _BLOCKED, _FIRST_OBJECT = 0, 1, 2


class Claims(NamedTuple):
    """Who holds which anchor, among P objects. Both are numbered across the batch."""

    holder: tf.Tensor  # [B * N + 1]. The last is a spare anchor, which takes the empty claims.
    latest: tf.Tensor  # [2 + P] the anchor that each holder claimed last, and may have lost
    bar: Merit  # [2 + P] what it takes to beat each holder

    @property
    def anchors(self) -> tf.Tensor:
        """`[P]`: the anchors of the objects that are `holding`."""
        return self.latest[_FIRST_OBJECT:]

    @property
    def holding(self) -> tf.Tensor:
        """`[P]` bool: the objects that hold an anchor."""
        holders = tf.gather(self.holder, self.anchors)
        return tf.equal(holders, tf.range(_FIRST_OBJECT, tf.size(self.latest)))

    @property
    def objects(self) -> tf.Tensor:
        """`[B * N]`: each anchor's object, or a negative number."""
        return self.holder[:-1] - _FIRST_OBJECT

    def is_free(self, anchors: tf.Tensor) -> tf.Tensor:
        """Whether each of these is usable, and held by no object."""
        return tf.equal(tf.gather(self.holder, anchors), FREE)


class Choice(NamedTuple):
    """The anchors that R objects are about to claim. Each field is `[R]`."""

    object: tf.Tensor
    anchor: tf.Tensor
    found: tf.Tensor  # bool. The other rows are empty.


def bipartite(
    scene: Scene, wanting: tf.Tensor, usable: tf.Tensor | None, first: Choice | None = None
) -> Claims:
    """Matches objects with anchors one to one, as far as they overlap at all.

    Args:
        scene: The objects and anchors.
        wanting: `[B, M]` bool, the objects to match.
        usable: `[B, N]` bool, the anchors to give. None means all.
        first: The best usable anchors of some of the objects, if the caller knows them already.
    """
    wanting = tf.reshape(wanting, [-1])
    objects, lattice = tf.size(wanting), scene.lattice
    claims = _no_claims(scene, usable)
    if first is not None:
        claims = _claim(scene, claims, first)
    elif lattice is not None:
        claims = _claim_nearest(scene, lattice, claims, wanting)

    # Objects with better matches go first, so that few are pushed out again.
    priority = tf.where(wanting, claims.bar.iou[_FIRST_OBJECT:], -1.0)
    # Under XLA a turn costs the same however few objects wait, so turns are smaller there.
    if lattice is not None:
        together = objects // 64 + 2 if under_xla() else 256
        claims = _take_turns(scene, claims, priority, _choose_in_window, together)
    together = 4 if under_xla() else 2**18 // tf.maximum(scene.sizes[2], 1) + 1
    return _take_turns(scene, claims, priority, _choose_anywhere, together)


def _no_claims(scene: Scene, usable: tf.Tensor | None) -> Claims:
    batch, per_image, count = scene.sizes
    spare, holders = batch * count, _FIRST_OBJECT + batch * per_image
    if usable is None:
        holder = tf.fill([spare + 1], FREE)
    else:
        holder = tf.pad(tf.where(tf.reshape(usable, [-1]), FREE, _BLOCKED), [[0, 1]])
    # Any overlap beats a free anchor, and none beats a blocked one.
    overlap = tf.concat([[0.0, 2.0], tf.zeros([batch * per_image])], 0)
    return Claims(holder, tf.fill([holders], spare), Merit(overlap, tf.fill([holders], -1.0)))


def _take_turns(
    scene: Scene,
    claims: Claims,
    priority: tf.Tensor,
    choose: Callable[[Scene, Claims, tf.Tensor, Size], tuple[Choice, tf.Tensor]],
    most: Size,
) -> Claims:
    """Lets objects claim until each holds an anchor, or `choose` has found none for it.

    Args:
        scene: The objects and anchors.
        claims: Where to start.
        priority: `[P]`, highest first. It is negative for objects that take no part.
        choose: Picks some waiting objects by priority, and their anchors. It also says which of
            its rows are waiting objects, since under XLA it pads them.
        most: How many objects may take their turns together.
    """

    def queue_of(claims: Claims, priority: tf.Tensor) -> tf.Tensor:
        return tf.where(claims.holding, -1.0, priority)

    def turn(claims: Claims, priority: tf.Tensor, queue: tf.Tensor, together: tf.Tensor) -> tuple:
        choice, waiting = choose(scene, claims, queue, most if under_xla() else together)
        claims = _claim(scene, claims, choice._replace(found=choice.found & waiting))
        left_out = waiting & ~choice.found
        own = tf.where(left_out, -1.0, tf.gather(priority, choice.object))
        priority = put(priority, choice.object, own)
        queue = queue_of(claims, priority)
        # Of objects that want one anchor only one gets on, so then fewer go together.
        settled = tf.reduce_sum(tf.cast(tf.gather(queue, choice.object) < 0, tf.int32))
        return claims, priority, queue, tf.minimum(settled + settled // 2 + 1, most)

    start = claims, priority, queue_of(claims, priority), tf.convert_to_tensor(most)
    return repeat_while(lambda *state: tf.reduce_max(state[2]) >= 0, turn, start)[0]


def _next_in_queue(queue: tf.Tensor, most: Size) -> tuple[tf.Tensor, tf.Tensor]:
    """The places of the `[R]` highest priorities, and whether an object waits at each."""
    if under_xla():
        length = tf.size(queue)
    else:
        length = outside_xla(tf.reduce_sum(tf.cast(queue >= 0, tf.int32)))
    highest, places = tf.math.top_k(queue, tf.minimum(most, length))
    return places, highest >= 0


def _around(
    scene: Scene, lattice: Lattice, objects: tf.Tensor, cells: list[tuple[int, int]]
) -> tuple[tf.Tensor, Merit, tf.Tensor]:
    """The `[R, K]` anchors in some cells around objects, their merit, and which `[K]` exist."""
    shapes = tf.size(lattice.first)
    numbers = tf.range(len(cells) * shapes)
    places = tf.concat([(numbers % shapes)[:, None], tf.gather(cells, numbers // shapes)], axis=1)
    boxes = scene.boxes_of(objects)
    near = nearby_anchors(boxes, lattice, places)
    merit = Merit.of(corners(boxes[:, None]), corners(tf.gather(scene.anchors, near.anchor)))
    return near.anchor + scene.first_anchor(objects)[:, None], merit, near.exists


def _claim_nearest(scene: Scene, lattice: Lattice, claims: Claims, wanting: tf.Tensor) -> Claims:
    """Each object claims its best anchor of all, if that is still free."""

    def claim(claims: Claims, objects: tf.Tensor, real: tf.Tensor) -> Claims:
        anchors, merit, _ = _around(scene, lattice, objects, _WINDOW[:1])
        best = best_in_rows(merit, anchors)
        overlaps = tf.reduce_max(merit.iou, axis=1) > 0
        return _claim(scene, claims, Choice(objects, best, real & overlaps & claims.is_free(best)))

    return fold_rows(wanting, scene.block_size(), claim, claims)


def _choose_in_window(
    scene: Scene, claims: Claims, queue: tf.Tensor, most: Size
) -> tuple[Choice, tf.Tensor]:
    assert scene.lattice is not None
    objects, waiting = _next_in_queue(queue, most)
    anchors, merit, exists = _around(scene, scene.lattice, objects, _WINDOW)
    can_win = _can_win(claims, objects, merit, tf.gather(claims.holder, anchors))
    # The rim stands in for the cells beyond it, so it competes even where it cannot be won.
    rim = tf.range(tf.size(exists)) >= (len(_WINDOW) - _RIM) * tf.size(scene.lattice.first)
    best = best_in_rows(merit.only(can_win | (rim & exists)), anchors)
    found = tf.reduce_any(can_win & tf.equal(anchors, best[:, None]), axis=1)
    return Choice(objects, best, found), waiting


def _choose_anywhere(
    scene: Scene, claims: Claims, queue: tf.Tensor, most: Size
) -> tuple[Choice, tf.Tensor]:
    """Takes the objects of one image, which share the work of looking up the holders."""
    batch, per_image, count = scene.sizes
    image = tf.argmax(queue, output_type=tf.int32) // per_image
    places, waiting = _next_in_queue(tf.gather(tf.reshape(queue, [batch, -1]), image), most)
    objects = image * per_image + places
    box = corners(scene.boxes_of(objects)[:, None])
    columns = scene.anchor_columns
    if scene.anchors.shape.rank == 3:
        columns = [tf.gather(column, image) for column in columns]
    overlap = iou(box, columns)  # [R, N]
    anchors, holder = tf.range(count), tf.slice(claims.holder, [image * count], [count])
    if not under_xla():  # go on with only the anchors that one of the objects might win
        bar = tf.maximum(tf.gather(claims.bar.iou, holder), TINY)
        anchors = true_positions(reaches(tf.reduce_max(overlap, axis=0), bar))
        overlap, holder, *columns = (
            tf.gather(x, anchors, axis=-1) for x in (overlap, holder, *columns)
        )
    merit = Merit(overlap, centre_distance(box, columns))
    can_win = _can_win(claims, objects, merit, holder)
    found = tf.reduce_any(can_win, axis=1)
    best = tf.where(found, best_in_rows(merit.only(can_win), anchors), 0)
    return Choice(objects, image * count + best, found), waiting


def _can_win(claims: Claims, objects: tf.Tensor, merit: Merit, holder: tf.Tensor) -> tf.Tensor:
    """Whether each of `[R]` objects beats the holders of its `[R, K]` anchors."""
    return beats(merit, claims.bar.take(holder), objects[:, None] + _FIRST_OBJECT < holder)


def _claim(scene: Scene, claims: Claims, choice: Choice) -> Claims:
    """Gives each chosen anchor to the best of those that chose it. All of them beat its holder."""
    batch, _, count = scene.sizes
    merit = scene.merit(choice.object, choice.anchor)
    anchor = tf.where(choice.found, choice.anchor, batch * count)
    claimant = tf.where(choice.found, choice.object + _FIRST_OBJECT, FREE)
    # Whichever rival's number lands on the anchor names their group.
    holder, former = exchange(claims.holder, anchor, claimant)
    winner = best_in_groups(merit, claimant, tf.gather(holder, anchor), tf.size(claims.latest))

    # Near-ties can form a ring, in which each object beats the next. An anchor's bar never falls,
    # so they cannot take it from each other for ever.
    old = claims.bar.take(former)
    tied = reaches(old.iou, merit.iou)
    distance = tf.where(tied, tf.minimum(merit.distance, old.distance), merit.distance)
    overlap = tf.maximum(merit.iou, old.iou)
    bar = Merit(
        put(claims.bar.iou, claimant, tf.where(choice.found, overlap, 0.0)),
        put(claims.bar.distance, claimant, tf.where(choice.found, distance, -1.0)),
    )
    return Claims(put(holder, anchor, winner), put(claims.latest, claimant, anchor), bar)
