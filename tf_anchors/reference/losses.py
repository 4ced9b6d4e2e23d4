"""The multibox loss and its gradients, with a full sort."""

from typing import Any, NamedTuple

import numpy as np


class Losses(NamedTuple):
    """The two terms of the loss."""

    classification: float
    localization: float


def log_softmax(logits: Any) -> np.ndarray:
    """Over the last axis."""
    logits = np.asarray(logits, float)
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def _terms(
    logits: Any, deltas: Any, targets: Any, negative_ratio: float, label_smoothing: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """Log scores, wanted scores (zeros on unused rows), the positives' errors, and the divisor."""
    log_scores, labels = log_softmax(logits), np.asarray(targets[0])
    used = labels > 0
    rows = map(np.atleast_2d, (used, labels, log_scores[..., 0]))
    for chosen, label, background in zip(*rows, strict=True):
        order = np.argsort(background, kind="stable")
        quota = int(negative_ratio * max(1, chosen.sum()) + 1e-9)
        chosen[order[label[order] == 0][:quota]] = True
    classes = log_scores.shape[-1]
    wanted = (labels[..., None] == np.arange(classes)) * (1 - label_smoothing)
    wanted = (wanted + label_smoothing / classes) * used[..., None]
    errors = np.where(labels[..., None] > 0, np.subtract(deltas, targets[1], dtype=float), 0)
    return log_scores, wanted, errors, max(1, int((labels > 0).sum()))


def multibox_loss(
    logits: Any,
    deltas: Any,
    targets: Any,
    *,
    negative_ratio: float = 3.0,
    label_smoothing: float = 0.0,
    localization_weight: float = 1.0,
) -> Losses:
    """Two scalars from `[..., N, C]` logits and `[..., N, 4]` deltas."""
    scores, wanted, errors, count = _terms(logits, deltas, targets, negative_ratio, label_smoothing)
    smooth_l1 = np.where(abs(errors) < 1, errors**2 / 2, abs(errors) - 0.5).sum()
    return Losses(-(wanted * scores).sum() / count, localization_weight * smooth_l1 / count)


def multibox_loss_gradients(
    logits: Any,
    deltas: Any,
    targets: Any,
    *,
    negative_ratio: float = 3.0,
    label_smoothing: float = 0.0,
    localization_weight: float = 1.0,
) -> tuple[np.ndarray, np.ndarray]:
    """The gradients of the summed losses, shaped like `logits` and `deltas`."""
    scores, wanted, errors, count = _terms(logits, deltas, targets, negative_ratio, label_smoothing)
    by_logit = np.exp(scores) * wanted.sum(axis=-1, keepdims=True) - wanted
    return by_logit / count, localization_weight * errors.clip(-1, 1) / count
