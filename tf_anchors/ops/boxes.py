"""Box arithmetic. Boxes are `(ymin, xmin, ymax, xmax)`, and results are float32."""

import math
from collections.abc import Sequence
from typing import Literal, get_args

import tensorflow as tf

from tf_anchors.graph import TensorLike, as_tensor, op, run_as_graph
from tf_anchors.matching.geometry import TINY, as_boxes, centre_form, corners, iou_table

BoxFormat = Literal["yxyx", "xyxy", "xywh", "cxcywh"]

PRIOR_SCALING = (0.1, 0.1, 0.2, 0.2)
"""What SSD divides `(dx, dy, dw, dh)` by."""

MAX_LOG_GROWTH = math.log(1000 / 16)
"""Decoding grows a side at most 62.5 times, the cap that Detectron uses."""

_MANY_BOXES = 30_000  # from here, a transpose repays its start-up cost against a stack


def from_columns(columns: Sequence[tf.Tensor]) -> tf.Tensor:
    """The inverse of `corners`."""
    if (columns[0].shape.num_elements() or 0) < _MANY_BOXES:
        return tf.stack(columns, axis=-1)
    stacked = tf.stack(columns)
    return tf.transpose(stacked, [*range(1, stacked.shape.rank), 0])


def from_centres(y: tf.Tensor, x: tf.Tensor, height: tf.Tensor, width: tf.Tensor) -> tf.Tensor:
    """The inverse of `centre_form`."""
    half_y, half_x = height * 0.5, width * 0.5
    return from_columns([y - half_y, x - half_x, y + half_y, x + half_x])


@op
def pairwise_iou(a: TensorLike, b: TensorLike) -> tf.Tensor:
    """The intersection over union of every box of `a` with every box of `b`.

    Args:
        a: `[..., M, 4]` or a grid.
        b: `[..., N, 4]` or a grid. Leading axes broadcast.

    Returns:
        `[..., M, N]`, with 0 for a box that has no area.

    >>> pairwise_iou([[0, 0, 1, 1]], [[0, 0, 1, 0.5], [2, 2, 3, 3]]).numpy().tolist()
    [[0.5, 0.0]]
    """
    return run_as_graph(iou_table, as_boxes(a, "a"), as_boxes(b, "b"))


@op
def encode_boxes(
    boxes: TensorLike, anchors: TensorLike, *, scaling: Sequence[float] = PRIOR_SCALING
) -> tf.Tensor:
    """The deltas that move each anchor onto its box.

    Args:
        boxes: `[..., 4]`.
        anchors: `[..., 4]` or a grid; broadcasts against `boxes`.
        scaling: What to divide each delta by.

    Returns:
        `[..., 4]` as `(dx, dy, dw, dh)`. A box with no area gives finite deltas.

    >>> encode_boxes([0, 0.5, 1, 1.5], [0, 0, 1, 1]).numpy().tolist()
    [5.0, 0.0, 0.0, 0.0]
    """
    pair = as_boxes(boxes), as_boxes(anchors, "anchors")
    return run_as_graph(_encode, *pair, scaling=tuple(scaling))


def _encode(boxes: tf.Tensor, anchors: tf.Tensor, *, scaling: Sequence[float]) -> tf.Tensor:
    y, x, height, width = centre_form(boxes)
    anchor_y, anchor_x, anchor_height, anchor_width = centre_form(anchors)
    deltas = [
        (x - anchor_x) / anchor_width,
        (y - anchor_y) / anchor_height,
        tf.math.log(tf.maximum(width / anchor_width, TINY)),
        tf.math.log(tf.maximum(height / anchor_height, TINY)),
    ]
    return from_columns([delta / scale for delta, scale in zip(deltas, scaling, strict=True)])


@op
def decode_boxes(
    deltas: TensorLike, anchors: TensorLike, *, scaling: Sequence[float] = PRIOR_SCALING
) -> tf.Tensor:
    """The inverse of `encode_boxes`. A side grows to at most 62.5 times its anchor's.

    Args:
        deltas: `[..., 4]` as `(dx, dy, dw, dh)`.
        anchors: `[..., 4]` or a grid; broadcasts against `deltas`.
        scaling: What the deltas were divided by.

    Returns:
        `[..., 4]` boxes, not clipped.

    >>> decode_boxes([5, 0, 0, 0], [0, 0, 1, 1]).numpy().tolist()
    [0.0, 0.5, 1.0, 1.5]
    """
    pair = as_boxes(deltas, "deltas"), as_boxes(anchors, "anchors")
    return run_as_graph(_decode, *pair, scaling=tuple(scaling))


def _decode(deltas: tf.Tensor, anchors: tf.Tensor, *, scaling: Sequence[float]) -> tf.Tensor:
    dx, dy, dw, dh = (d * scale for d, scale in zip(corners(deltas), scaling, strict=True))
    y, x, height, width = centre_form(anchors)
    return from_centres(
        y + dy * height,
        x + dx * width,
        height * tf.exp(tf.minimum(dh, MAX_LOG_GROWTH)),
        width * tf.exp(tf.minimum(dw, MAX_LOG_GROWTH)),
    )


@op
def convert_boxes(
    boxes: TensorLike,
    source: BoxFormat = "yxyx",
    target: BoxFormat = "yxyx",
    *,
    source_shape: TensorLike = None,
    target_shape: TensorLike = None,
) -> tf.Tensor:
    """Converts between box formats, and between pixels and normalised coordinates.

    Args:
        boxes: `[..., 4]`.
        source: `"yxyx"` (this library's), `"xyxy"`, `"xywh"` (COCO) or `"cxcywh"` (YOLO).
        target: The same choices.
        source_shape: The image's (height, width) if `boxes` are in pixels.
        target_shape: The image's (height, width) to get pixels.

    Returns:
        `[..., 4]`.

    >>> convert_boxes([50, 0, 100, 25], "xywh", source_shape=(100, 200)).numpy().tolist()
    [0.0, 0.25, 0.25, 0.75]
    """
    for name in (source, target):
        if name not in get_args(BoxFormat):
            raise ValueError(f"Unknown box format {name!r}. Use one of {get_args(BoxFormat)}.")
    shapes = (None if shape is None else as_tensor(shape) for shape in (source_shape, target_shape))
    return run_as_graph(_convert, as_boxes(boxes), *shapes, source=source, target=target)


def _convert(
    boxes: tf.Tensor, before: tf.Tensor | None, after: tf.Tensor | None, *, source: str, target: str
) -> tf.Tensor:
    def along(axis: int, first: tf.Tensor, second: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Converts the two numbers that a box has for one axis."""
        if source == "cxcywh":
            half = second * 0.5
            low, high = first - half, first + half
        else:
            low, high = first, first + second if source == "xywh" else second
        if before is not None:
            side = tf.unstack(before, 2)[axis]
            low, high = low / side, high / side
        if after is not None:
            side = tf.unstack(after, 2)[axis]
            low, high = low * side, high * side
        if target == "cxcywh":
            return (low + high) * 0.5, high - low
        return low, high - low if target == "xywh" else high

    def y_first(columns: Sequence[tf.Tensor], format: str) -> list[tf.Tensor]:
        """Swaps x and y for a format that has x first. It is its own inverse."""
        return [columns[k] for k in ((0, 1, 2, 3) if format == "yxyx" else (1, 0, 3, 2))]

    y1, x1, y2, x2 = y_first(corners(boxes), source)
    (y1, y2), (x1, x2) = along(0, y1, y2), along(1, x1, x2)
    return from_columns(y_first([y1, x1, y2, x2], target))
