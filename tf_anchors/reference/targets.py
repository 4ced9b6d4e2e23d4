"""Matching, one pair at a time."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .boxes import SCALING, as_array, centres_and_sizes, encode_boxes, pairwise_iou


class Targets(NamedTuple):
    """`labels [..., N]` and `deltas [..., N, 4]`."""

    labels: np.ndarray
    deltas: np.ndarray


class Assignment(NamedTuple):
    """Each `[..., N]`."""

    objects: np.ndarray
    labels: np.ndarray
    iou: np.ndarray


def _at_least(iou: np.ndarray, level: Any) -> np.ndarray:
    return (iou * (1 + 1e-5) >= level) & (iou > 0)


def _winners(iou: np.ndarray, distance: np.ndarray) -> np.ndarray:
    """Along axis 0: the highest IoU, then the nearest centre, then the lowest index."""
    distance = np.where(_at_least(iou, iou.max(axis=0)), distance, np.inf)
    return (distance <= distance.min(axis=0) + 1e-6).argmax(axis=0)


def _is_batch(labels: Any) -> bool:
    return len(labels) > 0 and np.ndim(labels[0]) > 0


def _measure(boxes: Any, anchors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """IoUs and distances `[M + 1, N]`. Padding, such as the last row, overlaps nothing."""
    boxes = np.vstack([as_array(boxes), np.zeros(4)])
    real = (np.minimum(boxes[:, 2:], 1) > np.maximum(boxes[:, :2], 0)).all(axis=1)
    gap = centres_and_sizes(boxes)[0][:, None] - centres_and_sizes(anchors)[0]
    return pairwise_iou(boxes, anchors) * real[:, None], np.hypot(gap[..., 0], gap[..., 1])


def _greedy_pairs(free: np.ndarray, distance: np.ndarray) -> Iterator[tuple[int, int]]:
    """The (object, anchor) of highest IoU, then the next among the rest, while any overlap."""
    while free.max(initial=0) > 0:
        objects, places = np.nonzero(_at_least(free, free.max()))
        order = np.lexsort([objects, places])
        tied = objects[order], places[order]
        winner = _winners(free[tied], distance[tied])
        m, n = tied[0][winner], tied[1][winner]
        free[m, :] = free[:, n] = 0
        yield m, n


def _assignment(owner: np.ndarray, labels: np.ndarray, iou: np.ndarray) -> Assignment:
    """Keeps the object and the IoU of the anchors whose label is a class."""
    overlap = iou[owner, np.arange(len(owner))]
    return Assignment(np.where(labels > 0, owner, -1), labels, np.where(labels > 0, overlap, 0))


def match_iou(
    anchors: Any,
    boxes: Any,
    labels: Any,
    *,
    positive_iou: float = 0.5,
    negative_iou: float | None = None,
    force: str | None = "bipartite",
    anchor_mask: Any = None,
) -> Assignment:
    """Matches `[M, 4]` boxes, or a list or `[B, M, 4]` batch of them."""
    anchors, negative_iou = as_array(anchors), negative_iou or positive_iou
    usable = (anchors[..., 2:] > anchors[..., :2]).all(axis=-1)
    usable = usable if anchor_mask is None else usable & np.asarray(anchor_mask)
    if _is_batch(labels):
        shape = len(labels), anchors.shape[-2]
        own = np.broadcast_to(anchors, (*shape, 4)), boxes, labels, np.broadcast_to(usable, shape)
        match = partial(
            match_iou, positive_iou=positive_iou, negative_iou=negative_iou, force=force
        )
        images = [match(a, b, c, anchor_mask=m) for a, b, c, m in zip(*own, strict=True)]
        return Assignment(*map(np.stack, zip(*images, strict=True)))

    iou, distance = _measure(boxes, anchors)
    iou, labels = iou * usable, np.append(np.asarray(labels, int), 0)
    owner = _winners(iou * _at_least(iou, negative_iou), distance)
    positive = _at_least(iou[owner, np.arange(len(anchors))], positive_iou)
    free = iou * (labels > 0)[:, None]
    if force == "ties":
        forced = _at_least(free, free.max(axis=1, keepdims=True)).any(axis=0)
        owner[forced], positive[forced] = _winners(free, distance)[forced], True
    if force == "bipartite":
        for m, n in _greedy_pairs(free, distance):
            owner[n], positive[n] = m, True
    others = np.where(_at_least(iou.max(axis=0), negative_iou) | ~usable, -1, 0)
    return _assignment(owner, np.where(positive, labels[owner], others).astype(np.int32), iou)


def match_atss(
    grid: Any, boxes: Any, labels: Any, *, top_k: int = 9, force: str | None = "best"
) -> Assignment:
    """ATSS from all distances and IoUs. The grid needs `boxes`, `level_counts` and `img_shape`."""
    if _is_batch(labels):
        pairs = zip(boxes, labels, strict=True)
        images = [match_atss(grid, *image, top_k=top_k, force=force) for image in pairs]
        return Assignment(*map(np.stack, zip(*images, strict=True)))

    anchors, image = as_array(grid), np.array(grid.img_shape)
    iou, distance = _measure(boxes, anchors)
    labels, centres = np.append(np.asarray(labels, int), 0), centres_and_sizes(anchors)[0]
    levels = np.split(np.arange(len(anchors)), np.cumsum(grid.level_counts)[:-1])
    wanted = np.zeros_like(iou)
    for m, box in enumerate(as_array(boxes)):
        gap = np.hypot(*((centres - centres_and_sizes(box)[0]) * image).T) / image.max()
        near = np.concatenate([level[_nearest(gap[level], top_k)] for level in levels])
        threshold = iou[m, near].mean() + (iou[m, near].std(ddof=1) if len(near) > 1 else 0)
        depth = np.minimum(centres[near] - box[:2], box[2:] - centres[near]) * image
        chosen = near[_at_least(iou[m, near], threshold) & (depth > 0.01).all(axis=1)]
        wanted[m, chosen] = iou[m, chosen]

    owner, taken = _winners(wanted, distance), wanted.max(axis=0) > 0
    found = np.where(taken, labels[owner], 0).astype(np.int32)
    if force == "best":
        left_out = (labels > 0) & ~np.isin(np.arange(len(labels)), owner[taken])
        for m, n in _greedy_pairs(iou * left_out[:, None] * (found <= 0), distance):
            owner[n], found[n] = m, labels[m]
    return _assignment(owner, found, iou)


def _nearest(distance: np.ndarray, count: int) -> np.ndarray:
    """The places of the `count` lowest. Of those that tie for last, the first ones get in."""
    last = np.sort(distance)[:count][-1]
    return np.argsort(np.where(abs(distance - last) <= 1e-6, last, distance), kind="stable")[:count]


def encode_targets(
    assignment: Any, anchors: Any, boxes: Any, *, scaling: Sequence[float] = SCALING
) -> Targets:
    """The labels, and the deltas of the anchors that have an object."""
    objects, labels = np.asarray(assignment[0]), np.asarray(assignment[1])
    anchors = np.broadcast_to(as_array(anchors), (*objects.shape, 4))
    deltas = np.zeros(anchors.shape)
    for image in np.ndindex(objects.shape[:-1]):
        own, has = as_array(boxes[image[0]] if image else boxes), objects[image] >= 0
        wanted = own[objects[image][has]]
        deltas[image][has] = encode_boxes(wanted, anchors[image][has], scaling=scaling)
    return Targets(labels, deltas)


def assign_targets(
    anchors: Any, boxes: Any, labels: Any, *, scaling: Sequence[float] = SCALING, **rule: Any
) -> Targets:
    """`match_iou`, which takes the `rule`, and then `encode_targets`."""
    return encode_targets(
        match_iou(anchors, boxes, labels, **rule), anchors, boxes, scaling=scaling
    )


def sample_targets(
    targets: Any, draws: Any, *, count: int = 256, positive_fraction: float = 0.5
) -> Targets:
    """A balanced sample. NumPy lacks TensorFlow's generator, so it takes the draws `[..., N]`."""
    labels = np.array(targets[0])
    for row, own in zip(np.atleast_2d(labels), np.atleast_2d(draws), strict=True):
        order = np.argsort(-own, kind="stable")
        row[order[row[order] > 0][int(count * positive_fraction) :]] = -1
        row[order[row[order] == 0][count - (row > 0).sum() :]] = -1
    return Targets(labels, np.where(labels[..., None] > 0, targets[1], 0))
