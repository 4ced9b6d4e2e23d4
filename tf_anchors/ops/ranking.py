"""Picks the highest values of each row without sorting the row."""

import tensorflow as tf

from tf_anchors.graph import TensorLike, shape_of, under_xla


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
    most = tf.minimum(tf.nn.relu(tf.reduce_max(counts)), shape_of(keys)[1])
    top = tf.math.top_k(keys, most)
    cells = tf.where((tf.range(most) < counts[:, None]) & (top.values >= 0))
    places = tf.stack([tf.cast(cells[:, 0], tf.int32), tf.gather_nd(top.indices, cells)], axis=1)
    return tf.scatter_nd(places, tf.ones_like(places[:, 0], tf.bool), tf.shape(keys))


def take(values: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    """`values[b, rows[b, k]]`. It is faster than `batch_dims=1`, and every converter has it."""
    batch, count, *rest = shape_of(values)
    flat = tf.reshape(values, [batch * count, *rest])
    return tf.gather(flat, rows + tf.range(batch)[:, None] * count)


def take_padded(values: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    """`take`, with zeros one row past the end."""
    return take(tf.pad(values, [[0, 0], [0, 1]] + [[0, 0]] * (values.shape.rank - 2)), rows)


def random_ranks(shape: TensorLike, seed: TensorLike) -> tf.Tensor:
    """Random float32 values to rank by, from two ints. `tf.random` gives others under XLA."""
    key, stream = tf.unstack(tf.cast(seed, tf.uint64), 2)
    bits = tf.raw_ops.StatelessRandomUniformFullIntV2(
        shape=shape,
        key=key[None],
        counter=tf.stack([tf.zeros_like(stream), stream]),
        alg=tf.random.Algorithm.PHILOX.value,
        dtype=tf.int32,
    )
    return tf.cast(tf.bitwise.bitwise_and(bits, 2**24 - 1), tf.float32)


def _by_bisection(keys: tf.Tensor, counts: tf.Tensor) -> tf.Tensor:
    """Finds each row's cut one bit at a time, since XLA's `top_k` needs a constant `k`."""

    def tally(mask: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(tf.cast(mask, tf.int32), axis=1, keepdims=True)

    def refine(bit: tf.Tensor, cut: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return bit // 2, tf.where(tally(keys >= cut + bit) >= counts, cut + bit, cut)

    _, cut = tf.while_loop(lambda bit, _: bit > 0, refine, (2**30, tf.zeros_like(counts)))
    above, level = keys > cut, tf.equal(keys, cut)
    return above | (level & (tf.cumsum(tf.cast(level, tf.int32), 1) <= counts - tally(above)))
