"""Which devices train, and how several workers stay as one."""

import json
import os
from collections.abc import Iterable

import tensorflow as tf


def default_strategy() -> tf.distribute.Strategy:
    """All workers in `TF_CONFIG`, or else all local GPUs. Call it before any other op runs."""
    if json.loads(os.environ.get("TF_CONFIG") or "{}").get("cluster"):
        return tf.distribute.MultiWorkerMirroredStrategy()
    if len(tf.config.list_physical_devices("GPU")) > 1:
        return tf.distribute.MirroredStrategy()
    return tf.distribute.get_strategy()


def describe_devices(strategy: tf.distribute.Strategy) -> str:
    """A line that names the devices, and says how to use a GPU if TensorFlow sees none."""
    replicas, gpus = strategy.num_replicas_in_sync, tf.config.list_logical_devices("GPU")
    names = [gpu.name.removeprefix("/device:") for gpu in gpus[:replicas]] or ["CPU"]
    line = f"Devices: {', '.join(names)}" + (f"; {replicas} replicas." if replicas > 1 else ".")
    if gpus:
        return line
    return f"{line} TensorFlow sees no GPU. For an NVIDIA one, install 'tensorflow[and-cuda]'."


def is_chief(strategy: tf.distribute.Strategy) -> bool:
    """Whether this worker keeps the run's folder."""
    resolver = strategy.cluster_resolver
    if resolver is None or resolver.task_type is None:
        return True
    leader = "chief" if "chief" in resolver.cluster_spec().jobs else "worker"
    return (resolver.task_type, resolver.task_id) == (leader, 0)


def follow_chief(strategy: tf.distribute.Strategy, variables: Iterable[tf.Variable]) -> None:
    """Gives every worker the chief's values. All of them must call it."""
    if strategy.cluster_resolver is None:
        return

    def offer(value: tf.Tensor) -> tf.Tensor:
        first = tf.equal(tf.distribute.get_replica_context().replica_id_in_sync_group, 0)
        return value * tf.cast(first, value.dtype)

    variables = list(variables)
    collect = tf.function(
        lambda xs: [strategy.reduce("SUM", strategy.run(offer, [x]), axis=None) for x in xs],
        autograph=False,
    )
    values = collect([tf.constant(variable.numpy()) for variable in variables])
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)
