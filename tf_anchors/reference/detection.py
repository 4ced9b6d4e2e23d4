"""Greedy non-maximum suppression, one candidate at a time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .boxes import SCALING, as_array, decode_boxes, pairwise_iou
from .losses import log_softmax, rpn_log_scores


class Detections(NamedTuple):
    """`boxes [B, K, 4]`, `scores [B, K]`, `labels [B, K]` and `count [B]`."""

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    count: np.ndarray  # type: ignore[assignment]


def detect(
    logits: Any,
    deltas: Any,
    anchors: Any,
    *,
    score_threshold: float = 0.01,
    iou_threshold: float = 0.45,
    max_detections: int = 200,
    activation: str = "softmax",
    class_agnostic: bool = False,
    scaling: Sequence[float] = SCALING,
) -> Detections:
    """Detections from `[B, N, C]` or `[N, C]` logits."""
    with np.errstate(all="ignore"):
        scores = _class_scores(logits, activation)
        # From here there is a box per class: [..., N, classes, 4].
        deltas, classes = as_array(deltas), scores.shape[-1]
        deltas = deltas[..., -classes:, :] if deltas.ndim > scores.ndim else deltas[..., None, :]
        boxes = decode_boxes(deltas, as_array(anchors)[..., None, :], scaling=scaling)
    # Scores are returned as float32, so those that are equal as float32 tie.
    scores = np.nan_to_num(scores.astype(np.float32))
    if class_agnostic:
        scores = scores * (np.arange(classes) == scores.argmax(axis=-1, keepdims=True))
    wanted = (scores > np.float32(score_threshold)) & (_sides_in_image(boxes).min(axis=-1) > 0)
    return _suppress(scores * wanted, boxes, iou_threshold, max_detections, class_agnostic)


def decode_heads(
    logits: Any,
    deltas: Any,
    anchors: Any,
    *,
    activation: str = "softmax",
    scaling: Sequence[float] = SCALING,
) -> tuple[np.ndarray, np.ndarray]:
    """Boxes `[..., N, 4]` and scores `[..., N, classes]`."""
    return decode_boxes(deltas, anchors, scaling=scaling), _class_scores(logits, activation)


def propose(
    logits: Any,
    deltas: Any,
    grid: Any,
    *,
    pre_nms: int = 6000,
    post_nms: int = 300,
    iou_threshold: float = 0.7,
    min_size: float = 16,
    scaling: Sequence[float] = (1, 1, 1, 1),
) -> Detections:
    """Proposals from `[..., N, 1]` or `[..., N, 2]` logits."""
    with np.errstate(all="ignore"):
        scores = np.nan_to_num(np.exp(rpn_log_scores(logits)[..., 1]).astype(np.float32))
        boxes = decode_boxes(deltas, grid, scaling=scaling)
    rank = np.argsort(-scores, kind="stable").argsort()
    shorter = (_sides_in_image(boxes) * np.asarray(grid.img_shape)).min(axis=-1)
    scores = scores * ((rank < pre_nms) & (shorter > max(min_size - 1e-3, 0)))
    boxes = boxes.clip(0, 1)
    return _suppress(scores[..., None], boxes[..., None, :], iou_threshold, post_nms, False)


def _class_scores(logits: Any, activation: str) -> np.ndarray:
    if activation == "softmax":
        return np.exp(log_softmax(logits))[..., 1:]
    return np.exp(-np.logaddexp(0, -np.asarray(logits, float)))


def _sides_in_image(boxes: np.ndarray) -> np.ndarray:
    """`[..., 2]`, as the float32 results will have them. A broken box has none."""
    sound = np.abs(boxes).sum(axis=-1, keepdims=True) < 1e18
    inside = np.where(sound, boxes, 0).clip(0, 1).astype(np.float32)
    return inside[..., 2:] - inside[..., :2]


def _suppress(
    scores: np.ndarray, boxes: np.ndarray, threshold: float, keep: int, class_agnostic: bool
) -> Detections:
    """From `[..., N, classes]` scores (0: no candidate) and `[..., N, classes or 1, 4]` boxes."""
    if scores.ndim == 3:
        rule = threshold, keep, class_agnostic
        images = [_suppress(s, b, *rule) for s, b in zip(scores, boxes, strict=True)]
        return Detections(*map(np.stack, zip(*images, strict=True)))
    anchors, columns = np.nonzero(scores)
    boxes = np.broadcast_to(boxes, (*scores.shape, 4))[anchors, columns]
    scores = scores[anchors, columns]
    found = np.zeros((keep, 4)), np.zeros(keep), np.zeros(keep, np.int32)
    count = 0
    while count < keep and scores.any():
        best = scores.argmax()
        found[0][count] = boxes[best].clip(0, 1)
        found[1][count], found[2][count] = scores[best], columns[best] + 1
        count += 1
        rivals = np.flatnonzero(class_agnostic | (columns == columns[best]))
        scores[rivals[pairwise_iou(boxes[best][None], boxes[rivals])[0] > threshold]] = 0
        scores[best] = 0
    return Detections(*found, np.array(count, np.int32))
