"""The loss of a head whose scores say how well its boxes fit."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .boxes import SCALING, decode_boxes, pairwise_iou
from .losses import Losses, focal_loss, giou_loss


def quality_loss(
    logits: Any,
    deltas: Any,
    targets: Any,
    *,
    localization_weight: float = 2.0,
    scaling: Sequence[float] = SCALING,
    anchors: Any = (0.2, 0.1, 0.5, 0.9),
) -> Losses:
    """Decodes against `anchors`, to show that they make no difference."""
    labels = np.asarray(targets[0])
    predicted = decode_boxes(deltas, anchors, scaling=scaling)[labels > 0]
    wanted = decode_boxes(targets[1], anchors, scaling=scaling)[labels > 0]
    ious = np.diagonal(pairwise_iou(predicted, wanted))
    quality = np.zeros(labels.shape)
    quality[labels > 0] = ious
    localization = np.sum(ious * giou_loss(predicted, wanted)) / max(ious.sum(), 1)
    classification = focal_loss(logits, labels, alpha=None, quality=quality)
    return Losses(classification, localization_weight * localization)
