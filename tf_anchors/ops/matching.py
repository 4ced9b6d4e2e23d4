"""The matching rules, over candidate pairs. Nothing here knows about boxes.

A grid is full of pairs whose IoUs are equal but for rounding, which differs between devices and
compilers. So near-equal IoUs tie, and the nearest centre wins, then the lowest index.
"""

import tensorflow as tf

from tf_anchors.graph import TensorLike, repeat_while
from tf_anchors.ops.pairs import Matches, Pairs, Side

IOU_TOLERANCE = 1e-5  # relative
_DISTANCE_TOLERANCE = 1e-6  # of the image


def reaches(iou: tf.Tensor, level: TensorLike) -> tf.Tensor:
    """`iou >= level`, but for rounding."""
    return iou * (1 + IOU_TOLERANCE) >= level


def tied_for_best(pairs: Pairs, side: Side) -> Pairs:
    """The pairs of highest IoU for each object, or for each anchor."""
    return pairs.keep(reaches(pairs.iou, _group_highest(pairs, pairs.iou, side)))


def best(pairs: Pairs, side: Side) -> Pairs:
    """The one best pair of each object, or of each anchor."""
    pairs = tied_for_best(pairs, side)
    nearest = _group_highest(pairs, pairs.nearness, side)
    pairs = pairs.keep(pairs.nearness + _DISTANCE_TOLERANCE >= nearest)
    earliness = -(pairs.anchor if side == "object" else pairs.object)
    return pairs.keep(tf.equal(earliness, _group_highest(pairs, earliness, side)))


def claim(pairs: Pairs, wanted: Pairs) -> Pairs:
    """The best of `pairs` for each anchor that occurs in `wanted`, a subset of them."""
    occurs = pairs.look_up(wanted.highest(wanted.iou, "anchor"), "anchor") > 0
    return best(pairs.keep(occurs), "anchor")


def bipartite(pairs: Pairs) -> Matches:
    """Repeatedly pairs the free object and the free anchor of highest IoU.

    An object and an anchor that are each other's best will be paired whatever happens to the
    rest, so a round settles all of those at once, and a few rounds settle everything.

    Returns:
        One match for each object, in order, with a negative IoU if it got no anchor.
    """

    def settle(pairs: Pairs, anchor: tf.Tensor, iou: tf.Tensor) -> tuple[Pairs, ...]:
        settled = _mutually_best(pairs)
        anchor = tf.maximum(anchor, settled.highest(settled.anchor, "object"))
        iou = tf.maximum(iou, settled.highest(settled.iou, "object"))
        pairs = pairs.keep(pairs.look_up(anchor, "object") < 0)
        taken = settled.highest(settled.iou, "anchor")
        return pairs.keep(pairs.look_up(taken, "anchor") < 0), anchor, iou

    start = settle(pairs, tf.constant(-1), tf.constant(-1.0))
    _, anchor, iou = repeat_while(lambda pairs, *_: pairs.exist(), settle, start)
    anchor = tf.nn.relu(tf.reshape(anchor, [-1]))
    return Matches(tf.range(tf.size(iou)), anchor, tf.reshape(iou, [-1]))


def _mutually_best(pairs: Pairs) -> Pairs:
    wishes = best(pairs, "object")
    winners = claim(pairs, wishes)
    winner = wishes.look_up(winners.highest(winners.object, "anchor"), "anchor")
    granted = tf.equal(wishes.object, winner) & (wishes.iou > 0)
    # A chain of near-ties can close into a ring with no mutual pair. Its first object breaks it.
    first = tf.reduce_min(tf.where(wishes.iou > 0, wishes.object, tf.int32.max))
    return wishes.keep(granted | (tf.equal(wishes.object, first) & ~tf.reduce_any(granted)))


def _group_highest(pairs: Pairs, values: tf.Tensor, side: Side) -> tf.Tensor:
    return pairs.look_up(pairs.highest(values, side), side)
