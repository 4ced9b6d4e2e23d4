"""Random windows on an image, as boxes `[4]` in its coordinates. They may reach outside it."""

import math

import tensorflow as tf

from tf_anchors.graph import TensorLike
from tf_anchors.ops.boxes import centre_form, pairwise_iou

WHOLE = (0.0, 0.0, 1.0, 1.0)

_ZOOMS = (0.6, 1.5)
_STRETCH = 0.15  # the most that is added to the log of one side, and taken from the other's
_OVERHANG = 0.1  # how far a window may shift past the border
_LEAST_SHOWN = 0.3  # of an object's area

_MAX_ZOOM_OUT = 4.0
_CROP_IOUS = (0.0, 0.1, 0.3, 0.5, 0.7, 0.9, 2.0)  # no crop reaches the last, so it keeps all
_TRIALS = 50


def random_window(boxes: tf.Tensor, seed: tf.Tensor, share: TensorLike = None) -> tf.Tensor:
    """A mild zoom in or out, a stretch and a shift.

    Args:
        boxes: The image's objects, `[M, 4]`.
        seed: Two ints.
        share: For a window that fills only part of the net's input: its (height, width) as shares
            of that input. It is placed on one of the objects.
    """
    zoom, stretch, chosen, *place = tf.unstack(tf.random.stateless_uniform([5], seed))
    low, high = map(math.log, _ZOOMS)
    sides = tf.exp(
        -(low + zoom * (high - low)) + (2 * stretch - 1) * _STRETCH * tf.constant([1.0, -1.0])
    )
    sides *= 1.0 if share is None else share
    first, last = tf.minimum(1 - sides, 0.0) - _OVERHANG, tf.maximum(1 - sides, 0.0) + _OVERHANG
    if share is None:
        corner = first + tf.stack(place) * (last - first)
    else:
        index = tf.cast(chosen * tf.cast(tf.shape(boxes)[0], tf.float32), tf.int32)
        box = tf.concat([boxes, [WHOLE]], 0)[index]  # the last serves an image with no objects
        corner = (box[:2] + box[2:]) / 2 - sides * (0.25 + 0.5 * tf.stack(place))
        corner = tf.clip_by_value(corner, first, last)
    return tf.concat([corner, corner + sides], 0)


def ssd_window(boxes: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    """The SSD paper's: a zoom out, half of the time, and then a crop.

    The crop is the first of 50 that holds some object's centre and has at least a randomly
    chosen IoU with it. If none does, there is no crop.
    """
    uniform = tf.random.stateless_uniform([_TRIALS + 2, 4], seed)
    zoom = tf.where(uniform[0, 0] < 0.5, 1.0, 1 + uniform[0, 1] * (_MAX_ZOOM_OUT - 1))
    origin = uniform[0, 2:] * (1 - zoom)
    canvas = tf.concat([origin, origin + zoom], 0)
    least = tf.gather(_CROP_IOUS, tf.cast(uniform[1, 0] * len(_CROP_IOUS), tf.int32))

    sides = 0.3 + 0.7 * uniform[2:, :2]  # [T, 2]
    corner = uniform[2:, 2:] * (1 - sides)
    crops = tf.tile(origin, [2]) + zoom * tf.concat([corner, corner + sides], 1)
    good = holds_centre(crops[:, None], boxes) & (pairwise_iou(crops, boxes) >= least)  # [T, M]
    good = tf.reduce_any(good, 1) & (tf.reduce_max(sides, 1) <= 2 * tf.reduce_min(sides, 1))
    return tf.concat([tf.boolean_mask(crops, good), canvas[None]], 0)[0]


def seen_through(window: tf.Tensor, boxes: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """`[M, 4]` boxes in a window's coordinates, clipped, and whether it shows enough of each."""
    moved = (boxes - tf.tile(window[:2], [2])) / tf.tile(window[2:] - window[:2], [2])
    clipped = tf.clip_by_value(moved, 0, 1)
    return clipped, _area(clipped) > _LEAST_SHOWN * _area(moved)


def holds_centre(windows: tf.Tensor, boxes: tf.Tensor) -> tf.Tensor:
    """Whether each box's centre lies in its window. The two broadcast."""
    y, x, _, _ = centre_form(boxes)
    top, left, bottom, right = tf.unstack(windows, 4, axis=-1)
    return (top < y) & (y < bottom) & (left < x) & (x < right)


def _area(boxes: tf.Tensor) -> tf.Tensor:
    return tf.reduce_prod(boxes[:, 2:] - boxes[:, :2], axis=1)
