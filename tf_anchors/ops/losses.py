"""SSD's multibox loss, and the loss of a region proposal network."""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from tf_anchors.compiling import fused
from tf_anchors.graph import (
    TensorLike,
    as_tensor,
    op,
    outside_xla,
    run_as_graph,
    shape_of,
    under_xla,
)
from tf_anchors.matching.assignment import IGNORED, INVALID
from tf_anchors.ops.heads import (
    as_heads,
    as_labels,
    check_heads,
    check_labels,
    count_positives,
    objectness,
)
from tf_anchors.ops.ranking import highest_mask
from tf_anchors.ops.replicas import count_over_replicas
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

    A NaN logit makes both losses NaN. So does a bad box or label under XLA, which drops errors.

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
    logits, deltas, labels, wanted = _as_batch(logits, deltas, targets)
    # Choosing rows needs no gradient, and the gradient needs only the chosen rows.
    frozen = tf.stop_gradient(logits), tf.stop_gradient(deltas)
    used, positive, count = run_as_graph(_mine, *frozen, labels, as_tensor(negative_ratio))
    return run_as_graph(
        _multibox,
        *(logits, deltas, labels, wanted, used, positive),
        count_over_replicas(count),
        as_tensor(localization_weight),
        smoothing=label_smoothing,
    )


@op
def rpn_loss(
    logits: TensorLike, deltas: TensorLike, targets: Targets, *, beta: float = 1 / 9
) -> Losses:
    """Cross-entropy on every anchor that is not ignored, and smooth L1 on the positives.

    Nothing is mined. As in py-faster-rcnn and torchvision, both losses are divided by the number
    of anchors in the sample, which is counted over all replicas. Bad values act as they do in
    `multibox_loss`.

    Args:
        logits: `[..., N, 1]` objectness, or `[..., N, 2]` with background first.
        deltas: `[..., N, 4]`.
        targets: From `sample_targets`. Every class counts as an object.
        beta: The error at which smooth L1 turns from square to linear. 0 gives plain L1.

    >>> targets = Targets(tf.constant([1, 0, 0, -1]), tf.zeros([4, 4]))
    >>> loss = rpn_loss(tf.zeros([4, 1]), tf.zeros([4, 4]), targets)
    >>> round(float(loss.classification / tf.math.log(2.0)), 4)
    1.0
    """
    if not beta >= 0:
        raise ValueError(f"beta ({beta}) cannot be negative.")
    logits, deltas, labels, wanted = _as_batch(logits, deltas, targets)
    *sums, count = run_as_graph(_rpn_sums, objectness(logits), deltas, labels, wanted, beta=beta)
    count = count_over_replicas(count)
    return Losses(*(total / count for total in sums))


def _as_batch(logits: TensorLike, deltas: TensorLike, targets: Targets) -> tuple[tf.Tensor, ...]:
    """The heads, the labels and the wanted deltas, each with a batch axis."""
    labels, wanted = as_tensor(targets[0], tf.int32), as_tensor(targets[1])
    logits, deltas = as_heads(logits, deltas, labels.shape[-1])
    tensors = logits, deltas, as_labels(labels, logits), wanted
    return tuple(x[None] for x in tensors) if labels.shape.rank == 1 else tensors


def _rpn_sums(
    odds: tf.Tensor, deltas: tf.Tensor, labels: tf.Tensor, wanted: tf.Tensor, *, beta: float
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    labels = check_labels(labels, check_heads(odds[..., None], deltas, shape_of(labels)[1]))
    with tf.control_dependencies([labels]):  # so that the check speaks before a raw shape error
        odds, deltas = tf.identity(odds), tf.identity(deltas)
    everything = tf.stop_gradient(odds)
    if not under_xla():  # go on with the sample alone
        rows = outside_xla(tf.where(tf.not_equal(labels, IGNORED)))
        odds, deltas, labels, wanted = (
            tf.gather_nd(x, rows) for x in (odds, deltas, labels, wanted)
        )
    sampled, positive = tf.cast(labels >= 0, tf.float32), labels > 0
    entropy = tf.nn.softplus(tf.where(positive, -odds, odds))
    errors = tf.where(positive[..., None], deltas - wanted, 0.0)
    count = _nan_if_any(tf.reduce_sum(sampled), everything, count_positives(labels, INVALID - 1))
    return tf.reduce_sum(entropy * sampled), _smooth_l1(errors, beta), count


def _multibox(
    logits: tf.Tensor,
    deltas: tf.Tensor,
    labels: tf.Tensor,
    wanted: tf.Tensor,
    used: tf.Tensor,
    positive: tf.Tensor,
    count: tf.Tensor,
    weight: tf.Tensor,
    *,
    smoothing: float,
) -> Losses:
    if under_xla():  # `used` and `positive` are [B, N] masks
        entropy = tf.where(used, _cross_entropy(logits, labels, smoothing), 0.0)
        errors = tf.where(positive[..., None], deltas - wanted, 0.0)
    else:  # and here [R, 2] indices
        used, positive = (tf.ensure_shape(rows, [None, 2]) for rows in (used, positive))
        entropy = _cross_entropy(tf.gather_nd(logits, used), tf.gather_nd(labels, used), smoothing)
        errors = tf.gather_nd(deltas, positive) - tf.gather_nd(wanted, positive)
    return Losses(tf.reduce_sum(entropy) / count, _smooth_l1(errors, 1.0) * weight / count)


def _cross_entropy(logits: tf.Tensor, labels: tf.Tensor, smoothing: float) -> tf.Tensor:
    """`[...]` from `[..., C]` logits. Its gradient is written out, so XLA makes it in one pass."""
    classes = shape_of(logits)[-1]

    @tf.custom_gradient
    def entropy_of(logits: tf.Tensor, labels: tf.Tensor) -> tuple[tf.Tensor, Callable]:
        highest, total = _total_odds(logits)
        own = tf.gather(logits, tf.maximum(labels, 0), batch_dims=labels.shape.rank)
        if smoothing:
            own = (1 - smoothing) * own + smoothing * tf.reduce_mean(logits, axis=-1)

        def gradient(upstream: tf.Tensor) -> tuple[tf.Tensor, None]:
            """The scores minus the wanted ones."""
            share = smoothing / tf.cast(classes, tf.float32)
            wanted = tf.one_hot(labels, classes, 1 - smoothing + share, share)
            # Any shift gives the same scores. With that of the forward pass, XLA would store the
            # shifted logits to use them twice, which is slower than making them again.
            shift = highest + tf.math.log(total)
            shifted_total = (total * tf.exp(highest - shift))[..., None]
            odds = tf.exp(logits - shift[..., None])
            return upstream[..., None] / shifted_total * (odds - wanted * shifted_total), None

        return highest - own + tf.math.log(total), gradient

    return entropy_of(logits, labels)


def _total_odds(logits: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Each row's highest logit, and the sum of the row's odds against it."""
    highest = tf.reduce_max(logits, axis=-1)
    return highest, tf.reduce_sum(tf.exp(logits - highest[..., None]), axis=-1)


def _smooth_l1(errors: tf.Tensor, beta: float) -> tf.Tensor:
    """The sum over all errors."""
    errors = tf.reshape(errors, [-1])  # XLA is slow to sum over a short last axis
    if beta == 0:
        return tf.reduce_sum(tf.abs(errors))
    # With `slope` held fixed, this has both smooth L1's value and its gradient, in few passes.
    slope = tf.stop_gradient(tf.clip_by_value(errors / beta, -1.0, 1.0))
    return tf.reduce_sum(slope * (errors - 0.5 * beta * slope))


def _nan_if_any(count: tf.Tensor, *values: tf.Tensor) -> tf.Tensor:
    """The count, or NaN if a value is. Losses that are divided by it then show the fault."""
    total = tf.add_n([tf.reduce_sum(tf.abs(x)) for x in values])
    return tf.where(tf.math.is_nan(total), float("nan"), count)


def _mine(
    logits: tf.Tensor, deltas: tf.Tensor, labels: tf.Tensor, ratio: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The rows of the two losses, in the form that `_multibox` takes, and the positives' number."""
    logits = check_heads(logits, deltas, shape_of(labels)[1])
    labels = check_labels(labels, logits)
    negative, hardness = fused(_hard_negatives, logits, labels, ratio, dense=under_xla())
    count = _nan_if_any(count_positives(labels, shape_of(logits)[2] - 1), hardness)
    used, positive = (labels > 0) | negative, labels > 0
    if under_xla():
        return used, positive, count
    with tf.control_dependencies([outside_xla(count)]):  # a bad label must not be gathered
        return tf.where(used), tf.where(positive), count


def _hard_negatives(
    logits: tf.Tensor, labels: tf.Tensor, ratio: tf.Tensor, *, dense: bool
) -> tuple[tf.Tensor, tf.Tensor]:
    """A `[B, N]` mask, and a scalar that is NaN if any logit is."""
    positives = tf.reduce_sum(tf.cast(labels > 0, tf.float32), axis=1)
    # The nudge keeps a product such as 0.7 * 10 from rounding down to 6.
    quota = tf.minimum(ratio * tf.maximum(positives, 1.0) * (1 + 2e-7), 1e9)
    # The dense loss needs every anchor's log-sum-exp anyway, and XLA computes it once for both.
    hardness = _background_loss(logits) if dense else _hardness(logits)
    negative = highest_mask(hardness, tf.equal(labels, 0), tf.cast(quota, tf.int32))
    return negative, tf.reduce_sum(hardness)


def _background_loss(logits: tf.Tensor) -> tf.Tensor:
    """`[B, N]`: each anchor's loss if it were background."""
    highest, total = _total_odds(logits)
    return highest - logits[..., 0] + tf.math.log(total)


def _hardness(logits: tf.Tensor) -> tf.Tensor:
    """`[B, N]` values that rank as `_background_loss` does."""
    # Leaving out the usual shift saves two passes over the logits, and is safe unless it overflows.
    background = logits[..., 0]
    odds = tf.reduce_sum(tf.exp(logits), axis=-1) * tf.exp(-background)
    safe = (tf.reduce_max(odds) < 1e30) & (tf.reduce_max(tf.abs(background)) < 60)
    return tf.cond(safe, lambda: odds, lambda: _background_loss(logits))
