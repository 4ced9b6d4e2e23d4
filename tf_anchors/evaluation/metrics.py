"""Average precision, as the VOC devkit and COCO define it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tf_anchors.evaluation.verdicts import (
    COCO_IOUS,
    COCO_SIZES,
    EXCUSED,
    HIT,
    DetectionTable,
    ObjectTable,
)


class Curve(NamedTuple):
    """How many objects a class has, and which of its R detections, by falling score, found one."""

    objects: int
    hits: np.ndarray  # [R] bool

    @property
    def precision(self) -> np.ndarray:
        """`[R]`, after each detection."""
        return self.hits.cumsum() / np.arange(1, len(self.hits) + 1)

    @property
    def recall(self) -> np.ndarray:
        """`[R]`, after each detection."""
        return self.hits.cumsum() / self.objects

    @property
    def ap_11_point(self) -> float:
        """VOC2007's measure."""
        return self.mean_precision(np.arange(11) / 10)

    @property
    def ap_all_points(self) -> float:
        """The measure of VOC2010 and later."""
        return float(self._envelope().sum() / self.objects)

    def mean_precision(self, recalls: np.ndarray) -> float:
        """The mean, over `recalls`, of the best precision at that recall or beyond."""
        envelope = self._envelope()
        reached = np.arange(1, len(envelope) + 1) / self.objects
        return float(np.append(envelope, 0)[reached.searchsorted(recalls)].mean())

    def _envelope(self) -> np.ndarray:
        """The best precision at each hit or after it. Only a hit can raise the precision."""
        ranks = np.flatnonzero(self.hits) + 1
        precision = np.arange(1, len(ranks) + 1) / ranks
        return np.maximum.accumulate(precision[::-1])[::-1]


def voc_curves(detections: DetectionTable, objects: ObjectTable) -> dict[int, Curve]:
    """The curve of each label that has objects which are neither difficult nor crowds."""
    totals, curves = np.bincount(objects.labels[objects.counted]), {}
    for label, rows in _by_class(detections, np.flatnonzero(totals)):
        outcome = detections.outcome[rows]
        curves[label] = Curve(int(totals[label]), outcome[outcome != EXCUSED] == HIT)
    return curves


def coco_tables(detections: DetectionTable, objects: ObjectTable) -> dict[int, np.ndarray]:
    """The AP of each label that has objects, by `COCO_SIZES` and `COCO_IOUS`.

    It is NaN for a size with no objects. COCO has no difficult flag, so those objects count.
    """
    recalls, tables = np.linspace(0, 1, 101), {}
    labels = np.unique(objects.labels[objects.coco_counted[:, 0]])
    for label, rows in _by_class(detections, labels):
        totals = objects.coco_counted[objects.labels == label].sum(axis=0)
        table = tables[label] = np.full((len(COCO_SIZES), len(COCO_IOUS)), np.nan)
        for size in np.flatnonzero(totals):
            hits = detections.coco_hits[rows, size]
            judged = hits | detections.coco_false_alarms[rows, size]
            for level in range(len(COCO_IOUS)):
                bit = 1 << level
                curve = Curve(totals[size], hits[judged & bit > 0] & bit > 0)
                table[size, level] = curve.mean_precision(recalls)
    return tables


def coco_figures(tables: list[np.ndarray]) -> dict[str, float | None]:
    """COCO's six means over some of `coco_tables`. A size with no objects gives None."""
    overall, small, medium, large = np.stack(tables, axis=1)  # each [classes, IoUs]
    parts = {"ap": overall, "ap50": overall[:, 0], "ap75": overall[:, 5]}
    parts |= {"ap_small": small, "ap_medium": medium, "ap_large": large}
    return {name: None if np.isnan(x).all() else float(np.nanmean(x)) for name, x in parts.items()}


def _by_class(detections: DetectionTable, labels: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each label with the rows of its detections, by falling score and then in the order given."""
    order = np.argsort(detections.labels, kind="stable").astype(np.uint32)
    wanted = labels.astype(detections.labels.dtype)
    bounds = detections.labels[order].searchsorted([wanted, wanted + 1])
    for label, start, end in zip(labels.tolist(), *bounds, strict=True):
        rows = order[start:end]
        yield label, rows[np.argsort(-detections.scores[rows], kind="stable")]
