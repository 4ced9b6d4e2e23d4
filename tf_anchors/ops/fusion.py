"""Lets XLA fuse a pass over a large tensor, even inside a graph that is not compiled."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import TypeVar

import tensorflow as tf

from tf_anchors.graph import under_xla

_LARGE = 1_000_000  # elements

_Result = TypeVar("_Result")


def _worth_compiling(tensor: tf.Tensor) -> bool:
    """Whether a pass over this tensor should be compiled.

    XLA compiles once per shape, so the shape must be fixed by the trace, and large enough to repay
    that. It has no compiler for plug-in GPUs, such as Apple's.
    """
    large = tf.inside_function() and (tensor.shape.num_elements() or 0) >= _LARGE
    plug_in = tf.config.list_physical_devices("GPU") and not tf.test.is_built_with_gpu_support()
    return large and tf.test.is_built_with_xla() and not plug_in


def fused(function: Callable[..., _Result], *tensors: tf.Tensor, **options: Hashable) -> _Result:
    """Calls `function(*tensors, **options)`, as one compiled kernel where that pays.

    In a plain graph each op writes its whole result to memory, which on `[B, N, C]` logits takes
    longer than the arithmetic. The function must make no checks, since XLA would drop them.
    """
    bound = partial(function, **options)
    if under_xla() or not _worth_compiling(tensors[0]):
        return bound(*tensors)
    return tf.function(bound, jit_compile=True, autograph=False)(*tensors)
