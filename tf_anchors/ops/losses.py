"""SSD's multibox loss."""

from typing import NamedTuple

import tensorflow as tf

from tf_anchors.graph import TensorLike, as_tensor, op, require, run_as_graph, shape_of, under_xla
from tf_anchors.ops.heads import as_heads, check_heads
from tf_anchors.ops.ranking import highest_mask
from tf_anchors.ops.targets import Targets


class Losses(NamedTuple):
    """Two float32 scalars. Minimise their sum."""

    classification: tf.Tensor
    localization: tf.Tensor


@op
def multibox_loss(
    logits: TensorLike,
    deltas: TensorLike,
    targets: Targets,
    *,
    negative_ratio: float = 3.0,
    label_smoothing: float = 0.0,
    localization_weight: float = 1.0,
) -> Losses:
    """Cross-entropy on the positives and the hardest negatives, and smooth L1 on the positives.

    Both are divided by the batch's positives, at least 1. Inside `strategy.run` those are counted
    over all replicas, so the replicas' losses and gradients add up to those of one device.

    Args:
        logits: `[B, N, C]` or `[N, C]`. Column 0 is background.
        deltas: `[B, N, 4]` or `[N, 4]`.
        targets: From `assign_targets`.
        negative_ratio: Each image adds its `negative_ratio * max(1, positives)` hardest negatives,
            rounded down. The lowest index wins a tie.
        label_smoothing: The share of each label that is spread evenly over the C classes.
        localization_weight: Multiplies the second loss.

    >>> targets = Targets(tf.constant([1, 0, 0, 0, 0]), tf.zeros([5, 4]))
    >>> loss = multibox_loss(tf.zeros([5, 21]), tf.zeros([5, 4]), targets)
    >>> round(float(loss.classification / tf.math.log(21.0)), 4)
    4.0
    """
    if not (negative_ratio >= 0 and 0 <= label_smoothing <= 1 and localization_weight >= 0):
        raise ValueError(
            f"negative_ratio ({negative_ratio}) and localization_weight ({localization_weight}) "
            f"cannot be negative, and label_smoothing ({label_smoothing}) lies in 0 to 1."
        )
    labels, wanted = as_tensor(targets[0], tf.int32), as_tensor(targets[1])
    logits, deltas = as_heads(logits, deltas, labels.shape[-1])
    if not labels.shape.is_compatible_with(logits.shape[:-1]):
        raise ValueError(f"logits has shape {logits.shape}, but the targets {labels.shape}.")
    if labels.shape.rank == 1:
        logits, deltas, labels, wanted = (x[None] for x in (logits, deltas, labels, wanted))

    # Choosing rows needs no gradient, and the gradient needs only the chosen rows.
    frozen = tf.stop_gradient(logits), tf.stop_gradient(deltas)
    used, positive, count = run_as_graph(_mine, *frozen, labels, as_tensor(negative_ratio))
    replicas = tf.distribute.get_replica_context()
    if replicas is not None and replicas.num_replicas_in_sync > 1:
        count = replicas.all_reduce("SUM", count)
    tensors = logits, deltas, labels, wanted, used, positive, count
    return run_as_graph(_losses, *tensors, *map(as_tensor, (label_smoothing, localization_weight)))


def _losses(
    logits: tf.Tensor,
    deltas: tf.Tensor,
    labels: tf.Tensor,
    wanted: tf.Tensor,
    used: tf.Tensor,
    positive: tf.Tensor,
    count: tf.Tensor,
    smoothing: tf.Tensor,
    weight: tf.Tensor,
) -> Losses:
    logits, labels = _rows(logits, used), _rows(labels, used)
    log_scores = tf.nn.log_softmax(logits)
    entropy = -tf.gather(log_scores, tf.nn.relu(labels), batch_dims=labels.shape.rank)
    # A logit of minus infinity would turn a smoothing of 0 into NaN.
    entropy += tf.math.multiply_no_nan(-tf.reduce_mean(log_scores, axis=-1) - entropy, smoothing)
    if under_xla():
        entropy = tf.where(used, entropy, 0.0)
    error = tf.abs(_rows(deltas, positive) - _rows(wanted, positive))
    near, count = tf.minimum(error, 1.0), tf.maximum(count, 1.0)
    smooth_l1 = tf.reduce_sum(near * (error - 0.5 * near))
    return Losses(tf.reduce_sum(entropy) / count, smooth_l1 * weight / count)


def _rows(values: tf.Tensor, chosen: tf.Tensor) -> tf.Tensor:
    """The rows at `[R, 2]` indices. Under XLA, all rows, with zeros outside a `[B, N]` mask."""
    if not under_xla():
        return tf.gather_nd(values, tf.ensure_shape(chosen, [None, 2]))
    mask = chosen if values.shape.rank == 2 else chosen[..., None]
    return tf.where(mask, values, tf.zeros([], values.dtype))


def _mine(
    logits: tf.Tensor, deltas: tf.Tensor, labels: tf.Tensor, ratio: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The rows of the two losses, in the form that `_rows` takes, and the number of positives."""
    logits = check_heads(logits, deltas, shape_of(labels)[1])
    classes, highest = shape_of(logits)[2], tf.reduce_max(labels)
    labels = require(
        labels,
        highest < classes,
        "A label is {} but the logits have {} columns, background included. "
        "Give the net more classes, or renumber the labels.",
        highest,
        classes,
    )
    positive = (labels > 0) & (labels < classes)
    positives = tf.reduce_sum(tf.cast(positive, tf.float32), axis=1)
    # The nudge keeps a product such as 0.7 * 10 from rounding down to 6.
    quota = tf.minimum(ratio * tf.maximum(positives, 1.0) * (1 + 2e-7), 1e9)
    negative = highest_mask(_hardness(logits), tf.equal(labels, 0), tf.cast(quota, tf.int32))
    rows = positive | negative, positive
    return *(rows if under_xla() else map(tf.where, rows)), tf.reduce_sum(positives)


def _hardness(logits: tf.Tensor) -> tf.Tensor:
    """`[B, N]` values that rank as the anchors' losses would if they were background."""
    background = logits[..., 0]

    def stable() -> tf.Tensor:
        return tf.nn.relu(tf.reduce_logsumexp(logits, axis=-1) - background)

    if under_xla():
        return stable()
    # Leaving out the usual shift saves two passes over the logits, and is safe unless it overflows.
    odds = tf.reduce_sum(tf.exp(logits), axis=-1) * tf.exp(-background)
    safe = (tf.reduce_max(odds) < 1e30) & (tf.reduce_max(tf.abs(background)) < 60)
    return tf.cond(safe, lambda: odds, stable)
