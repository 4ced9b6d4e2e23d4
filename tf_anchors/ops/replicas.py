"""The divisor that makes the losses of several replicas add up to that of one device."""

import tensorflow as tf


def count_over_replicas(count: tf.Tensor) -> tf.Tensor:
    """A float32 scalar summed over all replicas, and at least 1. NaN stays NaN.

    It takes no gradient. Inside `strategy.run`, every replica must call it.

    >>> float(count_over_replicas(tf.constant(0.0)))
    1.0
    """
    count = tf.stop_gradient(count)
    replicas = tf.distribute.get_replica_context()
    if replicas is not None and replicas.num_replicas_in_sync > 1:
        count = replicas.all_reduce("SUM", count)
    return tf.where(count < 1, 1.0, count)
