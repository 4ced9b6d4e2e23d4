"""RetinaNet's focal loss, and its form with a quality target."""

from collections.abc import Callable

import tensorflow as tf

from tf_anchors.compiling import fused
from tf_anchors.graph import TensorLike, as_tensor, op, require, run_as_graph, shape_of
from tf_anchors.matching.geometry import TINY
from tf_anchors.ops.heads import as_labels, check_labels, count_positives, is_per_level, join_levels
from tf_anchors.ops.replicas import count_over_replicas

_CERTAIN = 20.0  # from this logit up, a float32 sigmoid is 1 and a softplus is the logit itself
_ROUNDING = 1e-4  # by which an IoU may pass 1


@op
def focal_loss(
    logits: TensorLike,
    labels: TensorLike,
    *,
    alpha: float | None = 0.25,
    gamma: float = 2.0,
    quality: TensorLike = None,
) -> tf.Tensor:
    """Sigmoid cross-entropy on every class of every anchor, scaled down where it is nearly right.

    Each term is `|target - score| ** gamma` times the cross-entropy. The sum is divided by the
    positives of all replicas, at least 1.

    Args:
        logits: `[B, N, C]` or `[N, C]`. There is no background column: column `c` is label `c + 1`.
        labels: `[B, N]` or `[N]`: a class from 1, 0 for background, or -1 for ignored.
        alpha: The weight of a positive's own column. All others get `1 - alpha`. None weighs all
            by 1, which with `quality` is the quality focal loss of GFL.
        gamma: How much easy terms are scaled down. 0 gives plain cross-entropy.
        quality: Shaped like `labels`, from 0 to 1: the target of each positive's own column in
            place of 1, such as the IoU of its predicted box. It takes no gradient.

    Returns:
        A float32 scalar.

    >>> loss = focal_loss(tf.zeros([3, 1]), [1, 0, -1])
    >>> round(float(loss / tf.math.log(2.0)), 4)  # (0.25 + 0.75) * 0.5 ** 2
    0.25
    """
    if not ((alpha is None or 0 <= alpha <= 1) and gamma >= 0):
        raise ValueError(f"alpha ({alpha}) lies in 0 to 1, and gamma ({gamma}) cannot be negative.")
    logits = join_levels(logits) if is_per_level(logits) else as_tensor(logits)
    labels = as_labels(labels, logits)
    if quality is not None:
        quality = tf.stop_gradient(as_tensor(quality))
        if not quality.shape.is_compatible_with(labels.shape):
            raise ValueError(f"quality is {quality.shape}. Give it the labels' {labels.shape}.")
    total, positives = run_as_graph(_focal, logits, labels, quality, alpha=alpha, gamma=gamma)
    return total / count_over_replicas(positives)


def _focal(
    logits: tf.Tensor,
    labels: tf.Tensor,
    quality: tf.Tensor | None,
    *,
    alpha: float | None,
    gamma: float,
) -> tuple[tf.Tensor, tf.Tensor]:
    """The sum of the terms, and the number of positives."""
    labels = check_labels(labels, logits)
    positives = count_positives(labels, shape_of(logits)[-1])
    if quality is None:
        quality = tf.ones_like(labels, tf.float32)
    else:
        quality = tf.where(labels > 0, quality, 0.0)
        lowest, highest = tf.reduce_min(quality), tf.reduce_max(quality)
        # A NaN quality comes from a NaN prediction. It is no error, and gives a NaN loss.
        outside = (lowest < -_ROUNDING) | (highest > 1 + _ROUNDING)
        message = "quality must lie in 0 to 1, as an IoU does, and a positive's is {}."
        positives = tf.where(outside, float("nan"), positives)
        positives = require(positives, ~outside, message, tf.where(highest > 1, highest, lowest))

    # Left to itself, TensorFlow would keep a dozen [B, N, C] tensors for the backward pass.
    @tf.custom_gradient
    def total_of(*tensors: tf.Tensor) -> tuple[tf.Tensor, Callable]:
        def gradient(upstream: tf.Tensor) -> tuple[tf.Tensor, None, None]:
            return fused(_gradient, *tensors, upstream, alpha=alpha, gamma=gamma), None, None

        return fused(_total, *tensors, alpha=alpha, gamma=gamma), gradient

    return total_of(logits, labels, quality), positives


def _total(
    logits: tf.Tensor, labels: tf.Tensor, quality: tf.Tensor, *, alpha: float | None, gamma: float
) -> tf.Tensor:
    weight, target = _weights_and_targets(logits, labels, quality, alpha)
    odds = tf.exp(tf.minimum(logits, _CERTAIN))
    entropy = tf.maximum(tf.math.log1p(odds), logits) - target * logits
    miss = odds / (1 + odds) - target
    by_anchor = tf.reduce_sum(weight * _power(miss, gamma) * entropy, axis=-1)
    counted = (labels >= 0) | tf.math.is_nan(by_anchor)  # a NaN logit shows even where ignored
    return tf.reduce_sum(tf.where(counted, by_anchor, 0.0))


def _gradient(
    logits: tf.Tensor,
    labels: tf.Tensor,
    quality: tf.Tensor,
    upstream: tf.Tensor,
    *,
    alpha: float | None,
    gamma: float,
) -> tf.Tensor:
    """The product rule. The entropy's slope is the miss, and the score's `score * (1 - score)`."""
    # XLA would store a `[B, N, C]` table for each value that this shares with `_total`. In another
    # shape it shares none, and is one pass.
    shape = shape_of(logits)
    logits = tf.reshape(logits, [-1, shape[-1]])
    labels, quality = tf.reshape(labels, [-1]), tf.reshape(quality, [-1])
    weight, target = _weights_and_targets(logits, labels, quality, alpha)
    score = tf.sigmoid(logits)
    miss = score - target
    # This form is coarse only for scores near 0 or 1, where their slope cancels it.
    entropy = -tf.math.log(tf.maximum(1 - score, TINY)) - target * logits
    focus_slope = gamma * miss * _power(miss, gamma - 2) * score * (1 - score)
    slope = _power(miss, gamma) * miss + focus_slope * entropy
    counted = upstream * tf.cast(labels >= 0, tf.float32)
    return tf.reshape(counted[:, None] * weight * slope, shape)


# XLA's vectorised sums on a CPU take arithmetic only, so what follows uses no `tf.where`.


def _weights_and_targets(
    logits: tf.Tensor, labels: tf.Tensor, quality: tf.Tensor, alpha: float | None
) -> tuple[tf.Tensor | float, tf.Tensor]:
    classes = tf.cast(tf.range(shape_of(logits)[-1]) + 1, tf.float32)
    own = tf.nn.relu(1 - tf.abs(tf.cast(labels, tf.float32)[..., None] - classes))  # one-hot
    weight = 1.0 if alpha is None else (1 - alpha) + (2 * alpha - 1) * own
    return weight, own * quality[..., None]


def _power(miss: tf.Tensor, exponent: float) -> tf.Tensor | float:
    """`|miss| ** exponent`, which stays finite at 0 for exponents down to -2."""
    if exponent in (0, 2):
        return miss * miss if exponent else 1.0
    return tf.exp(exponent * tf.math.log(tf.maximum(tf.abs(miss), 1e-15)))
