"""From a net's outputs to its final boxes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import tensorflow as tf

from tf_anchors.anchors.grid import AnchorGrid
from tf_anchors.graph import TensorLike, op, repeat_while, run_as_graph, shape_of, under_xla
from tf_anchors.ops.boxes import PRIOR_SCALING, decode_boxes
from tf_anchors.ops.heads import as_heads, check_heads
from tf_anchors.ops.nms import suppress_best, suppress_in_tiles, take
from tf_anchors.ops.targets import as_anchor_list

Activation = Literal["softmax", "sigmoid"]

_GROWTH = 6
_MOST_RANKS = 2**24  # float32 counts exactly this far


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
    activation: Activation
    class_agnostic: bool
    portable: bool
    scaling: tuple[float, ...]


class _Shortlist(NamedTuple):
    scores: tf.Tensor  # [B, n, classes that compete apart], 0 for what is no candidate
    boxes: tf.Tensor  # [B, n, 4]
    labels: tf.Tensor | None  # [B, n] where classes compete together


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
    options = _Options(
        int(max_detections), activation, class_agnostic, portable or under_xla(), tuple(scaling)
    )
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
    floor, overlap = tf.unstack(thresholds, 2)
    if options.portable:
        everything = _shortlist(logits, deltas, anchors, floor, options)
        kept = suppress_in_tiles(everything.scores, everything.boxes, overlap, options.keep)
        boxes, scores, labels = _survivors(everything, *kept)
    else:
        boxes, scores, labels = _widen(logits, deltas, anchors, floor, overlap, options)
    real = scores > 0
    shape = [logits.shape[0], options.keep]
    return Detections(
        tf.ensure_shape(tf.where(real[..., None], tf.clip_by_value(boxes, 0, 1), 0.0), [*shape, 4]),
        tf.ensure_shape(scores, shape),
        tf.ensure_shape(tf.where(real, labels, 0), shape),
        tf.reduce_sum(tf.cast(real, tf.int32), axis=1),
    )


def usable_candidates(
    scores: tf.Tensor, boxes: tf.Tensor, wanted: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Zeroes the `[B, n, C]` scores that are not `wanted`, and the `[B, n, 4]` broken boxes."""
    # Comparisons with NaN are false, and the bound keeps areas finite.
    sound = tf.reduce_sum(tf.abs(boxes), axis=-1, keepdims=True) < 1e18
    return tf.where(wanted & sound, scores, 0.0), tf.where(sound, boxes, 0.0)


def _shortlist(
    logits: tf.Tensor, deltas: tf.Tensor, anchors: tf.Tensor, floor: tf.Tensor, options: _Options
) -> _Shortlist:
    softmax = options.activation == "softmax"
    scores = tf.nn.softmax(logits)[..., 1:] if softmax else tf.sigmoid(logits)
    boxes = decode_boxes(deltas, anchors, scaling=options.scaling)
    scores, boxes = usable_candidates(scores, boxes, scores > floor)
    if not options.class_agnostic:
        return _Shortlist(scores, boxes, None)
    best = tf.argmax(scores, axis=-1, output_type=tf.int32)
    return _Shortlist(tf.reduce_max(scores, axis=-1, keepdims=True), boxes, best + 1)


def _survivors(
    shortlist: _Shortlist, scores: tf.Tensor, places: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    _, count, classes = shape_of(shortlist.scores)
    row = tf.minimum(places // classes, count - 1)
    labels = places - row * classes + 1 if shortlist.labels is None else take(shortlist.labels, row)
    return take(shortlist.boxes, row), scores, labels


def _score_bounds(logits: tf.Tensor, activation: Activation) -> tf.Tensor:
    """`[B, N]` values that none of an anchor's scores exceeds, without normalising them."""
    if activation == "softmax":
        margin = tf.reduce_max(logits[..., 1:], axis=-1) - logits[..., 0]
    else:
        margin = tf.reduce_max(logits, axis=-1)
    return tf.where(tf.math.is_nan(margin), 1.0, tf.sigmoid(margin)) * (1 + 1e-5)


def _widen(
    logits: tf.Tensor,
    deltas: tf.Tensor,
    anchors: tf.Tensor,
    floor: tf.Tensor,
    overlap: tf.Tensor,
    options: _Options,
) -> tuple[tf.Tensor, ...]:
    """Suppresses the best few candidates, and more until the rest cannot change the answer."""
    bounds = _score_bounds(logits, options.activation)

    def most_above(level: tf.Tensor) -> tf.Tensor:
        return tf.reduce_max(tf.reduce_sum(tf.cast(bounds > level, tf.int32), axis=1))

    possible = tf.maximum(most_above(floor), 1)

    def attempt(count: tf.Tensor, width: tf.Tensor, *_: tf.Tensor) -> tuple[tf.Tensor, ...]:
        """Tries the `width` best candidates of the `count` best anchors. Returns the next try."""
        count = tf.minimum(count, possible)
        rows = tf.sort(tf.math.top_k(bounds, count, sorted=False).indices)
        heads = take(logits, rows), take(deltas, rows), tf.gather(anchors, rows)
        shortlist = _shortlist(*heads, floor, options)
        offered = tf.reduce_sum(tf.cast(shortlist.scores > 0, tf.int32), axis=[1, 2])
        tried = tf.clip_by_value(tf.reduce_max(offered), 1, width)
        kept = suppress_best(shortlist.scores, shortlist.boxes, overlap, options.keep, tried)

        last = kept[0][:, -1]
        full = last > 0
        # An image with K survivors needs every anchor that might beat the last of them.
        needed = most_above(tf.where(full, last, 2.0)[:, None])
        short = tf.reduce_any(~full & ((offered > width) | (count < possible)))
        count_next = tf.maximum(needed, tf.where(short, count * _GROWTH, count))
        again = (short & (width < _MOST_RANKS)) | (needed > count)
        width = tf.where(short, tf.minimum(width * _GROWTH, _MOST_RANKS), width)
        return count_next, width, again, *_survivors(shortlist, *kept)

    first = tf.constant(options.keep * 3 // 2 + 32)
    return tuple(repeat_while(lambda *state: state[2], attempt, attempt(first, first))[3:])
