"""The proposals of Faster R-CNN's region proposal network."""

from collections.abc import Sequence

import tensorflow as tf

from tf_anchors.anchors.grid import AnchorGrid
from tf_anchors.graph import TensorLike, as_tensor, op, run_as_graph, shape_of
from tf_anchors.ops.detection import decode_candidates, sides_in_image
from tf_anchors.ops.heads import as_heads, check_heads, objectness
from tf_anchors.ops.nms import Detections, Suppression, checked_count
from tf_anchors.ops.scoring import Candidates, Scoring

_ROUNDING = 1e-3  # in pixels: a side of exactly `min_size` passes, however normalising rounded it


@op
def propose(
    logits: TensorLike,
    deltas: TensorLike,
    grid: AnchorGrid,
    *,
    pre_nms: int = 6000,
    post_nms: int = 300,
    iou_threshold: float = 0.7,
    min_size: float = 16,
    portable: bool = False,
    scaling: Sequence[float] = (1, 1, 1, 1),
) -> Detections:
    """Takes the best anchors, decodes and clips them, drops the small ones and suppresses the rest.

    All levels compete with each other, and equal scores go by anchor. An anchor whose score or box
    is NaN is dropped.

    Args:
        logits: `[..., N, 1]` objectness, or `[..., N, 2]` with background first. A batch axis is
            optional, and a list of each level's `[B, H, W, A, C]` serves too.
        deltas: The same with 4 in place of C.
        grid: The anchors, which also give the image's size.
        pre_nms: How many of each image's best anchors take part.
        post_nms: K, the most to keep per image.
        iou_threshold: A box is suppressed by a better one that it overlaps more than this.
        min_size: The least height and width of a clipped box, in pixels.
        portable: See `detect`.
        scaling: See `decode_boxes`. Give `assign_targets` the same.

    Returns:
        `Detections` whose labels are all 1.

    >>> from tf_anchors import AnchorLevel
    >>> grid = AnchorGrid([AnchorLevel([(32, 32)], stride=32)], [(1, 2)], (32, 40))
    >>> found = propose([[1.0], [2.0]], tf.zeros([2, 4]), grid, post_nms=2)
    >>> found.count.numpy().tolist()  # only 8 pixels of the better box are in the image
    1
    """
    if not isinstance(grid, AnchorGrid):
        raise ValueError(
            f"grid must be an AnchorGrid, not {type(grid).__name__}, since min_size needs the "
            "image's size. For a list of anchors, use detect with activation='sigmoid'."
        )
    if not (pre_nms >= 1 and 0 <= iou_threshold <= 1 and min_size >= 0):
        raise ValueError(
            f"pre_nms ({pre_nms}) must be at least 1, iou_threshold ({iou_threshold}) must lie in "
            f"0 to 1, and min_size ({min_size}) cannot be negative."
        )
    keep, limit = checked_count("post_nms", post_nms), int(min(pre_nms, tf.int32.max))
    anchors = grid.boxes
    logits, deltas = as_heads(logits, deltas, anchors.shape[0])
    return run_as_graph(
        _propose,
        tf.stop_gradient(objectness(logits)),
        tf.stop_gradient(deltas),
        anchors,
        as_tensor(grid.img_shape),
        tf.constant([min_size - _ROUNDING, iou_threshold], tf.float32),
        suppression=Suppression(Scoring("sigmoid"), keep, portable, limit),
        scaling=tuple(scaling),
    )


def _propose(
    logits: tf.Tensor,
    deltas: tf.Tensor,
    anchors: tf.Tensor,
    img_shape: tf.Tensor,
    thresholds: tf.Tensor,
    *,
    suppression: Suppression,
    scaling: Sequence[float],
) -> Detections:
    logits = check_heads(logits[..., None], deltas, shape_of(anchors)[0])
    one_image = logits.shape.rank == 2
    if one_image:
        logits, deltas = logits[None], deltas[None]
    min_size, overlap = tf.unstack(thresholds, 2)

    def decode(candidates: Candidates) -> tuple[tf.Tensor, tf.Tensor]:
        boxes = decode_candidates(candidates, deltas, anchors, scaling)
        shorter = tf.reduce_min(sides_in_image(boxes) * img_shape, axis=-1)
        scores = tf.where(shorter > tf.maximum(min_size, 0.0), candidates.scores, 0.0)
        return tf.clip_by_value(boxes, 0, 1), scores

    found = suppression(logits, decode, tf.constant(0.0), overlap)
    return Detections(*(field[0] for field in found)) if one_image else found
