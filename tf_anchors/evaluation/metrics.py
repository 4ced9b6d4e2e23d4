"""Average precision, as the VOC devkit and COCO define it. Boxes here are in pixels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tf_anchors.extras import optional
from tf_anchors.reference import pairwise_iou


class Scored(NamedTuple):
    """One image's objects and detections."""

    boxes: np.ndarray  # [M, 4]
    labels: np.ndarray  # [M]
    difficult: np.ndarray  # [M]
    crowd: np.ndarray  # [M]
    found_boxes: np.ndarray  # [K, 4]
    found_labels: np.ndarray  # [K]
    scores: np.ndarray  # [K]


class Curve(NamedTuple):
    """One class's precision and recall after each of its R detections, by falling score."""

    objects: int
    precision: np.ndarray  # [R]
    recall: np.ndarray  # [R]

    @property
    def _envelope(self) -> np.ndarray:
        return np.maximum.accumulate(np.append(self.precision, 0)[::-1])[::-1]

    @property
    def ap_11_point(self) -> float:
        """VOC2007's measure."""
        return float(self._envelope[self.recall.searchsorted(np.arange(11) / 10)].mean())

    @property
    def ap_all_points(self) -> float:
        """The measure of VOC2010 and later."""
        return float(self._envelope[:-1] @ np.diff(self.recall, prepend=0))


def voc_curves(images: Sequence[Scored], iou_threshold: float = 0.5) -> dict[int, Curve]:
    """The curve of each label that has objects.

    As in the devkit, corners are inclusive pixels, and a detection is judged by the object that
    it overlaps most: a hit if it is the first there, and left out if that object is difficult.
    Crowds count as difficult.
    """
    hit, counted = map(
        np.concatenate, zip(*(_judge(x, iou_threshold) for x in images), strict=True)
    )
    scores = np.concatenate([x.scores for x in images])[counted]
    labels = np.concatenate([x.found_labels for x in images])[counted]
    order = np.lexsort([-scores, labels])
    hit, labels = hit[counted][order], labels[order]
    wanted = np.concatenate([x.labels[~(x.difficult | x.crowd)] for x in images])
    curves = {}
    for label, objects in zip(*np.unique(wanted, return_counts=True), strict=True):
        hits = hit[slice(*labels.searchsorted([label, label + 1]))].cumsum()
        curves[int(label)] = Curve(int(objects), hits / np.arange(1, len(hits) + 1), hits / objects)
    return curves


def _judge(image: Scored, threshold: float) -> tuple[np.ndarray, np.ndarray]:
    """For each detection, whether it is a hit, and whether it counts."""
    hit = np.zeros(len(image.scores), bool)
    if not len(image.labels):
        return hit, ~hit
    inclusive = np.array([0, 0, 1, 1])
    overlap = pairwise_iou(image.found_boxes + inclusive, image.boxes + inclusive)
    overlap *= image.found_labels[:, None] == image.labels
    owner, close = overlap.argmax(axis=1), overlap.max(axis=1) >= threshold
    order = np.argsort(-image.scores, kind="stable")
    order = order[close[order]]
    hit[order[np.unique(owner[order], return_index=True)[1]]] = True
    return hit, ~(close & (image.difficult | image.crowd)[owner])


def coco_ap(images: Sequence[Scored]) -> dict[str, float]:
    """`ap`, `ap50` and `ap75` from faster-coco-eval. COCO has no difficult flag, so all count."""
    library = optional("faster_coco_eval", "train")

    def entries(boxes: np.ndarray, labels: np.ndarray, **more: np.ndarray) -> list[dict]:
        sides = (boxes[:, 2:] - boxes[:, :2]).round(9)  # as a COCO file would state them
        columns = {"bbox": np.hstack([boxes[:, 1::-1], sides[:, ::-1]]), "area": sides.prod(1)}
        columns |= {"category_id": labels, **more}
        rows = zip(*(column.tolist() for column in columns.values()), strict=True)
        return [dict(zip(columns, row, strict=True)) for row in rows]

    def index(per_image: list[list[dict]]) -> object:
        rows = [row | {"image_id": k} for k, rows in enumerate(per_image) for row in rows]
        for number, row in enumerate(rows, 1):
            row["id"] = number
        return library.COCO(header | {"annotations": rows}, use_deepcopy=False)

    classes = np.unique(np.concatenate([x.labels for x in images])).tolist()
    header = {
        "images": [{"id": k} for k in range(len(images))],
        "categories": [{"id": label} for label in classes],
    }
    truth = index([entries(x.boxes, x.labels, iscrowd=x.crowd.astype(int)) for x in images])
    found = index([entries(x.found_boxes, x.found_labels, score=x.scores) for x in images])
    evaluation = library.COCOeval_faster(truth, found, "bbox", print_function=lambda *_: None)
    evaluation.params.areaRng, evaluation.params.areaRngLbl = [[0, 1e18]], ["all"]
    evaluation.params.maxDets = [100]
    evaluation.evaluate()
    evaluation.accumulate()
    precision = evaluation.eval["precision"][..., 0, -1]  # [IoU 0.5 to 0.95, recall, class]
    precision = precision[..., precision[0, 0] >= 0]
    parts = {"ap": precision, "ap50": precision[0], "ap75": precision[5]}
    return {name: float(part.mean()) for name, part in parts.items()}
