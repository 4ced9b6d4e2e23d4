"""Greedy non-maximum suppression, one candidate at a time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .boxes import SCALING, decode_boxes, pairwise_iou
from .losses import log_softmax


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
        if activation == "softmax":
            scores = np.exp(log_softmax(logits))[..., 1:]
        else:
            scores = 1 / (1 + np.exp(-np.asarray(logits, float)))
        boxes = decode_boxes(deltas, anchors, scaling=scaling)
    # Scores are returned as float32, so those that are equal as float32 tie.
    scores = scores.astype(np.float32)
    sound = np.abs(boxes).sum(axis=-1, keepdims=True) < 1e18
    scores = np.where((scores > np.array(score_threshold, np.float32)) & sound, scores, 0)
    rule = iou_threshold, max_detections, class_agnostic
    if scores.ndim == 2:
        return _one_image(scores, boxes, *rule)
    images = [_one_image(s, b, *rule) for s, b in zip(scores, boxes, strict=True)]
    return Detections(*map(np.stack, zip(*images, strict=True)))


def _one_image(
    scores: np.ndarray, boxes: np.ndarray, threshold: float, keep: int, class_agnostic: bool
) -> Detections:
    found = np.zeros((keep, 4)), np.zeros(keep), np.zeros(keep, np.int32)
    count = 0
    while count < keep and scores.any():
        anchor, column = np.unravel_index(scores.argmax(), scores.shape)
        found[0][count] = boxes[anchor].clip(0, 1)
        found[1][count], found[2][count] = scores[anchor, column], column + 1
        count += 1
        with np.errstate(all="ignore"):
            beaten = pairwise_iou(boxes[anchor][None], boxes)[0] > threshold
        beaten[anchor] = True
        scores[beaten, slice(None) if class_agnostic else column] = 0
    return Detections(*found, np.array(count, np.int32))
