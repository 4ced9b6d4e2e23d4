"""The SSD paper's augmentation, as stateless ops: colour, zoom out, crop and flip.

Zooming out and cropping only choose a window, which may reach outside the image. The pixels are
resampled once, straight to the net's size, and the colours change on that small image.
"""

import numpy as np
import tensorflow as tf

from tf_anchors.graph import TensorLike, as_tensor, op, run_as_graph
from tf_anchors.ops.boxes import as_boxes, centre_form, pairwise_iou

_MAX_ZOOM_OUT = 4.0
_CROP_IOUS = (0.0, 0.1, 0.3, 0.5, 0.7, 0.9, 2.0)  # no crop reaches the last, so it keeps all
_TRIALS = 50
_FILL = 115.0  # the mean grey of photos
_WHOLE = (0.0, 0.0, 1.0, 1.0)
_YIQ = np.array(
    [[0.299, 0.596, 0.211], [0.587, -0.274, -0.523], [0.114, -0.322, 0.312]], np.float32
)


@op
def augment(
    image: TensorLike,
    boxes: TensorLike,
    labels: TensorLike,
    seed: TensorLike,
    shape: tuple[int, int],
    *,
    reframe: TensorLike = True,
    half_pixel_centres: bool = True,
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Makes one training example.

    Args:
        image: `[H, W, 3]` RGB in 0..255.
        boxes: `[M, 4]`.
        labels: `[M]`.
        seed: Two ints. The same seed gives the same result.
        shape: The (height, width) to return.
        reframe: If false, the whole image is kept, and only colour and flip change.
        half_pixel_centres: False resamples as TF1 did.

    Returns:
        Float32 `[*shape, 3]` in 0..255, and the boxes and labels whose centres it still shows.

    >>> image, boxes, labels = augment(tf.zeros([48, 64, 3]), [[0, 0, 1, 1]], [2], (0, 1), (30, 40))
    >>> image.shape, labels.numpy().tolist()
    (TensorShape([30, 40, 3]), [2])
    """
    tensors = tf.convert_to_tensor(image), as_boxes(boxes), as_tensor(labels, tf.int32)
    switches = as_tensor(seed, tf.int64), as_tensor(reframe, tf.bool)
    centre = 0.5 if half_pixel_centres else 0.0
    return run_as_graph(_augment, *tensors, *switches, shape=tuple(shape), centre=centre)


def _augment(
    image: tf.Tensor,
    boxes: tf.Tensor,
    labels: tf.Tensor,
    seed: tf.Tensor,
    reframe: tf.Tensor,
    *,
    shape: tuple[int, int],
    centre: float,
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    seeds = tf.unstack(tf.random.split(seed, 2))
    window = tf.where(reframe, random_window(boxes, seeds[0]), _WHOLE)
    boxes, shown = seen_through(window, boxes)
    luck = tf.random.stateless_uniform([9], seeds[1])
    flip = luck[8] < 0.5
    boxes = tf.where(
        flip, tf.gather(boxes, [0, 3, 2, 1], axis=1) * [1, -1, 1, -1] + [0, 1, 0, 1], boxes
    )

    image = _recolour(tf.reshape(_resample(image, window, shape, centre), [-1, 3]), luck)
    image = tf.reverse(tf.reshape(image, [*shape, 3]), tf.ones([tf.cast(flip, tf.int32)], tf.int32))
    return image, tf.boolean_mask(boxes, shown), tf.boolean_mask(labels, shown)


def _resample(
    image: tf.Tensor, window: tf.Tensor, shape: tuple[int, int], centre: float
) -> tf.Tensor:
    """What the window shows, resized to `[1, *shape, 3]`. A pixel's centre is `centre` into it."""
    size = tf.cast(tf.shape(image)[:2], tf.float32)
    # Enlarging puts the outer samples just outside the image, where they would turn grey.
    border = tf.cast(tf.reduce_any(size <= shape), tf.float32)
    image = tf.pad(image, tf.cast(border, tf.int32) * [[1, 1], [1, 1], [0, 0]], "SYMMETRIC")
    # The op wants the first and the last sample, as fractions of the last pixel's index.
    ends = (np.array([[0, 0], np.subtract(shape, 1)], np.float32) + centre) / np.array(
        shape, np.float32
    )
    ends = (window[:2] + ends * (window[2:] - window[:2])) * size - centre
    ends = tf.reshape((ends + border) / (size + 2 * border - 1), [1, 4])
    return tf.image.crop_and_resize(image[None], ends, [0], shape, extrapolation_value=_FILL)


def random_window(boxes: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    """A zoom out, half of the time, and then a crop: a box `[4]` in the image's coordinates.

    The crop is the first of 50 that holds some object's centre and has at least a randomly
    chosen IoU with it. If none does, there is no crop.
    """
    luck = tf.random.stateless_uniform([_TRIALS + 2, 4], seed)
    zoom = tf.where(luck[0, 0] < 0.5, 1.0, 1 + luck[0, 1] * (_MAX_ZOOM_OUT - 1))
    origin = luck[0, 2:] * (1 - zoom)
    canvas = tf.concat([origin, origin + zoom], 0)
    least = tf.gather(_CROP_IOUS, tf.cast(luck[1, 0] * len(_CROP_IOUS), tf.int32))

    sides = 0.3 + 0.7 * luck[2:, :2]  # [T, 2]
    corner = luck[2:, 2:] * (1 - sides)
    crops = tf.tile(origin, [2]) + zoom * tf.concat([corner, corner + sides], 1)
    good = _holds_centre(crops[:, None], boxes) & (pairwise_iou(crops, boxes) >= least)  # [T, M]
    good = tf.reduce_any(good, 1) & (tf.reduce_max(sides, 1) <= 2 * tf.reduce_min(sides, 1))
    return tf.concat([tf.boolean_mask(crops, good), canvas[None]], 0)[0]


def seen_through(window: tf.Tensor, boxes: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """`[M, 4]` boxes in a window's coordinates, clipped, and whether it holds their centres."""
    moved = (boxes - tf.tile(window[:2], [2])) / tf.tile(window[2:] - window[:2], [2])
    return tf.clip_by_value(moved, 0, 1), _holds_centre(window, boxes)


def _holds_centre(windows: tf.Tensor, boxes: tf.Tensor) -> tf.Tensor:
    y, x, _, _ = centre_form(boxes)
    top, left, bottom, right = tf.unstack(windows, 4, axis=-1)
    return (top < y) & (y < bottom) & (left < x) & (x < right)


def _recolour(pixels: tf.Tensor, luck: tf.Tensor) -> tf.Tensor:
    """Changes each of brightness, contrast, saturation and hue half of the time, in one pass."""
    change = tf.where(luck[:4] < 0.5, 0.0, 2 * luck[4:8] - 1) * [32, 0.5, 0.5, np.radians(18)]
    brightness, contrast, saturation, hue = tf.unstack(change)
    cos, sin = (1 + saturation) * tf.cos(hue), (1 + saturation) * tf.sin(hue)
    turn = tf.convert_to_tensor([[1.0, 0.0, 0.0], [0.0, cos, sin], [0.0, -sin, cos]])
    matrix = (1 + contrast) * tf.matmul(tf.matmul(_YIQ, turn), np.linalg.inv(_YIQ))
    return tf.clip_by_value(tf.matmul(pixels, matrix) + brightness, 0, 255)
