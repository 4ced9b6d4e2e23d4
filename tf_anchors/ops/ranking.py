"""Picks values from each row of a batch: the highest without sorting, or those at given places."""

import tensorflow as tf

from tf_anchors.graph import outside_xla, shape_of, under_xla


def highest_mask(values: tf.Tensor, eligible: tf.Tensor, counts: tf.Tensor) -> tf.Tensor:
    """Marks the `counts[b]` highest eligible values of each row, or all if there are fewer.

    The lowest index wins a tie, so ties never change how many are marked.

    Args:
        values: `[B, N]` float32, none of them negative. NaN ranks highest.
        eligible: `[B, N]` bool.
        counts: `[B]` int32.

    Returns:
        `[B, N]` bool.
    """
    # The bits of floats that are not negative sort as the floats do.
    keys = tf.where(eligible, tf.bitcast(tf.abs(values), tf.int32), -1)
    if under_xla():
        return _by_bisection(keys, counts[:, None]) & eligible
    most = tf.minimum(tf.maximum(tf.reduce_max(outside_xla(counts)), 0), shape_of(keys)[1])
    top = tf.math.top_k(keys, most)
    wanted = tf.cast(tf.range(most) < counts[:, None], tf.float32)  # GPUs cannot scatter bools
    images = tf.broadcast_to(tf.range(shape_of(keys)[0])[:, None], tf.shape(top.indices))
    marks = tf.scatter_nd(tf.stack([images, top.indices], axis=-1), wanted, tf.shape(keys))
    return (marks > 0) & eligible


def take(values: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    """`values[b, rows[b, k]]`. It is faster than `batch_dims=1`, and every converter has it."""
    batch, count, *rest = shape_of(values)
    flat = tf.reshape(values, [batch * count, *rest])
    return tf.gather(flat, rows + tf.range(batch)[:, None] * count)


def take_padded(values: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    """`take`, with zeros one row past the end."""
    return take(tf.pad(values, [[0, 0], [0, 1]] + [[0, 0]] * (values.shape.rank - 2)), rows)


def _by_bisection(keys: tf.Tensor, counts: tf.Tensor) -> tf.Tensor:
    """Finds each row's cut one bit at a time, since XLA's `top_k` needs a constant `k`."""
    wanted = tf.cast(counts, tf.float32)

    def tally(mask: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(tf.cast(mask, tf.float32), axis=1, keepdims=True)  # faster than ints

    def too_many(bit: tf.Tensor, _: tf.Tensor, reaching: tf.Tensor) -> tf.Tensor:
        return (bit > 0) & tf.reduce_any(reaching > wanted)

    def raise_cut(bit: tf.Tensor, cut: tf.Tensor, reaching: tf.Tensor) -> tuple[tf.Tensor, ...]:
        found = tally(keys >= cut + bit)
        enough = found >= wanted
        return bit // 2, tf.where(enough, cut + bit, cut), tf.where(enough, found, reaching)

    start = tf.constant(2**30), tf.zeros_like(counts), tally(keys >= 0)
    _, cut, reaching = tf.while_loop(too_many, raise_cut, start)

    def break_ties() -> tf.Tensor:
        above, tied = keys > cut, tf.equal(keys, cut)
        return above | (tied & (tf.cumsum(tf.cast(tied, tf.float32), 1) <= wanted - tally(above)))

    return tf.cond(tf.reduce_any(reaching > wanted), break_ties, lambda: keys >= cut)
