"""Greedy non-maximum suppression of all classes at once, in order of falling score.

A score of 0 marks what is no candidate. Both functions return the best K survivors of each image:
their scores `[B, K]`, zero padded, and their places `[B, K]`. The lowest place wins a tie.
"""

import tensorflow as tf

from tf_anchors.graph import TensorLike, shape_of
from tf_anchors.ops.boxes import corners, iou
from tf_anchors.ops.pairs import true_positions

_TILE = 256


def suppress_sorted(
    scores: tf.Tensor, boxes: tf.Tensor, labels: tf.Tensor | None, threshold: TensorLike, keep: int
) -> tuple[tf.Tensor, tf.Tensor]:
    """Runs TensorFlow's kernel on `[B, T]` falling scores and `[B, T, 4]` boxes.

    The kernel's time grows with images x classes x boxes, however few are candidates. So each
    label that occurs in an image becomes an image of its own, with only its own boxes.
    Without `[B, T]` labels, all of an image's boxes compete.
    """
    batch, width = shape_of(scores)
    places = tf.cast(true_positions(tf.reshape(scores > 0, [-1])), tf.int32)
    groups = tf.truncatediv(places, width)
    if labels is not None:
        groups += batch * tf.gather(tf.reshape(labels, [-1]), places)
        order = tf.argsort(groups, stable=True)
        places, groups = tf.gather(places, order), tf.gather(groups, order)
    sizes = tf.unique_with_counts(groups).count  # [G]
    starts, longest = tf.cumsum(sizes, exclusive=True), tf.maximum(tf.reduce_max(sizes), 1)
    members = tf.minimum(starts[:, None] + tf.range(longest), tf.size(places) - 1)  # [G, L]
    # The kernel breaks ties in no stated order, so it gets ranks for scores: 1 for the last.
    ranks = tf.cast(sizes[:, None] - tf.range(longest), tf.float32)
    most = tf.minimum(longest, keep)
    kept = tf.image.combined_non_max_suppression(
        tf.gather(tf.reshape(boxes, [-1, 1, 4]), tf.gather(places, members)),
        ranks[..., None],
        most,
        most,
        threshold,
        score_threshold=0.5,
        clip_boxes=False,
    ).nmsed_scores
    cells = tf.where(kept > 0)
    alive = tf.gather(starts + sizes, cells[:, 0]) - tf.cast(tf.gather_nd(kept, cells), tf.int32)
    alive = tf.gather(places, alive)
    left = tf.scatter_nd(
        alive[:, None], tf.gather(tf.reshape(scores, [-1]), alive), [batch * width]
    )
    return tf.math.top_k(tf.pad(tf.reshape(left, [batch, width]), [[0, 0], [0, keep]]), keep)


def suppress_in_tiles(
    scores: tf.Tensor, boxes: tf.Tensor, threshold: TensorLike, keep: int
) -> tuple[tf.Tensor, tf.Tensor]:
    """Works through the candidates a tile at a time, in ops that XLA, LiteRT and ONNX all have.

    It takes `[B, n, C]` scores and `[B, n, 4]` boxes. Places are in the flattened `[n, C]`.
    """
    batch, count, classes = shape_of(scores)
    flat = tf.pad(tf.reshape(scores, [batch, count * classes]), [[0, 0], [0, _TILE]])
    position = tf.range(count * classes + _TILE)
    earlier = tf.range(keep + _TILE)[:, None] < tf.range(keep, keep + _TILE)  # [K + T, T]

    def next_tile(flat: tf.Tensor, kept: tf.Tensor, kept_at: tf.Tensor) -> tuple[tf.Tensor, ...]:
        tile, tile_at = tf.math.top_k(flat, _TILE)
        places = tf.concat([kept_at, tile_at], 1)  # [B, K + T]
        anchor = tf.minimum(places // classes, count - 1)
        label = places - anchor * classes
        sides = corners(take(boxes, anchor))
        overlap = iou([x[:, :, None] for x in sides], [x[:, None, keep:] for x in sides])
        rivals = tf.equal(label[:, :, None], label[:, None, keep:]) & earlier
        beats = tf.cast(rivals & (overlap > threshold), tf.float32)  # [B, K + T, T]

        # Each pass gets at least one more of the tile right, and mostly a few passes do.
        def thin(alive: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            standing = tf.cast(tf.concat([kept, alive], 1) > 0, tf.float32)
            left = tf.where(tf.matmul(standing[:, None], beats)[:, 0] > 0, 0.0, tile)
            return left, tf.reduce_max(tf.abs(left - alive)) > 0

        alive, _ = tf.while_loop(lambda _, changed: changed, thin, (tile, tf.constant(True)))
        best, order = tf.math.top_k(tf.concat([kept, alive], 1), keep)
        last, last_at = tile[:, -1:], tile_at[:, -1:]
        seen = (flat > last) | (tf.equal(flat, last) & (position <= last_at))
        return tf.where(seen, 0.0, flat), best, take(places, order)

    def unfinished(flat: tf.Tensor, kept: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
        return tf.reduce_max(tf.where(kept[:, -1] > 0, 0.0, tf.reduce_max(flat, axis=1))) > 0

    start = flat, tf.zeros([batch, keep]), tf.zeros([batch, keep], tf.int32)
    shapes = tuple(x.shape for x in start)

    def same_shapes(*state: tf.Tensor) -> tuple[tf.Tensor, ...]:
        return tuple(map(tf.ensure_shape, next_tile(*state), shapes))

    _, kept, kept_at = tf.while_loop(unfinished, same_shapes, start)
    return kept, kept_at


def take(values: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    """`values[b, rows[b, k]]`. It is faster than `batch_dims=1`, and every converter has it."""
    batch, count, *rest = shape_of(values)
    flat = tf.reshape(values, [batch * count, *rest])
    return tf.gather(flat, rows + tf.range(batch)[:, None] * count)
