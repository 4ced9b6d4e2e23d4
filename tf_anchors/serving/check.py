"""Checks that an export detects what its source does.

The two lists of detections cannot simply be compared: rounding may swap two near-equal scores or
tip an overlap across the threshold, and then another box survives. So each detection is traced to
the source's anchor that gives it, and the export's list must be one that suppression could have
made from the source's own boxes and scores, give or take the tolerance.
"""

import logging
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from tf_anchors.serving import host
from tf_anchors.serving.formats import NmsOptions
from tf_anchors.serving.overlap import iou
from tf_anchors.serving.runners import Found, Runner

_log = logging.getLogger(__name__)


class Tolerance(NamedTuple):
    """How far an export may stray."""

    score: float
    """Or half the score, if that is less."""
    box: float
    """For each edge, as a share of the box's side."""
    iou: float
    """Around the threshold of suppression."""


FLOAT32 = Tolerance(score=1e-3, box=1e-2, iou=1e-2)
INT8 = Tolerance(score=0.25, box=0.2, iou=0.2)


class _Traced(NamedTuple):
    """Detections, with what the source says of each."""

    found: Found
    known: np.ndarray  # [K] bool: whether some anchor gives that box and score
    boxes: np.ndarray  # [K, 4]: that anchor's, before clipping
    unique: np.ndarray  # [K] bool: whether no other does. Boxes that differ may clip to one.


def check(
    source: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]],
    written: Runner,
    images: Iterable[np.ndarray],
    options: NmsOptions,
    tolerance: Tolerance,
    confident: float,
) -> int:
    """Returns how many of the source's detections were compared.

    Args:
        source: Gives an image's `[N, 4]` boxes and `[N, C]` scores before suppression.
        written: The export.
        images: Each uint8 `[H, W, 3]`.
        options: Those of the export.
        tolerance: How far it may stray.
        confident: Every detection of either model that scores above this must agree.

    Raises:
        ValueError: If one does not.
    """
    compared, faults = 0, np.zeros(3, int)
    for image in images:
        boxes, scores = source(image)
        kept = host.suppress(boxes, scores, options)
        expected = _trace(Found(*kept, len(kept[1])).above(confident), boxes, scores, tolerance)
        actual = _trace(written(image), boxes, scores, tolerance)
        counts = ~(actual.found.scores <= confident)  # a NaN counts
        faults += [
            _lost(expected, actual, options, tolerance).sum(),
            (counts & ~actual.known).sum(),
            (counts & _unsuppressed(actual, options, tolerance)).sum(),
        ]
        compared += expected.found.count
    if faults.any():
        raise ValueError(
            f"The exported model does not agree with its source, so it was not kept. Of the "
            f"source's {compared} detections it lacks {faults[0]}, and of its own, {faults[1]} are "
            f"not the source's and {faults[2]} should have been suppressed."
            + " Calibrate on more typical --images, or leave out --int8."
            * (tolerance is INT8)
        )
    if not compared:
        _log.warning("The check saw no detections. Give images that have some (--images).")
    return compared


def _allowed(scores: np.ndarray, tolerance: Tolerance) -> np.ndarray:
    return np.minimum(tolerance.score, scores / 2)


def _trace(found: Found, boxes: np.ndarray, scores: np.ndarray, tolerance: Tolerance) -> _Traced:
    clipped = boxes.clip(0, 1)
    reach = tolerance.box * np.tile(boxes[:, 2:] - boxes[:, :2], 2) + 1e-5
    known, anchors = np.zeros(found.count, bool), np.zeros(found.count, int)
    unique = np.zeros(found.count, bool)
    for k, (box, score, label) in enumerate(zip(*found[:3], strict=True)):
        if 1 <= label <= scores.shape[1]:
            own = scores[:, label - 1]
            score_error = abs(own - score) / _allowed(np.maximum(own, score), tolerance)
            errors = np.maximum((abs(clipped - box) / reach).max(axis=1), score_error)
            anchors[k] = np.nan_to_num(errors, nan=np.inf).argmin()
            known[k] = errors[anchors[k]] <= 1
            unique[k] = (errors <= 1).sum() == 1
    return _Traced(found, known, boxes[anchors], unique)


def _lost(
    expected: _Traced, actual: _Traced, options: NmsOptions, tolerance: Tolerance
) -> np.ndarray:
    """The source's detections that the export neither has, nor may have suppressed or cut off."""
    least = expected.found.scores - _allowed(expected.found.scores, tolerance)
    traced, bar = _overlaps(expected, actual, options), options.iou_threshold - tolerance.iou
    # Where several anchors clip to one box, the trace may have found another. Clipped boxes tell.
    unsure = ~(expected.unique[:, None] & actual.unique) & (traced >= 0)
    clipped = iou(expected.found.boxes[:, None], actual.found.boxes)
    near = (traced > bar) | (unsure & (clipped > bar))
    explained = (near & actual.known & (actual.found.scores >= least[:, None])).any(axis=1)
    full = actual.found.count == options.max_detections
    cut = actual.found.scores[-1] if full else options.score_threshold
    return ~(explained | (least <= cut))


def _unsuppressed(actual: _Traced, options: NmsOptions, tolerance: Tolerance) -> np.ndarray:
    """The export's detections that overlap an earlier one too much."""
    boxes, traced = actual.found.boxes, _overlaps(actual, actual, options)
    close = (traced >= 0) & (iou(boxes[:, None], boxes) > options.iou_threshold + FLOAT32.iou)
    # Suppression saw the boxes before clipping, which only the source can show.
    whole = (boxes.min(axis=1) > 0) & (boxes.max(axis=1) < 1)
    sure = whole | actual.unique
    in_source = sure[:, None] & sure & (traced > options.iou_threshold + tolerance.iou)
    close &= (whole[:, None] & whole) | in_source
    return np.tril(close & actual.known, -1).any(axis=1) & actual.known


def _overlaps(a: _Traced, b: _Traced, options: NmsOptions) -> np.ndarray:
    """The IoU of each pair that competes, and -1 for the rest."""
    rivals = (a.found.labels[:, None] == b.found.labels) | options.class_agnostic
    return np.where(rivals, iou(a.boxes[:, None], b.boxes), -1)
