"""The score threshold of best F1, and the mistakes that are left at it. Hits are VOC's."""

import numpy as np

from tf_anchors.evaluation.verdicts import FALSE_ALARM, HIT, DetectionTable, ObjectTable


def best_threshold(detections: DetectionTable, objects: ObjectTable, floor: float) -> float | None:
    """The threshold of best F1 over all classes together, or None if nothing is ever found.

    It lies halfway between the last score to keep and the next one down, or else `floor`, so that
    another runtime's rounding keeps the same detections.
    """
    hits = np.sort(detections.scores[detections.outcome == HIT])
    if not len(hits):
        return None
    false_alarms = np.sort(detections.scores[detections.outcome == FALSE_ALARM])
    cuts = np.unique(hits)[::-1]  # only a hit can raise F1
    right, wrong = (len(x) - x.searchsorted(cuts) for x in (hits, false_alarms))
    last = cuts[np.argmax(2 * right / (right + wrong + objects.counted.sum()))]
    below = detections.scores.max(where=detections.scores < last, initial=floor)
    return float(min((last + below) / 2, np.nextafter(last, np.float32(0))))


def confusion_matrix(
    detections: DetectionTable, objects: ObjectTable, threshold: float, classes: int
) -> np.ndarray:
    """Counts by true label and then detected label, with 0 for background.

    Each object that counts is in its row once, and each hit or false alarm in its column once.
    """
    found = objects.hit_score > threshold
    mistaken = np.where(objects.wrong_score > threshold, objects.wrong_label, 0)
    called = np.where(found, objects.labels, mistaken)
    matrix = np.zeros((classes + 1, classes + 1), int)
    np.add.at(matrix, (objects.labels[objects.counted], called[objects.counted]), 1)

    false_alarms = detections.labels[false_alarms_at(detections, threshold)]
    on_objects = mistaken[objects.counted & ~found]
    np.add.at(matrix[0], false_alarms, 1)
    np.subtract.at(matrix[0], on_objects[on_objects > 0], 1)
    return matrix


def misses_at(objects: ObjectTable, threshold: float) -> np.ndarray:
    """Marks the objects that count and are not found."""
    return objects.counted & (objects.hit_score <= threshold)


def false_alarms_at(detections: DetectionTable, threshold: float) -> np.ndarray:
    """Marks the detections that pass and are wrong."""
    return (detections.outcome == FALSE_ALARM) & (detections.scores > threshold)
