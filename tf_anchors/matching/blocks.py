"""Work on a few rows of a large table, in shapes that XLA can compile."""

from collections.abc import Callable
from typing import TypeVar

import tensorflow as tf

from tf_anchors.graph import Size, outside_xla, put, repeat_while, true_positions, under_xla

_State = TypeVar("_State")


def fold_rows(
    mask: tf.Tensor,
    size: Size,
    add: Callable[[_State, tf.Tensor, tf.Tensor], _State],
    state: _State,
) -> _State:
    """Folds `add(state, rows, real)` over the rows at which a `[R]` mask is true.

    Plain ops take them all at once. XLA takes `size` at a time, so that its work too follows their
    number. It fills the last block with row 0, for which the bool `real` is false.
    """
    if not under_xla():
        rows = outside_xla(true_positions(mask))
        return add(state, rows, rows >= 0)
    marks = tf.cast(mask, tf.int32)
    count, length = tf.reduce_sum(marks), tf.size(mask)
    places = tf.cumsum(marks, exclusive=True)
    listed = tf.scatter_nd(places[:, None], tf.range(length) * marks, [length + size])

    def step(first: tf.Tensor, state: _State) -> tuple[tf.Tensor, _State]:
        rows, real = tf.slice(listed, [first], [size]), first + tf.range(size) < count
        return first + size, add(state, rows, real)

    return repeat_while(lambda first, _: first < count, step, (tf.constant(0), state))[1]


def exchange(table: tf.Tensor, rows: tf.Tensor, values: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """`put` for an int32 table, which also returns what the rows held."""
    old = tf.gather(table, rows)
    # XLA copies the whole table first, unless it can see that the write must wait for the read.
    return put(table, rows, tf.where(tf.equal(old, tf.int32.min), old, values)), old
