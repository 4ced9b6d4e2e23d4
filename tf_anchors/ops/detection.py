"""From a net's outputs to its final boxes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import tensorflow as tf

from tf_anchors.anchors.grid import AnchorGrid
from tf_anchors.graph import TensorLike, op, repeat_while, run_as_graph, shape_of, under_xla
from tf_anchors.ops.boxes import PRIOR_SCALING, decode_boxes
from tf_anchors.ops.candidates import Activation, Scoring, Shortlist
from tf_anchors.ops.heads import as_heads, check_heads
from tf_anchors.ops.nms import suppress_in_tiles, suppress_sorted, take
from tf_anchors.ops.targets import as_anchor_list

_GROWTH = 4


class Detections(NamedTuple):
    """Each image's detections by falling score, padded with zeros."""

    boxes: tf.Tensor
    """`[B, K, 4]` float32, normalised and clipped to the image."""
    scores: tf.Tensor
    """`[B, K]` float32."""
    labels: tf.Tensor
    """`[B, K]` int32, from 1."""
    count: tf.Tensor
    """`[B]` int32: how many of the K are real."""


@dataclass(frozen=True)
class _Options:
    keep: int
    scoring: Scoring
    scaling: tuple[float, ...]


@op
def detect(
    logits: TensorLike,
    deltas: TensorLike,
    anchors: AnchorGrid | TensorLike,
    *,
    score_threshold: float = 0.01,
    iou_threshold: float = 0.45,
    max_detections: int = 200,
    activation: Activation = "softmax",
    class_agnostic: bool = False,
    portable: bool = False,
    scaling: Sequence[float] = PRIOR_SCALING,
) -> Detections:
    """Scores, decodes and applies exact greedy non-maximum suppression.

    Equal scores go by anchor and then by class. A candidate whose score or box is NaN is dropped
    and suppresses nothing. Boxes are clipped after suppression.

    Args:
        logits: `[B, N, C]`, or `[N, C]` for results without a batch axis.
        deltas: `[B, N, 4]` or `[N, 4]`.
        anchors: A grid or `[N, 4]`.
        score_threshold: A candidate needs a score above this.
        iou_threshold: A candidate is suppressed by a better one that it overlaps more than this.
        max_detections: K, the most to keep per image.
        activation: With `"softmax"`, column 0 is background. With `"sigmoid"` there is no
            background column, and column `c` is label `c + 1`, as in RetinaNet or an RPN.
        class_agnostic: Let each anchor offer its best class alone, and suppress across classes.
        portable: Use only fixed shapes and ops that LiteRT and ONNX have. The results are the
            same, and TensorFlow runs it more slowly. XLA turns this on.
        scaling: See `decode_boxes`.

    >>> anchors = [[0, 0, 1, 0.5], [0, 0, 1, 0.6], [0, 0.5, 1, 1]]
    >>> logits = [[0, 5, -9], [0, 4, -9], [0, -9, 3]]
    >>> detect(logits, tf.zeros([3, 4]), anchors, max_detections=3).labels.numpy().tolist()
    [1, 2, 0]
    """
    if not (0 <= score_threshold <= 1 and 0 <= iou_threshold <= 1 and max_detections >= 1):
        raise ValueError(
            f"score_threshold ({score_threshold}) and iou_threshold ({iou_threshold}) must lie in "
            f"0 to 1, and max_detections ({max_detections}) must be at least 1."
        )
    if activation not in ("softmax", "sigmoid"):
        raise ValueError(f"activation must be 'softmax' or 'sigmoid', not {activation!r}.")
    anchors = as_anchor_list(anchors)
    logits, deltas = as_heads(logits, deltas, anchors.shape[0])
    if activation == "softmax" and logits.shape[-1] == 1:
        raise ValueError("The logits have 1 column, the background. Pass activation='sigmoid'.")
    scoring = Scoring(activation, class_agnostic, portable or under_xla())
    options = _Options(int(max_detections), scoring, tuple(scaling))
    thresholds = tf.constant([score_threshold, iou_threshold], tf.float32)
    heads = tf.stop_gradient(logits), tf.stop_gradient(deltas)
    return run_as_graph(_detect, *heads, anchors, thresholds, options=options)


def _detect(
    logits: tf.Tensor,
    deltas: tf.Tensor,
    anchors: tf.Tensor,
    thresholds: tf.Tensor,
    *,
    options: _Options,
) -> Detections:
    if logits.shape.rank == 2:
        batch = _detect(logits[None], deltas[None], anchors, thresholds, options=options)
        return Detections(*(field[0] for field in batch))
    logits = check_heads(logits, deltas, shape_of(anchors)[0])
    suppress = _suppress_all if options.scoring.portable else _suppress_best
    floor, overlap = tf.unstack(thresholds, 2)
    boxes, scores, labels = suppress(logits, deltas, anchors, floor, overlap, options)
    real = scores > 0
    shape = [logits.shape[0], options.keep]
    return Detections(
        tf.ensure_shape(tf.where(real[..., None], tf.clip_by_value(boxes, 0, 1), 0.0), [*shape, 4]),
        tf.ensure_shape(scores, shape),
        tf.ensure_shape(tf.where(real, labels, 0), shape),
        tf.reduce_sum(tf.cast(real, tf.int32), axis=1),
    )


@op
def decode_heads(
    logits: TensorLike,
    deltas: TensorLike,
    anchors: AnchorGrid | TensorLike,
    *,
    activation: Activation = "softmax",
    scaling: Sequence[float] = PRIOR_SCALING,
) -> tuple[tf.Tensor, tf.Tensor]:
    """Every anchor's box and class scores: `detect` without suppression, and with no loop.

    Returns:
        Boxes `[..., N, 4]`, not clipped, and scores `[..., N, C]`. Column `c` is label `c + 1`.

    >>> boxes, scores = decode_heads([[0, 0]], [[5, 0, 0, 0]], [[0, 0, 1, 1]])
    >>> boxes.numpy().tolist(), scores.numpy().tolist()
    ([[0.0, 0.5, 1.0, 1.5]], [[0.5]])
    """
    anchors = as_anchor_list(anchors)
    logits, deltas = as_heads(logits, deltas, anchors.shape[0])
    scores, _ = Scoring(activation, False, True)(logits)
    return decode_boxes(deltas, anchors, scaling=scaling), scores


def usable_candidates(
    scores: tf.Tensor, boxes: tf.Tensor, wanted: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Zeroes the `[B, n, C]` scores that are not `wanted`, and the `[B, n, 4]` broken boxes."""
    # Comparisons with NaN are false, and the bound keeps areas finite.
    sound = tf.reduce_sum(tf.abs(boxes), axis=-1, keepdims=True) < 1e18
    return tf.where(wanted & sound, scores, 0.0), tf.where(sound, boxes, 0.0)


def _suppress_all(
    logits: tf.Tensor,
    deltas: tf.Tensor,
    anchors: tf.Tensor,
    floor: tf.Tensor,
    overlap: tf.Tensor,
    options: _Options,
) -> tuple[tf.Tensor, ...]:
    """Scores and decodes every anchor, so that all shapes are fixed."""
    scores, labels = options.scoring(logits)
    boxes = decode_boxes(deltas, anchors, scaling=options.scaling)
    scores, boxes = usable_candidates(scores, boxes, scores > floor)
    _, count, classes = shape_of(scores)
    scores, places = suppress_in_tiles(scores, boxes, overlap, options.keep)
    row = tf.minimum(places // classes, count - 1)
    labels = places - row * classes + 1 if labels is None else take(labels, row)
    return take(boxes, row), scores, labels


def _suppress_best(
    logits: tf.Tensor,
    deltas: tf.Tensor,
    anchors: tf.Tensor,
    floor: tf.Tensor,
    overlap: tf.Tensor,
    options: _Options,
) -> tuple[tf.Tensor, ...]:
    """Suppresses the best few candidates, and more for an image that has fewer than K left."""
    shortlist = Shortlist(logits, floor, options.scoring)

    def attempt(most: tf.Tensor, images: tf.Tensor) -> tuple[tf.Tensor, ...]:
        best = shortlist.best(most, images)
        own = take(deltas, best.anchors), tf.gather(anchors, best.anchors)
        boxes = decode_boxes(*own, scaling=options.scaling)
        scores, boxes = usable_candidates(best.scores[..., None], boxes, tf.constant(True))
        apart = None if options.scoring.class_agnostic else best.labels
        scores, places = suppress_sorted(scores[..., 0], boxes, apart, overlap, options.keep)
        room = [[0, 0], [0, options.keep]]  # for the places of padding
        boxes, labels = tf.pad(boxes, [*room, [0, 0]]), tf.pad(best.labels, room)
        short = images & ~best.complete & (scores[:, -1] <= 0)
        return most * _GROWTH, short, take(boxes, places), scores, take(labels, places)

    def retry(most: tf.Tensor, short: tf.Tensor, *old: tf.Tensor) -> tuple[tf.Tensor, ...]:
        most, still, *new = attempt(most, short)
        masks = short[:, None, None], short[:, None], short[:, None]
        return most, still, *map(tf.where, masks, new, old)

    first = attempt(tf.constant(options.keep * 3 // 2 + 32), tf.ones(shape_of(logits)[:1], tf.bool))
    return tuple(repeat_while(lambda _, short, *__: tf.reduce_any(short), retry, first)[2:])
