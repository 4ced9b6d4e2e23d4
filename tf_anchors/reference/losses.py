"""The losses, written as their papers state them. Mining uses a full sort."""

from typing import Any, NamedTuple

import numpy as np

from .boxes import as_array, centres_and_sizes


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


def focal_loss(
    logits: Any,
    labels: Any,
    *,
    alpha: float | None = 0.25,
    gamma: float = 2.0,
    quality: Any = None,
) -> float:
    """A scalar from `[..., N, C]` logits, with no background column, and `[..., N]` labels."""
    logits, labels = np.asarray(logits, float), np.asarray(labels)
    own = labels[..., None] == np.arange(1, logits.shape[-1] + 1)
    target = own * (1.0 if quality is None else np.asarray(quality, float)[..., None])
    log_yes, log_no = -np.logaddexp(0, -logits), -np.logaddexp(0, logits)
    entropy = -target * log_yes - (1 - target) * log_no
    weight = 1 if alpha is None else np.where(own, alpha, 1 - alpha)
    terms = weight * abs(target - np.exp(log_yes)) ** gamma * entropy
    return terms[labels >= 0].sum() / max(1, (labels > 0).sum())


def giou_loss(a: Any, b: Any) -> np.ndarray:
    """`[...]` from two of `[..., 4]`."""
    a, b = np.broadcast_arrays(as_array(a), as_array(b))
    low, high = np.minimum(a, b), np.maximum(a, b)
    shared = (low[..., 2:] - high[..., :2]).clip(min=0).prod(-1)
    hull = (high[..., 2:] - low[..., :2]).prod(-1)
    union = centres_and_sizes(a)[1].prod(-1) + centres_and_sizes(b)[1].prod(-1) - shared
    return 1 - shared / np.maximum(union, 1e-12) + (hull - union) / np.maximum(hull, 1e-12)


def rpn_log_scores(logits: Any) -> np.ndarray:
    """`[..., 2]`, background first. One column stands for two of which the first is 0."""
    logits = np.asarray(logits, float)
    if logits.shape[-1] == 1:
        logits = np.concatenate([np.zeros_like(logits), logits], axis=-1)
    return log_softmax(logits)


def rpn_loss(logits: Any, deltas: Any, targets: Any, *, beta: float = 1 / 9) -> Losses:
    """Two scalars from `[..., N, 1]` or `[..., N, 2]` logits and `[..., N, 4]` deltas."""
    log_scores, labels = rpn_log_scores(logits), np.asarray(targets[0])
    entropy = -log_scores[labels > 0][:, 1].sum() - log_scores[labels == 0][:, 0].sum()
    errors = abs(np.subtract(deltas, targets[1], dtype=float))[labels > 0]
    near, far = errors[errors < beta], errors[errors >= beta]
    smooth_l1 = (near**2 / (2 * beta)).sum() + (far - beta / 2).sum()
    sampled = max(1, (labels >= 0).sum())
    return Losses(entropy / sampled, smooth_l1 / sampled)
