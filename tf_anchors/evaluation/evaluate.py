"""Scores a detector on labelled images."""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np

from tf_anchors.data.records import Dataset, Record
from tf_anchors.evaluation import mistakes
from tf_anchors.evaluation.metrics import Curve, coco_figures, coco_tables, voc_curves
from tf_anchors.evaluation.verdicts import DetectionTable, ObjectTable, Scored, judge
from tf_anchors.progress import progress_bar
from tf_anchors.serving.formats import SCORE_FLOOR
from tf_anchors.serving.overlap import area
from tf_anchors.serving.prefetch import prefetched
from tf_anchors.serving.runners import Model, Runner, as_runner

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation:
    """How well a detector does. Means of AP leave out the classes that have no objects."""

    images: int
    class_names: list[str]
    ap: float
    """COCO's mean over IoUs from 0.5 to 0.95."""
    ap50: float
    ap75: float
    ap_small: float | None
    """`ap` on objects of up to 32 x 32 pixels, or None if there are none."""
    ap_medium: float | None
    ap_large: float | None
    """From 96 x 96 pixels."""
    class_ap: dict[str, dict[str, float | None]]
    """Those six figures by class."""
    curves: dict[str, Curve]
    """VOC's precision and recall at IoU 0.5, by class."""
    score_floor: float
    """The model gave no score at or under this, so the curves end there."""
    best_threshold: float | None
    """The score threshold of best F1. If nothing is found it is None, and the floor stands in."""
    confusion: np.ndarray
    """`[C + 1, C + 1]` counts at that threshold, by true, then detected label. 0 is background."""
    misses: np.ndarray
    """`[images]` counts at that threshold."""
    false_alarms: np.ndarray

    @property
    def absent(self) -> list[str]:
        """The model's classes that have no objects."""
        return [name for name in self.class_names if name not in self.curves]

    @property
    def precision(self) -> float:
        """The share of the detections above `best_threshold` that are right."""
        return _share(self.confusion.trace(), self.confusion[:, 1:].sum())

    @property
    def recall(self) -> float:
        """The share of the objects that are found above `best_threshold`."""
        return _share(self.confusion.trace(), self.confusion[1:].sum())

    @property
    def f1(self) -> float:
        """The harmonic mean of `precision` and `recall`."""
        return _share(2 * self.precision * self.recall, self.precision + self.recall)

    def worst_images(self, most: int) -> list[int]:
        """The indices of the images with most misses and false alarms, and none without any."""
        errors = self.misses + self.false_alarms
        return [int(k) for k in np.argsort(-errors, kind="stable")[:most] if errors[k]]

    def as_dict(self) -> dict[str, Any]:
        """The figures as plain values, as `tf-anchors evaluate --json` prints them."""
        classes = {
            name: self._class_figures(name, label)
            for label, name in enumerate(self.class_names, 1)
            if name in self.curves
        }
        coco = ("ap", "ap50", "ap75", "ap_small", "ap_medium", "ap_large")
        at_threshold = ("score_floor", "best_threshold", "precision", "recall", "f1")
        report = {name: getattr(self, name) for name in ("images", *coco, *at_threshold)}
        for measure in ("ap_11_point", "ap_all_points"):
            report[f"voc_{measure}"] = float(np.mean([row[measure] for row in classes.values()]))
        report |= {"classes": classes, "absent": self.absent, "class_names": self.class_names}
        return report | {"confusion": self.confusion.tolist()}

    def _class_figures(self, name: str, label: int) -> dict[str, Any]:
        curve, hits = self.curves[name], self.confusion[label, label]
        return {
            "objects": curve.objects,
            "ap_11_point": curve.ap_11_point,
            "ap_all_points": curve.ap_all_points,
            **self.class_ap[name],
            "precision": _share(hits, self.confusion[:, label].sum()),
            "recall": _share(hits, curve.objects),
        }


def evaluate(model: Model, data: Dataset, *, progress: bool = False) -> Evaluation:
    """Runs a model on each image, and measures its average precision and its mistakes.

    Args:
        model: A `Detector`, the path of a `.keras` file or an export, or a loaded `Runner`.
        data: Its classes are matched to the model's by name.
        progress: Whether to show a progress bar.
    """
    detector = as_runner(model)
    data = data.with_classes(detector.class_names)
    if not any((~(x.difficult | x.crowd) & (x.labels > 0)).any() for x in data.records):
        raise ValueError("The data has no objects of the model's classes to score against.")
    images = prefetched(Record.load, data.records)
    if progress:
        total = len(data.records)
        images = progress_bar(images, shown=True, total=total, desc="evaluate", leave=False)
    tables = judge(score_image(detector, record, pixels.result()) for record, pixels in images)
    result = _summarise(*tables, detector, len(data.records))
    _warn_if_cut(*tables, detector)
    return result


def score_image(detector: Runner, record: Record, pixels: np.ndarray) -> Scored:
    """A record's objects beside what is detected in its pixels, at the size that it states."""
    found, size = detector(pixels, name=record.name), record.size or pixels.shape[:2]
    boxes, order = record.pixel_boxes(size), np.argsort(-found.scores, kind="stable")
    return Scored(
        boxes,
        record.labels,
        record.difficult,
        record.crowd,
        area(boxes) if record.areas is None else record.areas,
        found.boxes[order] * np.array([*size, *size], float),
        found.labels[order],
        found.scores[order],
    )


def _summarise(
    detections: DetectionTable, objects: ObjectTable, detector: Runner, images: int
) -> Evaluation:
    names, floor = list(detector.class_names), detector.score_threshold or 0.0
    tables = coco_tables(detections, objects)
    best = mistakes.best_threshold(detections, objects, floor)
    threshold = floor if best is None else best
    missed = objects.image[mistakes.misses_at(objects, threshold)]
    false_alarms = detections.image[mistakes.false_alarms_at(detections, threshold)]
    means: dict[str, Any] = coco_figures(list(tables.values()))
    return Evaluation(
        images,
        names,
        **means,
        class_ap={names[label - 1]: coco_figures([x]) for label, x in tables.items()},
        curves={names[label - 1]: x for label, x in voc_curves(detections, objects).items()},
        score_floor=floor,
        best_threshold=best,
        confusion=mistakes.confusion_matrix(detections, objects, threshold, len(names)),
        misses=np.bincount(missed, minlength=images),
        false_alarms=np.bincount(false_alarms, minlength=images),
    )


def _warn_if_cut(detections: DetectionTable, objects: ObjectTable, detector: Runner) -> None:
    """Says so if the model's own threshold may hide objects that it would have found."""
    unfound, floor = mistakes.misses_at(objects, 0).sum(), detector.score_threshold
    if floor is None:  # the model does not say, so its scores must
        lowest = detections.scores.min(initial=1)
        cut, cause = lowest > 5 * SCORE_FLOOR, f"No score is under {lowest:.2f}, so the model seems"
        cause += " to have a score threshold built in"
    else:
        cut, cause = floor > SCORE_FLOOR, f"The model has a score threshold of {floor:g} built in"
    if cut and unfound:
        _log.warning(
            "%s. That cuts the precision-recall curve with %d objects not found, and lowers AP. "
            "For the whole curve, evaluate the .keras model or export with --score-threshold %g.",
            *(cause, unfound, SCORE_FLOOR),
        )


def _share(part: float, whole: float) -> float:
    return float(part / whole) if whole else 0.0
