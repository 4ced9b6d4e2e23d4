"""Augmentation as stateless ops: zoom and crop, flip, mosaic and colour.

Zooming and cropping only choose a window. The pixels are resampled once, straight to the net's
size, and the colours change on that small image.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_anchors.data.windows import WHOLE, holds_centre, random_window, seen_through, ssd_window
from tf_anchors.graph import TensorLike, as_tensor, op, run_as_graph
from tf_anchors.ops.boxes import as_boxes

_FILL = 115.0  # the mean grey of photos
_MOSAIC_ZOOM = 0.7
_YIQ = np.array(
    [[0.299, 0.596, 0.211], [0.587, -0.274, -0.523], [0.114, -0.322, 0.312]], np.float32
)


class Example(NamedTuple):
    """An image `[H, W, 3]` of RGB in 0..255, with its boxes `[M, 4]` and labels `[M]`."""

    image: tf.Tensor
    boxes: tf.Tensor
    labels: tf.Tensor


@op
def augment(
    image: TensorLike,
    boxes: TensorLike,
    labels: TensorLike,
    seed: TensorLike,
    shape: tuple[int, int],
    *,
    style: str = "ssd",
    zoom_and_crop: TensorLike = True,
    half_pixel_centres: bool = True,
) -> Example:
    """Makes one training example.

    Args:
        image: `[H, W, 3]` RGB in 0..255.
        boxes: `[M, 4]`.
        labels: `[M]`.
        seed: Two ints. The same seed gives the same result.
        shape: The (height, width) to return.
        style: `"ssd"` zooms out up to 4 times and crops, as in the paper. `"jitter"` zooms by
            0.6 to 1.5 and shifts, which suits short runs.
        zoom_and_crop: If false, the whole image is kept, and only colour and flip change.
        half_pixel_centres: False resamples as TF1 did.

    Returns:
        Float32 `[*shape, 3]` in 0..255, not yet normalised, and the boxes and labels that it
        still shows.

    >>> image, boxes, labels = augment(tf.zeros([48, 64, 3]), [[0, 0, 1, 1]], [2], (0, 1), (30, 40))
    >>> image.shape, labels.numpy().tolist()
    (TensorShape([30, 40, 3]), [2])
    """
    if style not in ("ssd", "jitter"):
        raise ValueError(f"style must be 'ssd' or 'jitter', not {style!r}.")
    example = Example(tf.convert_to_tensor(image), as_boxes(boxes), as_tensor(labels, tf.int32))
    switches = as_tensor(seed, tf.int64), as_tensor(zoom_and_crop, tf.bool)
    options = {"shape": tuple(shape), "style": style, "half_pixel_centres": half_pixel_centres}
    return run_as_graph(_augment, example, *switches, **options)


def _augment(
    example: Example,
    seed: tf.Tensor,
    zoom_and_crop: tf.Tensor,
    *,
    shape: tuple[int, int],
    style: str,
    half_pixel_centres: bool,
) -> Example:
    window_seed, seed = tf.unstack(tf.random.split(seed, 2))
    window = (ssd_window if style == "ssd" else random_window)(example.boxes, window_seed)
    window = tf.where(zoom_and_crop, window, WHOLE)
    uniform = tf.random.stateless_uniform([9], seed)
    image, boxes, shown = _view(example, window, uniform[8] < 0.5, shape, half_pixel_centres)
    if style == "ssd":
        shown = holds_centre(window, example.boxes)
    kept = (tf.boolean_mask(values, shown) for values in (boxes, example.labels))
    return Example(_recolour(image, shape, uniform[:8]), *kept)


@op
def mosaic(
    examples: Sequence[Example], seed: TensorLike, shape: tuple[int, int], half_pixel_centres: bool
) -> Example:
    """A view of each of four examples, around a random point: more objects for the same work."""
    seed, *window_seeds = tf.unstack(tf.random.split(as_tensor(seed, tf.int64), 5))
    uniform = tf.random.stateless_uniform([14], seed)
    size = tf.constant(shape, tf.float32)
    cut = tf.round((0.3 + 0.4 * uniform[8:10]) * size)
    tiles = []
    for k, example in enumerate(examples):
        is_far = [k >= 2, k % 2 == 1]
        start, sides = tf.where(is_far, cut, 0.0), tf.where(is_far, size - cut, cut)
        window = random_window(example.boxes, window_seeds[k], sides / size / _MOSAIC_ZOOM)
        flip, pixels = uniform[10 + k] < 0.5, tf.cast(sides, tf.int32)
        image, boxes, shown = _view(example, window, flip, pixels, half_pixel_centres)
        boxes = boxes * tf.tile(sides / size, [2]) + tf.tile(start / size, [2])
        tiles.append((image, boxes, example.labels, shown))
    images, *objects = zip(*tiles, strict=True)
    image = tf.concat([tf.concat(images[:2], 1), tf.concat(images[2:], 1)], 0)
    boxes, labels, shown = (tf.concat(parts, 0) for parts in objects)
    kept = (tf.boolean_mask(values, shown) for values in (boxes, labels))
    return Example(_recolour(image, shape, uniform[:8]), *kept)


def _view(
    example: Example,
    window: tf.Tensor,
    flip: tf.Tensor,
    shape: TensorLike,
    half_pixel_centres: bool,
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The window's pixels as `[*shape, 3]`, all boxes in its coordinates, and which it shows."""
    boxes, shown = seen_through(window, example.boxes)
    ymin, xmin, ymax, xmax = tf.unstack(boxes, 4, axis=1)
    boxes = tf.where(flip, tf.stack([ymin, 1 - xmax, ymax, 1 - xmin], 1), boxes)

    size, count = tf.cast(tf.shape(example.image)[:2], tf.float32), tf.cast(shape, tf.float32)
    centre = 0.5 if half_pixel_centres else 0.0  # how far into a pixel its centre is
    # Enlarging puts the outer samples just outside the image, where they would turn grey.
    border = tf.cast(tf.reduce_any(size <= count), tf.float32)
    padding = tf.cast(border, tf.int32) * [[1, 1], [1, 1], [0, 0]]
    image = tf.pad(example.image, padding, "SYMMETRIC")

    def sample(index: TensorLike) -> tf.Tensor:
        """Where an output pixel is read, as a fraction of the last input pixel's index."""
        place = window[:2] + (index + centre) / count * (window[2:] - window[:2])
        return (place * size - centre + border) / (size + 2 * border - 1)

    (top, left), (bottom, right) = tf.unstack(sample(0.0)), tf.unstack(sample(count - 1))
    ends = tf.where(flip, [top, right, bottom, left], [top, left, bottom, right])
    image = tf.image.crop_and_resize(image[None], ends[None], [0], shape, extrapolation_value=_FILL)
    return tf.squeeze(image, 0), boxes, shown


def _recolour(image: tf.Tensor, shape: tuple[int, int], uniform: tf.Tensor) -> tf.Tensor:
    """Changes each of brightness, contrast, saturation and hue half of the time, in one pass."""
    change = tf.where(uniform[:4] < 0.5, 0.0, 2 * uniform[4:] - 1) * [32, 0.5, 0.5, np.radians(18)]
    brightness, contrast, saturation, hue = tf.unstack(change)
    cos, sin = (1 + saturation) * tf.cos(hue), (1 + saturation) * tf.sin(hue)
    turn = tf.convert_to_tensor([[1.0, 0.0, 0.0], [0.0, cos, sin], [0.0, -sin, cos]])
    matrix = (1 + contrast) * tf.matmul(tf.matmul(_YIQ, turn), np.linalg.inv(_YIQ))
    pixels = tf.matmul(tf.reshape(image, [-1, 3]), matrix) + brightness
    return tf.reshape(tf.clip_by_value(pixels, 0, 255), [*shape, 3])
