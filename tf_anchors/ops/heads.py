"""Brings a net's outputs into one form, and checks that they fit its anchors and labels."""

import math
from collections.abc import Sequence

import tensorflow as tf

from tf_anchors.graph import Size, TensorLike, as_tensor, require, shape_of
from tf_anchors.matching.assignment import IGNORED, INVALID
from tf_anchors.ops.boxes import from_centres

_MISFIT = (
    "The heads do not fit the anchors: logits is {}, deltas is {} and there are {} anchors. "
    "Give [B, N, C] and [B, N, 4], and build the anchors for the size of image that the net saw."
)
_LABEL_MISFIT = (
    "The logits do not fit the labels: logits is {} and labels is {}. Give [B, N, C] and [B, N], "
    "with a label for each anchor."
)


def as_heads(
    logits: TensorLike, deltas: TensorLike, anchors: int | None, *, box_per_class: bool = False
) -> tuple[tf.Tensor, tf.Tensor]:
    """Float32 `[..., N, C]` and `[..., N, 4]`, checked as far as their shapes are known.

    Lists of levels are joined. With `box_per_class`, the deltas may also be `[..., N, C, 4]`.
    """
    if is_per_level(logits):
        logits = join_levels(logits)
        deltas = join_levels(deltas) if is_per_level(deltas) else deltas
    logits, deltas = as_tensor(logits), as_tensor(deltas)
    fits = logits.shape.rank in (2, 3) and logits.shape[-2:].is_compatible_with([anchors, None])
    if fits:
        classes = [None] if box_per_class and deltas.shape.rank == logits.shape.rank + 1 else []
        fits = deltas.shape.is_compatible_with([*logits.shape[:-1], *classes, 4])
    if not fits:
        raise ValueError(_MISFIT.format(logits.shape, deltas.shape, anchors))
    return logits, deltas


def check_heads(logits: tf.Tensor, deltas: tf.Tensor, anchors: Size) -> tf.Tensor:
    """Returns `logits`, after a run-time check if the number of anchors is not static."""
    axis = logits.shape.rank - 2
    counts = shape_of(logits)[axis], shape_of(deltas)[axis], anchors
    if all(isinstance(count, int) for count in counts):
        return logits
    fits = tf.equal(counts[0], anchors) & tf.equal(counts[1], anchors)
    return require(logits, fits, _MISFIT, tf.shape(logits), tf.shape(deltas), anchors)


def without_background_box(deltas: tf.Tensor, columns: Size, background: bool) -> tf.Tensor:
    """`[..., classes, 4]` from a box per class, or per column of logits that have a background."""
    classes, boxes = columns - int(background), shape_of(deltas)[-2]
    message = "deltas has {} boxes per anchor, but the logits have {} classes. Give a box for each."
    if not (isinstance(boxes, int) and isinstance(classes, int)):
        fits = tf.equal(boxes, classes) | tf.equal(boxes, columns)
        deltas = require(deltas, fits, message, boxes, classes)
    elif boxes not in (classes, columns):
        raise ValueError(message.format(boxes, classes))
    return deltas[..., boxes - classes :, :]


def is_per_level(head: TensorLike) -> bool:
    """Whether this is a list of levels, and not the rows or images of one tensor."""
    return isinstance(head, list | tuple) and any(len(getattr(x, "shape", ())) > 2 for x in head)


def join_levels(levels: Sequence[TensorLike]) -> tf.Tensor:
    """Each level's `[B, H, W, A, D]` or `[B, n, D]`, as one float32 `[B, N, D]`."""
    flat = []
    for level in map(as_tensor, levels):
        if level.shape.rank not in (3, 5):
            raise ValueError(f"A level is {level.shape}. Give [B, H, W, A, C] or [B, n, C].")
        batch, *cells, depth = shape_of(level)
        flat.append(tf.reshape(level, [batch, math.prod(cells), depth]))
    return tf.concat(flat, axis=1)


def join_anchor_levels(anchors: TensorLike) -> TensorLike:
    """`[N, 4]` from each level's `(y, x, h, w)`. Anchors in any other form pass through."""
    if not (isinstance(anchors, list | tuple) and any(map(is_per_level, anchors))):
        return anchors
    boxes = [from_centres(*map(as_tensor, level)) for level in anchors]
    return tf.concat([tf.reshape(level, [-1, 4]) for level in boxes], axis=0)


def count_positives(labels: tf.Tensor, classes: Size) -> tf.Tensor:
    """How many labels are one of the `classes`, as a float32 scalar.

    A label that is none of those, nor background, nor ignored is an error. XLA drops errors, so
    the count is then NaN, and so are a loss that is divided by it and that loss's gradients.
    """
    lowest, highest = tf.reduce_min(labels), tf.reduce_max(labels)
    sound = (lowest >= IGNORED) & (highest <= classes)
    count = tf.where(sound, tf.reduce_sum(tf.cast(labels > 0, tf.float32)), float("nan"))
    count = require(
        count,
        tf.not_equal(highest, INVALID),
        "These targets were matched under XLA from a bad box or label. Call check_objects on the "
        "batch to see which.",
    )
    return require(
        count,
        sound | tf.equal(highest, INVALID),
        "A label is {} but the logits have {} classes in their columns. Label 0 is background and "
        "-1 is ignored. Give the net more classes, or renumber the labels.",
        tf.where(lowest < IGNORED, lowest, highest),
        classes,
    )


def as_labels(labels: TensorLike, logits: tf.Tensor) -> tf.Tensor:
    """Int32 `[..., N]` labels whose static shape fits `[..., N, C]` logits."""
    labels = as_tensor(labels, tf.int32)
    if not labels.shape.is_compatible_with(logits.shape[:-1]):
        raise ValueError(_LABEL_MISFIT.format(logits.shape, labels.shape))
    return labels


def check_labels(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """Returns `labels`, after the same check at run time if the shapes are not static."""
    if labels.shape.is_fully_defined() and logits.shape[:-1].is_fully_defined():
        return labels
    fits = tf.reduce_all(tf.equal(tf.shape(labels), tf.shape(logits)[:-1]))
    return require(labels, fits, _LABEL_MISFIT, tf.shape(logits), tf.shape(labels))


def objectness(logits: tf.Tensor) -> tf.Tensor:
    """The `[...]` log odds of an object, from an RPN's `[..., 1]` or `[..., 2]` logits."""
    message = "An RPN's logits have 1 column, or 2 with background first, not {}."
    columns = shape_of(logits)[-1]
    if not isinstance(columns, int):
        logits = require(logits, (columns >= 1) & (columns <= 2), message, columns)
        return logits[..., -1] - tf.reduce_sum(logits[..., :-1], axis=-1)
    if columns not in (1, 2):
        raise ValueError(message.format(columns))
    return logits[..., 1] - logits[..., 0] if columns == 2 else tf.squeeze(logits, -1)
