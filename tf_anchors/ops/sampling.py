"""Draws a balanced sample of each image's anchors."""

import tensorflow as tf

from tf_anchors.graph import TensorLike, as_tensor, op, run_as_graph, shape_of
from tf_anchors.matching.assignment import IGNORED, INVALID
from tf_anchors.ops.targets import Targets


@op
def sample_targets(
    targets: Targets, seed: TensorLike, *, count: int = 256, positive_fraction: float = 0.5
) -> Targets:
    """Keeps a random, balanced sample of each image's anchors, as an RPN does.

    Args:
        targets: With or without a batch axis.
        seed: Two ints, such as a run's seed and the step. The same seed gives the same sample.
        count: How many anchors to keep per image, if there are that many.
        positive_fraction: The most of `count` that may be positive. Background fills the rest.

    Returns:
        The same targets, with every other anchor ignored.

    >>> everything = Targets(tf.constant([1, 1, 1, 0, 0, 0]), tf.zeros([6, 4]))
    >>> sorted(sample_targets(everything, (1, 2), count=4).labels.numpy().tolist())
    [-1, -1, 0, 0, 1, 1]
    """
    if count < 1 or not 0 <= positive_fraction <= 1:
        raise ValueError(
            "count must be positive and positive_fraction between 0 and 1, "
            f"not {count} and {positive_fraction}."
        )
    labels, deltas = as_tensor(targets[0], tf.int32), as_tensor(targets[1])
    quotas = tf.constant([count, int(count * positive_fraction)])
    return run_as_graph(_sample, labels, deltas, as_tensor(seed, tf.int64), quotas)


def _sample(labels: tf.Tensor, deltas: tf.Tensor, seed: tf.Tensor, quotas: tf.Tensor) -> Targets:
    by_image, flat = tf.reshape(labels, [-1, shape_of(labels)[-1]]), tf.reshape(labels, [-1])
    images, anchors = shape_of(by_image)
    draws = random_ranks(tf.shape(by_image), seed)
    count, most_positives = tf.unstack(quotas, 2)

    def draw(eligible: tf.Tensor, most: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """`[B, K]` anchors in random order, numbered across the batch, and which are eligible."""
        top = tf.math.top_k(tf.where(eligible, draws, -1.0), tf.minimum(most, anchors))
        return top.indices + tf.range(images)[:, None] * anchors, top.values >= 0

    positives, is_positive = draw(by_image > 0, most_positives)
    negatives, is_negative = draw(tf.equal(by_image, 0), count)
    room = count - tf.reduce_sum(tf.cast(is_positive, tf.int32), axis=1, keepdims=True)
    is_negative &= tf.range(tf.shape(negatives)[1]) < room

    # Only the drawn anchors are read and written. An image with a bad value keeps its mark.
    invalid = tf.equal(by_image[:, :1], INVALID)
    drawn = tf.concat([positives, negatives], 1)
    kept = tf.where(tf.concat([is_positive, is_negative], 1), tf.gather(flat, drawn), IGNORED)
    sample = tf.broadcast_to(tf.where(invalid, INVALID, IGNORED), [images, anchors])
    sample = tf.tensor_scatter_nd_max(tf.reshape(sample, [-1]), drawn[..., None], kept)
    own = tf.where(is_positive[..., None], tf.gather(tf.reshape(deltas, [-1, 4]), positives), 0.0)
    moves = tf.broadcast_to(tf.where(invalid, float("nan"), 0.0), [images, anchors * 4])
    moves = tf.tensor_scatter_nd_add(tf.reshape(moves, [-1, 4]), positives[..., None], own)
    return Targets(tf.reshape(sample, shape_of(labels)), tf.reshape(moves, shape_of(deltas)))


def random_ranks(shape: TensorLike, seed: TensorLike) -> tf.Tensor:
    """Random float32 values to rank by, from two ints. `tf.random` gives others under XLA."""
    key, stream = tf.unstack(tf.cast(seed, tf.int64), 2)  # GPUs cannot unstack uint64
    bits = tf.raw_ops.StatelessRandomUniformFullIntV2(
        shape=shape,
        key=tf.cast(key[None], tf.uint64),
        counter=tf.cast(tf.stack([tf.zeros_like(stream), stream]), tf.uint64),
        alg=tf.random.Algorithm.PHILOX.value,
        dtype=tf.int32,
    )
    return tf.cast(tf.bitwise.bitwise_and(bits, 2**24 - 1), tf.float32)
