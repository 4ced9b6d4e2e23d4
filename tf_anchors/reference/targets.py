"""Matching, one pair at a time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .boxes import SCALING, as_array, centres_and_sizes, encode_boxes, pairwise_iou


class Targets(NamedTuple):
    """`labels [..., N]` and `deltas [..., N, 4]`."""

    labels: np.ndarray
    deltas: np.ndarray


def _at_least(iou: np.ndarray, level: Any) -> np.ndarray:
    return (iou * (1 + 1e-5) >= level) & (iou > 0)


def _winners(iou: np.ndarray, distance: np.ndarray) -> np.ndarray:
    """Along axis 0: the highest IoU, then the nearest centre, then the lowest index."""
    distance = np.where(_at_least(iou, iou.max(axis=0)), distance, np.inf)
    return (distance <= distance.min(axis=0) + 1e-6).argmax(axis=0)


def assign_targets(
    anchors: Any,
    boxes: Any,
    labels: Any,
    *,
    positive_iou: float = 0.5,
    negative_iou: float | None = None,
    force: str | None = "bipartite",
    anchor_mask: Any = None,
    scaling: Sequence[float] = SCALING,
) -> Targets:
    """Targets for `[M, 4]` boxes, or for a list or `[B, M, 4]` batch of them."""
    anchors = as_array(anchors)
    usable = np.ones(len(anchors), bool) if anchor_mask is None else np.asarray(anchor_mask)
    rule = positive_iou, negative_iou or positive_iou, force, scaling
    if len(labels) == 0 or np.ndim(labels[0]) == 0:
        return _one_image(anchors, boxes, labels, usable, *rule)
    masks = np.broadcast_to(usable, (len(labels), len(anchors)))
    images = [
        _one_image(anchors, b, c, m, *rule) for b, c, m in zip(boxes, labels, masks, strict=True)
    ]
    return Targets(*map(np.stack, zip(*images, strict=True)))


def _one_image(
    anchors: np.ndarray,
    boxes: Any,
    labels: Any,
    usable: np.ndarray,
    positive_iou: float,
    negative_iou: float,
    force: str | None,
    scaling: Sequence[float],
) -> Targets:
    result = Targets(np.where(usable, 0, -1).astype(np.int32), np.zeros((len(anchors), 4)))
    boxes = as_array(boxes)
    real = (np.minimum(boxes[:, 2:], 1) > np.maximum(boxes[:, :2], 0)).all(axis=1)
    boxes, labels = boxes[real], np.asarray(labels, int)[real]
    if not real.any():
        return result
    iou = pairwise_iou(boxes, anchors) * usable  # [M, N]
    gap = centres_and_sizes(boxes)[0][:, None] - centres_and_sizes(anchors)[0]
    distance = np.hypot(gap[..., 0], gap[..., 1])

    owner = _winners(iou * _at_least(iou, negative_iou), distance)
    positive = _at_least(iou[owner, np.arange(len(anchors))], positive_iou)
    result.labels[_at_least(iou.max(axis=0), negative_iou)] = -1

    free = iou * (labels > 0)[:, None]
    if force == "ties":
        forced = _at_least(free, free.max(axis=1, keepdims=True)).any(axis=0)
        owner[forced], positive[forced] = _winners(free, distance)[forced], True
    while force == "bipartite" and free.max() > 0:
        objects, places = np.nonzero(_at_least(free, free.max()))
        order = np.lexsort([objects, places])
        tied = objects[order], places[order]
        winner = _winners(free[tied], distance[tied])
        m, n = tied[0][winner], tied[1][winner]
        owner[n], positive[n] = m, True
        free[m, :] = free[:, n] = 0

    result.labels[positive] = labels[owner[positive]]
    trained = result.labels > 0
    result.deltas[trained] = encode_boxes(boxes[owner[trained]], anchors[trained], scaling=scaling)
    return result


def sample_targets(
    targets: Any, luck: Any, *, count: int = 256, positive_fraction: float = 0.5
) -> Targets:
    """A balanced sample. NumPy lacks TensorFlow's generator, so it takes the draws `[..., N]`."""
    labels = np.array(targets[0])
    for row, draws in zip(np.atleast_2d(labels), np.atleast_2d(luck), strict=True):
        order = np.argsort(-draws, kind="stable")
        row[order[row[order] > 0][int(count * positive_fraction) :]] = -1
        row[order[row[order] == 0][count - (row > 0).sum() :]] = -1
    return Targets(labels, np.where(labels[..., None] > 0, targets[1], 0))
