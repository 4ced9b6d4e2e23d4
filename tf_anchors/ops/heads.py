"""Checks that a net's outputs fit its anchors."""

import tensorflow as tf

from tf_anchors.graph import Size, TensorLike, as_tensor, require, shape_of

_MISFIT = (
    "The heads do not fit the anchors: logits is {}, deltas is {} and there are {} anchors. "
    "Give [B, N, C] and [B, N, 4], and build the anchors for the size of image that the net saw."
)


def as_heads(
    logits: TensorLike, deltas: TensorLike, anchors: int | None
) -> tuple[tf.Tensor, tf.Tensor]:
    """Float32 `[..., N, C]` and `[..., N, 4]`, checked as far as their shapes are known."""
    logits, deltas = as_tensor(logits), as_tensor(deltas)
    if not (
        logits.shape.rank in (2, 3)
        and logits.shape[-2:].is_compatible_with([anchors, None])
        and deltas.shape.is_compatible_with([*logits.shape[:-1], 4])
    ):
        raise ValueError(_MISFIT.format(logits.shape, deltas.shape, anchors))
    return logits, deltas


def check_heads(logits: tf.Tensor, deltas: tf.Tensor, anchors: Size) -> tf.Tensor:
    """Returns `logits`, after a run-time check if the number of anchors is not static."""
    counts = shape_of(logits)[-2], shape_of(deltas)[-2], anchors
    if all(isinstance(count, int) for count in counts):
        return logits
    fits = tf.equal(counts[0], anchors) & tf.equal(counts[1], anchors)
    return require(logits, fits, _MISFIT, tf.shape(logits), tf.shape(deltas), anchors)


def count_positives(labels: tf.Tensor, classes: Size) -> tf.Tensor:
    """How many labels are one of the `classes`, as a float32 scalar.

    A label that is none of those, nor background, nor ignored is an error. XLA drops errors, so
    the count is then NaN, and so are a loss that is divided by it and that loss's gradients.
    """
    lowest, highest = tf.reduce_min(labels), tf.reduce_max(labels)
    sound = (lowest >= -1) & (highest <= classes)
    count = tf.where(sound, tf.reduce_sum(tf.cast(labels > 0, tf.float32)), float("nan"))
    return require(
        count,
        sound,
        "A label is {} but the logits have columns for classes 1 to {}. Label 0 is background "
        "and -1 is ignored. Give the net more classes, or renumber the labels.",
        tf.where(lowest < -1, lowest, highest),
        classes,
    )
