"""Turns labelled boxes into one training target per anchor."""

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_anchors.anchors.grid import AnchorGrid, Lattice
from tf_anchors.graph import TensorLike, as_tensor, op, require, run_as_graph, shape_of, under_xla
from tf_anchors.matching.assignment import IGNORED, INVALID, Assignment
from tf_anchors.matching.scene import as_anchors, as_boxes_of_objects, as_objects
from tf_anchors.ops.boxes import PRIOR_SCALING, as_boxes, corners, encode_boxes
from tf_anchors.ops.matching import reaches
from tf_anchors.ops.ranking import highest_mask, random_ranks
from tf_anchors.ops.search import Force, Scene, match

# No normalised box is this large or this far out, and nearly every box in pixels is.
_LONGEST_SIDE = 4.0
_FARTHEST = 16.0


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
    """Matches anchors with objects, and encodes the matches.

    IoUs within one part in 100,000 tie. The nearest centre wins a tie, then the lowest index.

    Args:
        anchors: A grid, which is searched near each object only, or `[N, 4]`.
        boxes: Normalised `[M, 4]`, padded `[B, M, 4]`, or ragged `[B, (M), 4]`. A box with no
            area, or wholly outside the image, is padding.
        labels: `[M]` or `[B, M]`: a class from 1, or -1 for a region whose anchors are ignored.
        positive_iou: An anchor goes to its best object from this IoU up.
        negative_iou: An anchor is background below this, and ignored from here to
            `positive_iou`. The default is `positive_iou`.
        force: `"bipartite"` gives each object an anchor of its own, however small it is.
            `"ties"`, the RPN rule, turns positive all anchors that tie for an object's best;
            each goes to its own best object. None forces nothing.
        anchor_mask: `[N]` or `[B, N]` bool, such as `grid.inside`. The other anchors take no
            part in matching and are ignored.
        scaling: See `encode_boxes`.

    Returns:
        `Targets`, with a batch axis if `boxes` has one.

    >>> anchors = [[0, 0, 1, 0.5], [0, 0.5, 1, 1]]
    >>> assign_targets(anchors, [[0.4, 0.7, 0.5, 0.8]], [3]).labels.numpy().tolist()
    [0, 3]
    """
    negative_iou = positive_iou if negative_iou is None else negative_iou
    if not 0 < negative_iou <= positive_iou <= 1:
        raise ValueError(
            "The thresholds must satisfy 0 < negative_iou <= positive_iou <= 1, "
            f"not negative_iou={negative_iou} and positive_iou={positive_iou}."
        )
    if force not in ("bipartite", "ties", None):
        raise ValueError(f"force must be 'bipartite', 'ties' or None, not {force!r}.")
    boxes, labels = as_objects(boxes, labels)
    anchor_boxes = as_anchor_list(anchors)
    mask = None if anchor_mask is None else as_tensor(anchor_mask, tf.bool)
    if mask is not None and not mask.shape[-1:].is_compatible_with(anchor_boxes.shape[:1]):
        raise ValueError(f"anchor_mask is {mask.shape} for {anchor_boxes.shape[0]} anchors.")
    return run_as_graph(
        _assign,
        anchor_boxes,
        anchors.lattice if isinstance(anchors, AnchorGrid) else None,
        boxes,
        labels,
        mask,
        tf.constant([negative_iou, positive_iou], tf.float32),
        force=force,
        scaling=tuple(scaling),
    )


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
    anchors, boxes = as_anchors(anchors), as_boxes_of_objects(boxes)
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
    batch_dims = boxes.shape.rank - 2
    boxes = tf.pad(boxes, [[0, 0]] * batch_dims + [[1, 0], [0, 0]])
    own = tf.gather(boxes, objects + 1, batch_dims=batch_dims)
    deltas = tf.where(objects[..., None] >= 0, encode_boxes(own, anchors, scaling=scaling), 0.0)
    return Targets(labels, tf.where(tf.equal(labels, INVALID)[..., None], float("nan"), deltas))


def as_anchor_list(anchors: AnchorGrid | TensorLike) -> tf.Tensor:
    """A grid's boxes, or the value as a float32 `[N, 4]` tensor."""
    boxes = as_boxes(anchors, "anchors")
    if boxes.shape.rank != 2:
        raise ValueError(f"anchors must be an AnchorGrid or [N, 4], not {boxes.shape}.")
    return boxes


def checked_scene(
    boxes: tf.Tensor,
    labels: tf.Tensor,
    anchors: tf.Tensor,
    lattice: Lattice | None = None,
    usable: tf.Tensor | None = None,
) -> Scene:
    """Checks `[B, M, 4]` boxes and `[B, M]` labels. Under XLA, a bad box becomes padding."""
    shapes = tf.shape(boxes)[:2], tf.shape(labels)
    same = tf.reduce_all(tf.equal(*shapes))
    labels = require(labels, same, "boxes is {} x 4 but labels is {}. Label each box.", *shapes)
    ymin, xmin, ymax, xmax = corners(boxes)
    shorter, longer = (f(ymax - ymin, xmax - xmin) for f in (tf.minimum, tf.maximum))
    start, end = tf.maximum(ymin, xmin), tf.minimum(ymax, xmax)
    real = (shorter > 0) & (start < 1) & (end > 0)
    faults = {
        "is not finite. Fix it or remove it.": ~tf.math.is_finite(ymin + xmin + ymax + xmax),
        "is inverted. Give (ymin, xmin, ymax, xmax); see convert_boxes.": shorter < 0,
        "looks like pixels. Divide by the image size; see convert_boxes.": (
            (shorter > 0) & ((longer > _LONGEST_SIDE) | (start > _FARTHEST))
        ),
        "is labelled 0 or below -1. Classes start at 1, 0 is background, "
        "and -1 marks a region to ignore.": real & (labels < 1) & tf.not_equal(labels, IGNORED),
    }
    bad = tf.stack(list(faults.values()))  # [faults, B, M]
    if under_xla():
        real &= ~tf.reduce_any(bad, axis=0)
    else:
        first = tf.where(bad)[:1]
        found = tf.gather_nd(boxes, first[:, 1:]), tf.gather(list(faults), first[:, 0])
        real = require(real, tf.size(first) < 1, "The box {} {}", *found)
    boxes = tf.where(real[..., None], boxes, 0.0)
    return Scene(boxes, real, real & (labels > 0), anchors, lattice, usable)


def _assign(
    anchors: tf.Tensor,
    lattice: Lattice | None,
    boxes: tf.Tensor,
    labels: tf.Tensor,
    mask: tf.Tensor | None,
    thresholds: tf.Tensor,
    *,
    force: Force,
    scaling: Sequence[float],
) -> Targets:
    count = shape_of(anchors)[0]
    shape = [*shape_of(boxes)[:-2], count]
    if boxes.shape.rank == 2:
        boxes, labels = boxes[None], labels[None]
    if under_xla():  # which cannot gather from an empty tensor
        boxes, labels = tf.pad(boxes, [[0, 0], [0, 1], [0, 0]]), tf.pad(labels, [[0, 0], [0, 1]])
    usable = None if mask is None else tf.reshape(tf.broadcast_to(mask, shape), [-1])
    scene = checked_scene(boxes, labels, anchors, lattice, usable)
    negative_iou, positive_iou = tf.unstack(thresholds, 2)

    found = match(scene, negative_iou, force)
    label = tf.gather(tf.reshape(labels, [-1]), found.object)
    label = tf.where(reaches(found.iou, positive_iou), label, tf.where(found.iou > 0, IGNORED, 0))
    own = tf.gather(tf.reshape(scene.boxes, [-1, 4]), found.object)
    delta = encode_boxes(own, tf.gather(anchors, found.anchor % count), scaling=scaling)
    deltas = found.spread(tf.where(label[:, None] > 0, delta, 0.0), scene.total)
    classes = found.spread(label, scene.total)
    classes = classes if usable is None else tf.where(usable, classes, IGNORED)
    return Targets(tf.reshape(classes, shape), tf.reshape(deltas, [*shape, 4]))


@op
def sample_targets(
    targets: Targets, seed: TensorLike, *, count: int = 256, positive_fraction: float = 0.5
) -> Targets:
    """Keeps a random, balanced sample of each image's anchors, as an RPN does.

    Args:
        targets: With or without a batch axis.
        seed: Two ints, such as a run's seed and the step. The same seed gives the same sample.
        count: How many anchors to keep per image, if there are that many.
        positive_fraction: The most of `count` that may be positive. Background fills the rest.

    Returns:
        The same targets, with every other anchor ignored.

    >>> everything = Targets(tf.constant([1, 1, 1, 0, 0, 0]), tf.zeros([6, 4]))
    >>> sorted(sample_targets(everything, (1, 2), count=4).labels.numpy().tolist())
    [-1, -1, 0, 0, 1, 1]
    """
    if count < 1 or not 0 <= positive_fraction <= 1:
        raise ValueError(
            "count must be positive and positive_fraction between 0 and 1, "
            f"not {count} and {positive_fraction}."
        )
    labels, deltas = as_tensor(targets[0], tf.int32), as_tensor(targets[1])
    quotas = tf.constant([count, int(count * positive_fraction)])
    return run_as_graph(_sample, labels, deltas, as_tensor(seed, tf.int64), quotas)


def _sample(labels: tf.Tensor, deltas: tf.Tensor, seed: tf.Tensor, quotas: tf.Tensor) -> Targets:
    rows = tf.reshape(labels, [-1, shape_of(labels)[-1]])
    luck = random_ranks(tf.shape(rows), seed)
    positives = highest_mask(luck, rows > 0, tf.fill(tf.shape(rows)[:1], quotas[1]))
    left = quotas[0] - tf.reduce_sum(tf.cast(positives, tf.int32), axis=1)
    kept = tf.reshape(positives | highest_mask(luck, tf.equal(rows, 0), left), shape_of(labels))
    return Targets(tf.where(kept, labels, IGNORED), tf.where(kept[..., None], deltas, 0.0))
