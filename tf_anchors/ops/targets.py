"""Turns labelled boxes into one training target per anchor."""

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_anchors.anchors.grid import AnchorGrid
from tf_anchors.graph import (
    TensorLike,
    as_tensor,
    op,
    possible_rows,
    run_as_graph,
    shape_of,
    under_xla,
)
from tf_anchors.matching.assignment import INVALID, Assignment
from tf_anchors.matching.geometry import centre_form
from tf_anchors.matching.inputs import as_anchors, as_boxes_of_objects, as_objects
from tf_anchors.matching.iou import IouRule, checked_rule, describe_positives
from tf_anchors.matching.matches import Force, Matches
from tf_anchors.matching.scene import Scene, rows_at
from tf_anchors.ops.boxes import PRIOR_SCALING


class Targets(NamedTuple):
    """What each anchor should predict."""

    labels: tf.Tensor
    """`[..., N]` int32: a class from 1, 0 for background, or -1 for ignored."""
    deltas: tf.Tensor
    """`[..., N, 4]` float32, and zeros where the label is not a class."""


@op
def assign_targets(
    anchors: AnchorGrid | TensorLike,
    boxes: TensorLike,
    labels: TensorLike,
    *,
    positive_iou: float = 0.5,
    negative_iou: float | None = None,
    force: Force = "bipartite",
    anchor_mask: TensorLike = None,
    scaling: Sequence[float] = PRIOR_SCALING,
) -> Targets:
    """`match_iou` and then `encode_targets`, in one step that is faster than the two.

    Args:
        anchors: A grid, `[N, 4]` or `[B, N, 4]`.
        boxes: Normalised `[M, 4]`, padded `[B, M, 4]`, or ragged `[B, (M), 4]`.
        labels: `[M]` or `[B, M]`: a class from 1, or -1 for a region whose anchors are ignored.
        positive_iou: See `match_iou`, as for the next three.
        negative_iou: Below this an anchor is background. The default is `positive_iou`.
        force: `"bipartite"`, `"ties"` or None.
        anchor_mask: `[N]` or `[B, N]` bool, the anchors that take part.
        scaling: See `encode_boxes`.

    Returns:
        `Targets`, with a batch axis if `boxes` has one.

    >>> anchors = [[0, 0, 1, 0.5], [0, 0.5, 1, 1]]
    >>> assign_targets(anchors, [[0.4, 0.7, 0.5, 0.8]], [3]).labels.numpy().tolist()
    [0, 3]
    """
    boxes, labels = as_objects(boxes, labels)
    rule = checked_rule(anchors, boxes, positive_iou, negative_iou, force, anchor_mask)
    return run_as_graph(_assign, boxes, labels, rule, force=force, scaling=tuple(scaling))


def _assign(
    boxes: tf.Tensor, labels: tf.Tensor, rule: IouRule, *, force: Force, scaling: Sequence[float]
) -> Targets:
    def describe(scene: Scene, matches: Matches) -> tuple[tf.Tensor]:
        return (deltas_to(scene.boxes, matches.object, matches.anchor_box, matches.found, scaling),)

    return Targets(*describe_positives(boxes, labels, rule, force, describe))


@op
def encode_targets(
    assignment: Assignment,
    anchors: AnchorGrid | TensorLike,
    boxes: TensorLike,
    *,
    scaling: Sequence[float] = PRIOR_SCALING,
) -> Targets:
    """Turns any matcher's result into training targets.

    Args:
        assignment: From `match_iou` or `match_atss`.
        anchors: What the matcher was given: a grid, `[N, 4]` or `[B, N, 4]`.
        boxes: What the matcher was given: `[M, 4]`, `[B, M, 4]` or ragged.
        scaling: See `encode_boxes`.

    >>> assignment = Assignment(objects=[-1, 0], labels=[0, 3], iou=[0, 0.5])
    >>> anchors = [[0, 0, 1, 0.5], [0, 0.5, 1, 1]]
    >>> encode_targets(assignment, anchors, [[0, 0.75, 1, 1.25]]).deltas.numpy().tolist()
    [[0.0, 0.0, 0.0, 0.0], [5.0, 0.0, 0.0, 0.0]]
    """
    objects, labels = as_tensor(assignment[0], tf.int32), as_tensor(assignment[1], tf.int32)
    anchors, boxes = tf.stop_gradient(as_anchors(anchors)), as_boxes_of_objects(boxes)
    if not objects.shape.is_compatible_with([*boxes.shape[:-2], anchors.shape[-2]]):
        raise ValueError(
            f"The assignment is {objects.shape}, for anchors {anchors.shape} and boxes "
            f"{boxes.shape}. Give the anchors and boxes that the matcher was given."
        )
    return run_as_graph(_encode, objects, labels, anchors, boxes, scaling=tuple(scaling))


def _encode(
    objects: tf.Tensor,
    labels: tf.Tensor,
    anchors: tf.Tensor,
    boxes: tf.Tensor,
    *,
    scaling: Sequence[float],
) -> Targets:
    shape, per_image = shape_of(objects), shape_of(boxes)[-2]
    boxes = tf.pad(tf.reshape(boxes, [-1, 4]), [[0, 1], [0, 0]])  # XLA cannot gather from nothing
    if under_xla():
        first = 0 if len(shape) == 1 else tf.range(shape[0])[:, None] * per_image
        deltas = deltas_to(boxes, first + tf.maximum(objects, 0), anchors, objects >= 0, scaling)
        invalid = tf.equal(labels, INVALID)[..., None]
        return Targets(labels, tf.where(invalid, float("nan"), deltas))
    flat = tf.reshape(objects, [-1])
    rows = possible_rows(flat >= 0)
    own = rows // shape[-1] * per_image + tf.gather(flat, rows)
    deltas = deltas_to(boxes, own, rows_at(anchors, rows), tf.constant(True), scaling)
    deltas = tf.scatter_nd(rows[:, None], deltas, [tf.size(flat), 4])
    return Targets(labels, tf.reshape(deltas, [*shape, 4]))


def deltas_to(
    boxes: tf.Tensor,
    objects: tf.Tensor,
    anchors: tf.Tensor,
    found: tf.Tensor,
    scaling: Sequence[float],
) -> tf.Tensor:
    """The `[..., 4]` deltas from anchors to their objects, and zeros where none was `found`.

    `objects` numbers the rows of `boxes` across the batch. Logarithms are taken of the few boxes
    before they are gathered, which leaves one subtraction and one product for each anchor.
    """
    own = tf.gather(_log_form(tf.reshape(boxes, [-1, 4])), objects)
    _, _, height, width = centre_form(anchors)
    ones = tf.ones_like(width)
    weights = 1 / (tf.stack([width, height, ones, ones], -1) * scaling)
    return tf.where(found[..., None], (own - _log_form(anchors)) * weights, 0.0)


def _log_form(boxes: tf.Tensor) -> tf.Tensor:
    y, x, height, width = centre_form(boxes)
    return tf.stack([x, y, tf.math.log(width), tf.math.log(height)], -1)
