"""Decodes JPEG and PNG bytes inside a graph, for servers that have no Python."""

import numpy as np
import tensorflow as tf

from tf_anchors.data.images import MAX_PIXELS, WHITES
from tf_anchors.graph import require

_HEAD = 2**17  # EXIF comes early in a JPEG, and takes at most 64 kB
_ORIENTATION = 0x0112
_MOST_TAGS = 256
_DEEP_GREY = 0x1000  # in a PNG's header: 16 bits, colour type 0


def decode_upright(data: tf.Tensor) -> tf.Tensor:
    """A scalar string to uint8 `[H, W, 3]`, turned as its EXIF tag says.

    The size is checked in the header first, since a decoder allocates whatever that claims.
    """
    head = tf.strings.substr(data, 0, _HEAD)
    jpeg = tf.equal(tf.strings.substr(head, 0, 2), b"\xff\xd8")
    png = tf.equal(tf.strings.substr(head, 0, 4), b"\x89PNG")
    data = require(data, jpeg | png, "The image is neither JPEG nor PNG.")
    size = tf.cond(
        jpeg,
        lambda: tf.image.extract_jpeg_shape(data, tf.int64)[:2],
        lambda: _numbers(head, tf.constant([20, 16]), 4, tf.constant(True)),
    )
    small = tf.reduce_prod(tf.cast(size, tf.float64)) <= MAX_PIXELS
    data = require(data, small, f"The image is {{}}, more than {MAX_PIXELS:,} pixels.", size)
    depth_and_colour = _numbers(head, tf.constant([24]), 2, tf.constant(True))[0]
    image = tf.cond(
        png & tf.equal(depth_and_colour, _DEEP_GREY),
        lambda: _decode_deep_grey(data),
        # It reads PNG too. The accurate method is Pillow's, and so the one that training saw.
        lambda: tf.io.decode_jpeg(data, channels=3, dct_method="INTEGER_ACCURATE"),
    )

    turn = _orientation(head, tf.where(jpeg, b"Exif\0\0", b"eXIf"))
    image = tf.cond(turn >= 5, lambda: tf.transpose(image, [1, 0, 2]), lambda: image)
    flips = [tf.reduce_any(tf.equal(turn, turns)) for turns in ([3, 4, 7, 8], [2, 3, 6, 7])]
    return tf.ensure_shape(tf.reverse(image, tf.where(flips)[:, 0]), [None, None, 3])


def _decode_deep_grey(data: tf.Tensor) -> tf.Tensor:
    """A 16-bit grey PNG, scaled as `load_image` scales it."""
    values = tf.cast(tf.io.decode_png(data, channels=1, dtype=tf.uint16), tf.float32)
    whites = tf.constant(WHITES, tf.float32)
    white = tf.reduce_min(tf.where(whites >= tf.reduce_max(values), whites, whites[-1]))
    return tf.tile(tf.cast(tf.round(values * (255 / white)), tf.uint8), [1, 1, 3])


def _orientation(head: tf.Tensor, marker: tf.Tensor) -> tf.Tensor:
    """The tag's value from 1 to 8, or 0. After `marker` comes a TIFF header and a table of tags."""
    tiff = tf.raw_ops.StringSplitV2(input=[head], sep=marker, maxsplit=1).values
    tiff = tf.concat([tiff, [""], [""]], 0)[1]
    big = tf.equal(tf.strings.substr(tiff, 0, 2), "MM")
    table = _numbers(tiff, tf.constant([4]), 4, big)
    tags = table + 2 + 12 * tf.range(tf.minimum(_numbers(tiff, table, 2, big)[0], _MOST_TAGS))
    values = _numbers(tiff, tags + 8, 2, big)
    found = tf.equal(_numbers(tiff, tags, 2, big), _ORIENTATION) & (values <= 8)
    return tf.cast(tf.reduce_max(tf.pad(tf.boolean_mask(values, found), [[0, 1]])), tf.int32)


def _numbers(data: tf.Tensor, starts: tf.Tensor, width: int, big_endian: tf.Tensor) -> tf.Tensor:
    """The unsigned numbers of `width` bytes at `[R]` offsets, as int64. Past the end is 0."""
    octets = tf.io.decode_raw(data + b"\0", tf.uint8)
    places = tf.cast(starts, tf.int64)[:, None] + tf.range(width, dtype=tf.int64)
    digits = tf.cast(tf.gather(octets, tf.minimum(places, tf.size(octets, tf.int64) - 1)), tf.int64)
    weights = 256 ** np.arange(width, dtype=np.int64)
    return tf.reduce_sum(digits * tf.where(big_endian, weights[::-1], weights), axis=1)
