"""From a net's outputs to its final boxes."""

from collections.abc import Sequence

import tensorflow as tf

from tf_anchors.anchors.grid import AnchorGrid
from tf_anchors.graph import TensorLike, op, run_as_graph, shape_of, under_xla
from tf_anchors.matching.inputs import anchors_in_pixels, as_anchors, check_anchors
from tf_anchors.ops.boxes import PRIOR_SCALING, decode_boxes
from tf_anchors.ops.heads import as_heads, check_heads, join_anchor_levels, without_background_box
from tf_anchors.ops.nms import Detections, Suppression, checked_count
from tf_anchors.ops.ranking import take
from tf_anchors.ops.scoring import Activation, Candidates, Scoring, finite_boxes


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

    Equal scores go by anchor and then by class. A box with no area inside the image is dropped and
    suppresses nothing, and so is one whose score or box is NaN. Boxes are clipped last.

    Args:
        logits: `[B, N, C]`, or `[N, C]` for results without a batch axis; or a list of each
            level's `[B, H, W, A, C]`.
        deltas: The same with 4 in place of C. For a box per class, as a second stage gives,
            `[B, N, C, 4]`; the background's box may be left out.
        anchors: A grid, `[N, 4]`, each image's own `[B, N, 4]`, or the levels of `SSDNet.anchors`.
            Under XLA, anchors in pixels that are only known at run time give NaN scores.
        score_threshold: A candidate needs a score above this.
        iou_threshold: A candidate is suppressed by a better one that it overlaps more than this.
        max_detections: K, the most to keep per image, up to 100,000.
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
    if not (0 <= score_threshold <= 1 and 0 <= iou_threshold <= 1):
        raise ValueError(
            f"score_threshold ({score_threshold}) and iou_threshold ({iou_threshold}) must lie in "
            "0 to 1."
        )
    keep = checked_count("max_detections", max_detections)
    logits, deltas, anchors, unchecked = _as_inputs(logits, deltas, anchors, activation)
    return run_as_graph(
        _detect,
        tf.stop_gradient(logits),
        tf.stop_gradient(deltas),
        tf.stop_gradient(anchors),
        tf.constant([score_threshold, iou_threshold], tf.float32),
        suppression=Suppression(Scoring(activation, class_agnostic), keep, portable),
        scaling=tuple(scaling),
        unchecked=unchecked,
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
    logits, deltas, anchors, unchecked = _as_inputs(logits, deltas, anchors, activation)
    if deltas.shape.rank > logits.shape.rank:
        raise ValueError(f"deltas is {deltas.shape}, a box per class. Use detect for those.")
    boxes = decode_boxes(deltas, check_anchors(anchors) if unchecked else anchors, scaling=scaling)
    if activation == "sigmoid":
        return boxes, tf.sigmoid(logits)
    # In an int8 model, LiteRT would round its own softmax to steps of 1/256.
    odds = tf.exp(logits - tf.reduce_max(logits, axis=-1, keepdims=True))
    return boxes, odds[..., 1:] / tf.reduce_sum(odds, axis=-1, keepdims=True)


def _as_inputs(
    logits: TensorLike, deltas: TensorLike, anchors: AnchorGrid | TensorLike, activation: Activation
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor, bool]:
    """Flat tensors that fit each other, and whether the anchors may yet prove to be in pixels."""
    if activation not in ("softmax", "sigmoid"):
        raise ValueError(f"activation must be 'softmax' or 'sigmoid', not {activation!r}.")
    anchors = join_anchor_levels(anchors)
    unchecked = not isinstance(anchors, AnchorGrid) and not _checked_while_tracing(anchors)
    anchors = as_anchors(anchors)
    logits, deltas = as_heads(logits, deltas, anchors.shape[-2], box_per_class=True)
    if anchors.shape.rank == 3 and not anchors.shape[:-1].is_compatible_with(logits.shape[:-1]):
        raise ValueError(
            f"anchors is {anchors.shape} but logits is {logits.shape}. "
            "Give [N, 4], or [B, N, 4] for [B, N, C]."
        )
    if activation == "softmax" and logits.shape[-1] == 1:
        raise ValueError("The logits have 1 column, the background. Pass activation='sigmoid'.")
    return logits, deltas, anchors, unchecked


def _checked_while_tracing(anchors: TensorLike) -> bool:
    """Checks constant anchors once. That costs the graph nothing, and XLA cannot drop it."""
    if not (tf.inside_function() and tf.compat.v1.executing_eagerly_outside_functions()):
        return False
    known = tf.get_static_value(anchors if tf.is_tensor(anchors) else as_anchors(anchors))
    if known is not None:
        with tf.init_scope():
            check_anchors(as_anchors(known))
    return known is not None


def _detect(
    logits: tf.Tensor,
    deltas: tf.Tensor,
    anchors: tf.Tensor,
    thresholds: tf.Tensor,
    *,
    suppression: Suppression,
    scaling: Sequence[float],
    unchecked: bool,
) -> Detections:
    background = suppression.scoring.activation == "softmax"
    logits = check_heads(logits, deltas, shape_of(anchors)[-2])
    if deltas.shape.rank > logits.shape.rank:
        deltas = without_background_box(deltas, shape_of(logits)[-1], background)
    one_image = logits.shape.rank == 2
    if one_image:
        logits, deltas = logits[None], deltas[None]
    if unchecked:
        anchors = check_anchors(anchors)

    def decode(candidates: Candidates) -> tuple[tf.Tensor, tf.Tensor]:
        boxes = decode_candidates(candidates, deltas, anchors, scaling)
        has_area = tf.reduce_min(sides_in_image(boxes), axis=-1) > 0
        return boxes, tf.where(has_area, candidates.scores, 0.0)

    found = suppression(logits, decode, *tf.unstack(thresholds, 2))
    if unchecked and under_xla():
        scores = tf.where(anchors_in_pixels(anchors), float("nan"), found.scores)
        found = found._replace(scores=scores)
    return Detections(*(field[0] for field in found)) if one_image else found


def decode_candidates(
    candidates: Candidates, deltas: tf.Tensor, anchors: tf.Tensor, scaling: Sequence[float]
) -> tf.Tensor:
    """`[B, T, 4]` boxes from `[B, N, 4]` or `[B, N, classes, 4]` deltas. Broken ones are zeros."""
    rows = candidates.anchors
    own_anchors = take(anchors, rows) if anchors.shape.rank == 3 else tf.gather(anchors, rows)
    if deltas.shape.rank == 4:
        batch, count, classes, _ = shape_of(deltas)
        deltas = tf.reshape(deltas, [batch, count * classes, 4])
        rows = rows * classes + tf.maximum(candidates.labels - 1, 0)
    return finite_boxes(decode_boxes(take(deltas, rows), own_anchors, scaling=scaling))[0]


def sides_in_image(boxes: tf.Tensor) -> tf.Tensor:
    """The `[..., 2]` height and width of the part of each box that lies inside the image."""
    inside = tf.clip_by_value(boxes, 0, 1)
    return inside[..., 2:] - inside[..., :2]
