"""What an export without suppression leaves to its caller, in NumPy: the resize, and the NMS."""

import numpy as np

from tf_anchors.serving.formats import NmsOptions
from tf_anchors.serving.overlap import area, iou

_TILE = 256


def resize(image: np.ndarray, shape: list[int], half_pixel_centres: bool) -> np.ndarray:
    """TensorFlow's bilinear resize of uint8 `[H, W, 3]`, rounded to uint8."""
    for axis, size in enumerate(shape):
        length, offset = image.shape[axis], 0.5 * half_pixel_centres
        places = ((np.arange(size) + offset) * (length / size) - offset).clip(0, length - 1)
        before = places.astype(int)
        low, high = (image.take(before + step, axis, mode="clip") for step in (0, 1))
        share = (places - before).astype(np.float32).reshape(-1, *[1] * (2 - axis))
        image = low * (1 - share) + high * share
    return image.round().astype(np.uint8)


def suppress(
    boxes: np.ndarray, scores: np.ndarray, options: NmsOptions
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rule of `detect`, on one image's `[N, 4]` boxes and `[N, C]` scores.

    Returns:
        The boxes, scores and labels that are kept, by falling score.
    """
    usable = np.isfinite(boxes).all(axis=1) & (area(boxes.clip(0, 1)) > 0)
    wanted = (scores > np.float32(options.score_threshold)) & usable[:, None]
    if options.class_agnostic:
        wanted &= np.arange(scores.shape[1]) == scores.argmax(axis=1, keepdims=True)
    anchors, columns = wanted.nonzero()
    scores = scores[anchors, columns]
    groups = np.zeros_like(columns) if options.class_agnostic else columns

    def beats(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
        overlap = iou(boxes[anchors[rows], None], boxes[anchors[others]])
        return (overlap > options.iou_threshold) & (groups[rows, None] == groups[others])

    order, kept = np.argsort(-scores, kind="stable"), np.zeros(0, int)
    for start in range(0, len(order), _TILE):
        tile = order[start : start + _TILE]
        tile = tile[~beats(kept, tile).any(axis=0)]
        beaten, alive = np.triu(beats(tile, tile), 1), np.ones(len(tile), bool)
        for row in np.flatnonzero(beaten.any(axis=1)):
            if alive[row]:
                alive &= ~beaten[row]
        kept = np.append(kept, tile[alive])[: options.max_detections]
        if len(kept) == options.max_detections:
            break
    return boxes[anchors[kept]].clip(0, 1), scores[kept], columns[kept] + 1
