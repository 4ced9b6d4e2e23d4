"""Scores a detector on labelled images."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tf_anchors.data.records import Dataset, Record
from tf_anchors.evaluation.metrics import Curve, Scored, coco_ap, voc_curves
from tf_anchors.progress import progress_bar
from tf_anchors.serving.runners import Runner, as_runner


@dataclass(frozen=True)
class Evaluation:
    """Average precision. Means leave out the classes in `absent`, which have no objects."""

    images: int
    ap: float
    """COCO's mean over IoUs from 0.5 to 0.95."""
    ap50: float
    ap75: float
    curves: dict[str, Curve]
    """VOC's precision and recall at IoU 0.5, by class."""
    absent: list[str]

    def as_dict(self) -> dict[str, Any]:
        """The figures as plain values, with VOC's two measures for each class and their means."""
        classes = {
            name: {
                "objects": x.objects,
                "ap_11_point": x.ap_11_point,
                "ap_all_points": x.ap_all_points,
            }
            for name, x in self.curves.items()
        }
        means = {
            f"voc_{measure}": float(np.mean([row[measure] for row in classes.values()]))
            for measure in ("ap_11_point", "ap_all_points")
        }
        coco = {"ap": self.ap, "ap50": self.ap50, "ap75": self.ap75}
        return {"images": self.images, **coco, **means, "classes": classes, "absent": self.absent}


def evaluate(model: Any, data: Dataset, *, progress: bool = False) -> Evaluation:
    """Runs a model on each image, and measures VOC and COCO average precision.

    Args:
        model: An `SSDNet`, a `Runner`, or the path of an exported model.
        data: Its classes are matched to the model's by name.
        progress: Whether to show a progress bar.
    """
    detector = as_runner(model)
    data = data.with_classes(detector.class_names)
    if all((record.difficult | record.crowd).all() for record in data.records):
        raise ValueError("The data has no objects of the model's classes to score against.")
    records = progress_bar(data.records, shown=progress, desc="evaluate", leave=False)
    images = [_score(detector, record) for record in records]
    names = detector.class_names
    curves = {names[label - 1]: curve for label, curve in voc_curves(images).items()}
    absent = [name for name in names if name not in curves]
    return Evaluation(len(images), curves=curves, absent=absent, **coco_ap(images))


def _score(detector: Runner, record: Record) -> Scored:
    pixels = record.load()
    found, size = detector(pixels), record.size or pixels.shape[:2]
    truth = record.pixel_boxes(size), record.labels, record.difficult, record.crowd
    return Scored(*truth, found.boxes * np.tile(size, 2), found.labels, found.scores)
