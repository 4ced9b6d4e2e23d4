"""Matching by IoU thresholds, as in SSD, RetinaNet and Faster R-CNN.

Three searches give the same result. `pairs` lists the pairs that can matter, with plain ops. XLA
needs fixed shapes, so there `chunks` works through a grid's windows, and `sweep` takes the rest.
docs/matching.md has the argument.
"""

import dataclasses
from typing import NamedTuple

import tensorflow as tf

from tf_anchors.anchors.grid import AnchorGrid, Lattice
from tf_anchors.graph import TensorLike, as_tensor, op, run_as_graph, under_xla
from tf_anchors.matching.assignment import IGNORED, INVALID, Assignment
from tf_anchors.matching.chunks import match_by_chunks
from tf_anchors.matching.inputs import as_anchors, as_objects
from tf_anchors.matching.matches import Describe, Force, Matches, Tables
from tf_anchors.matching.merit import reaches
from tf_anchors.matching.pairs import match_by_pairs
from tf_anchors.matching.scene import Scene, search_scene
from tf_anchors.matching.sweep import match_by_sweep


class IouRule(NamedTuple):
    """The tensors that say how to match, apart from the objects."""

    anchors: tf.Tensor
    lattice: Lattice | None
    mask: tf.Tensor | None
    negative_iou: tf.Tensor
    positive_iou: tf.Tensor


@op
def match_iou(
    anchors: AnchorGrid | TensorLike,
    boxes: TensorLike,
    labels: TensorLike,
    *,
    positive_iou: float = 0.5,
    negative_iou: float | None = None,
    force: Force = "bipartite",
    anchor_mask: TensorLike = None,
) -> Assignment:
    """Gives each anchor to the object that it overlaps most, if that is enough.

    IoUs within one part in 100,000 tie. The nearest centre wins a tie, then the lowest index.

    Args:
        anchors: A grid, which is searched near each object only, `[N, 4]`, or each image's own
            `[B, N, 4]`, such as proposals. An anchor with no area is padding, and is ignored.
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

    Returns:
        An `Assignment`, with a batch axis if `boxes` has one.

    >>> anchors = [[0, 0, 1, 0.5], [0, 0.5, 1, 1]]
    >>> found = match_iou(anchors, [[0, 0.5, 1, 0.625]], [3])
    >>> [field.numpy().tolist() for field in found]
    [[-1, 0], [0, 3], [0.0, 0.25]]
    """
    boxes, labels = as_objects(boxes, labels)
    rule = checked_rule(anchors, boxes, positive_iou, negative_iou, force, anchor_mask)
    return run_as_graph(_match_iou, boxes, labels, rule, force=force)


def checked_rule(
    anchors: AnchorGrid | TensorLike,
    boxes: tf.Tensor,
    positive_iou: float,
    negative_iou: float | None,
    force: Force,
    anchor_mask: TensorLike,
) -> IouRule:
    """Checks the arguments of `match_iou`."""
    negative_iou = positive_iou if negative_iou is None else negative_iou
    if not 0 < negative_iou <= positive_iou <= 1:
        raise ValueError(
            "The thresholds must satisfy 0 < negative_iou <= positive_iou <= 1, "
            f"not negative_iou={negative_iou} and positive_iou={positive_iou}."
        )
    if force not in ("bipartite", "ties", None):
        raise ValueError(f"force must be 'bipartite', 'ties' or None, not {force!r}.")
    lattice = anchors.lattice if isinstance(anchors, AnchorGrid) else None
    anchors = tf.stop_gradient(as_anchors(anchors))
    if anchors.shape.rank == 3 and not anchors.shape[:1].is_compatible_with(boxes.shape[:-2]):
        raise ValueError(
            f"anchors has shape {anchors.shape} and boxes {boxes.shape}. "
            "Anchors for each image, [B, N, 4], need the boxes of as many, [B, M, 4]."
        )
    mask = None if anchor_mask is None else as_tensor(anchor_mask, tf.bool)
    if mask is not None and not mask.shape[-1:].is_compatible_with(anchors.shape[-2:-1]):
        raise ValueError(f"anchor_mask is {mask.shape} for {anchors.shape[-2]} anchors.")
    return IouRule(anchors, lattice, mask, as_tensor(negative_iou), as_tensor(positive_iou))


def _match_iou(boxes: tf.Tensor, labels: tf.Tensor, rule: IouRule, *, force: Force) -> Assignment:
    def describe(scene: Scene, matches: Matches) -> Tables:
        number = matches.object % scene.sizes[1] + 1
        return tf.where(matches.found, number, 0), tf.where(matches.found, matches.iou, 0.0)

    labels, number, overlap = describe_positives(boxes, labels, rule, force, describe)
    return Assignment(tf.where(number < INVALID, number - 1, -1), labels, overlap)


def describe_positives(
    boxes: tf.Tensor, labels: tf.Tensor, rule: IouRule, force: Force, describe: Describe
) -> Tables:
    """Every anchor's label, and then the tables that `describe` gives for the positive ones."""

    def label_and_describe(scene: Scene, matches: Matches) -> Tables:
        enough = matches.forced | reaches(matches.iou, rule.positive_iou)
        label = tf.where(enough, scene.labels_of(matches.object), IGNORED)
        label = tf.where(matches.found, label, 0)
        return label, *describe(scene, matches._replace(found=label > 0))

    def search(scene: Scene) -> Tables:
        batch, _, count = scene.sizes
        if rule.mask is not None:
            scene = dataclasses.replace(scene, usable=tf.broadcast_to(rule.mask, [batch, count]))
        labels, *tables = describe_matches(scene, rule.negative_iou, force, label_and_describe)
        return _ignore_unusable(scene, labels), *tables

    return search_scene(search, boxes, labels, rule.anchors, rule.lattice)


def _ignore_unusable(scene: Scene, labels: tf.Tensor) -> tf.Tensor:
    """Ignores the anchors that are masked or have no area. Neither kind matches anything."""
    usable = scene.usable
    if scene.lattice is None:
        ymin, xmin, ymax, xmax = scene.anchor_columns
        has_area = (ymax > ymin) & (xmax > xmin)
        usable = has_area if usable is None else usable & has_area
    return labels if usable is None else tf.where(usable | ~scene.valid[:, None], labels, IGNORED)


def describe_matches(scene: Scene, floor: tf.Tensor, force: Force, describe: Describe) -> Tables:
    """Tables `[B, N, ...]` on each anchor's forced object, or else its best from `floor` up."""
    if scene.anchors.shape[-2] == 0:  # XLA cannot compile a search among no anchors
        nothing = tf.zeros([scene.sizes[0], 0], tf.int32)
        overlap, found = tf.cast(nothing, tf.float32), nothing > 0
        return describe(scene, Matches(nothing, scene.anchors, overlap, found, found))
    if not under_xla():
        return match_by_pairs(scene, floor, force, describe)
    if scene.lattice is None or force == "ties":
        return match_by_sweep(scene, floor, force, describe)
    return match_by_chunks(scene, scene.lattice, floor, force is not None, describe)
