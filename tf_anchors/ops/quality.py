"""The default loss, for a head whose scores say how well its boxes fit."""

from collections.abc import Sequence

import tensorflow as tf

from tf_anchors.graph import TensorLike, as_tensor, op
from tf_anchors.ops.boxes import PRIOR_SCALING, decode_boxes, pairwise_iou
from tf_anchors.ops.focal import focal_loss
from tf_anchors.ops.giou import giou_loss
from tf_anchors.ops.losses import Losses
from tf_anchors.ops.replicas import count_over_replicas
from tf_anchors.ops.targets import Targets

_ANY_ANCHOR = (0.0, 0.0, 1.0, 1.0)


@op
def quality_loss(
    logits: TensorLike,
    deltas: TensorLike,
    targets: Targets,
    *,
    localization_weight: float = 2.0,
    scaling: Sequence[float] = PRIOR_SCALING,
) -> Losses:
    """Focal loss against the IoU of each predicted box, and GIoU loss weighted by that IoU.

    Args:
        logits: `[B, N, C]` or `[N, C]`, with no background column.
        deltas: `[B, N, 4]` or `[N, 4]`.
        targets: From `encode_targets` or `assign_targets`.
        localization_weight: Multiplies the second loss.
        scaling: What the targets were encoded with.

    >>> targets = Targets(tf.constant([1, 0]), tf.zeros([2, 4]))
    >>> float(quality_loss(tf.zeros([2, 1]), tf.zeros([2, 4]), targets).localization)
    0.0
    """
    labels = as_tensor(targets[0], tf.int32)
    # Moving or stretching two boxes together changes neither IoU nor GIoU, so any anchor serves.
    predicted = decode_boxes(deltas, _ANY_ANCHOR, scaling=scaling)
    wanted = decode_boxes(targets[1], _ANY_ANCHOR, scaling=scaling)
    iou = pairwise_iou(tf.stop_gradient(predicted)[..., None, :], wanted[..., None, :])[..., 0, 0]
    quality = iou * tf.cast(labels > 0, tf.float32)

    classification = focal_loss(logits, labels, alpha=None, quality=quality)
    weighted = tf.reduce_sum(quality * giou_loss(predicted, wanted))
    localization = weighted / count_over_replicas(tf.reduce_sum(quality))
    return Losses(classification, localization_weight * localization)
