"""Hands part of a plain graph to XLA, which fuses its ops.

In a plain graph each op writes its whole result to memory, which often takes longer than the
arithmetic. XLA drops checks, so a function that is handed over must leave them to its caller.
"""

from collections.abc import Callable, Hashable
from functools import partial
from typing import TypeVar

import tensorflow as tf

from tf_anchors.graph import under_xla

_LARGE = 1_000_000  # elements

_Result = TypeVar("_Result")


def can_compile(*shapes: tf.TensorShape) -> bool:
    """Whether a plain graph is being traced that fixes these shapes, and XLA can serve it.

    Such a graph compiles once. Where a size is left open, XLA would compile again for each value.
    It has no compiler for plug-in GPUs, such as Apple's.
    """
    if tf.executing_eagerly() or under_xla() or not tf.test.is_built_with_xla():
        return False
    plug_in = tf.config.list_physical_devices("GPU") and not tf.test.is_built_with_gpu_support()
    return not plug_in and all(shape.is_fully_defined() for shape in shapes)


def worth_compiling(tensor: tf.Tensor) -> bool:
    """Whether work on this tensor can be compiled, and is large enough to repay that."""
    return can_compile(tensor.shape) and tensor.shape.num_elements() >= _LARGE


def compiled(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """The function as one XLA call."""
    return tf.function(function, jit_compile=True, autograph=False)


def fused(function: Callable[..., _Result], *tensors: tf.Tensor, **options: Hashable) -> _Result:
    """Calls `function(*tensors, **options)`, compiled if the first is `worth_compiling`."""
    bound = partial(function, **options)
    return (compiled(bound) if worth_compiling(tensors[0]) else bound)(*tensors)


def with_open_batch(tensor: tf.Tensor) -> tf.Tensor:
    """The same tensor with an unknown batch size, on which ops compile nothing."""
    return tf.compat.v1.placeholder_with_default(tensor, [None, *tensor.shape[1:]])


def stored(values: tf.Tensor) -> tf.Tensor:
    """The same values, which XLA must work out once and keep.

    It would otherwise repeat their arithmetic inside each gather or broadcast that uses them, often
    one element at a time. It fuses nothing across a reduction, and this one only adds zero.
    """
    if not under_xla():
        return values
    return tf.reduce_sum(tf.stack([values, tf.zeros_like(values)]), axis=0)
