"""RetinaNet's focal loss, and its form with a quality target."""

import tensorflow as tf

from tf_anchors.graph import TensorLike, as_tensor, op, run_as_graph, shape_of
from tf_anchors.ops.heads import count_positives
from tf_anchors.ops.replicas import count_over_replicas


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
    logits, labels = as_tensor(logits), as_tensor(labels, tf.int32)
    quality = tf.ones_like(labels, tf.float32) if quality is None else as_tensor(quality)
    tensors = logits, labels, tf.stop_gradient(quality)
    total, positives = run_as_graph(_focal, *tensors, alpha=alpha, gamma=gamma)
    return total / count_over_replicas(positives)


def _focal(
    logits: tf.Tensor, labels: tf.Tensor, quality: tf.Tensor, *, alpha: float | None, gamma: float
) -> tuple[tf.Tensor, tf.Tensor]:
    classes = shape_of(logits)[-1]
    own = tf.equal(labels[..., None], tf.range(1, classes + 1))
    target = tf.where(own, quality[..., None], 0.0)
    entropy = tf.nn.sigmoid_cross_entropy_with_logits(target, logits)
    miss = target - tf.sigmoid(logits)
    focus = tf.square(miss) if gamma == 2 else tf.maximum(tf.abs(miss), 1e-20) ** gamma
    weight = 1.0 if alpha is None else tf.where(own, alpha, 1 - alpha)
    by_anchor = tf.reduce_sum(weight * focus * entropy, axis=-1)
    total = tf.reduce_sum(by_anchor * tf.cast(labels >= 0, tf.float32))
    return total, count_positives(labels, classes)
