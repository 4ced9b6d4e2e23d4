"""What it takes for one function to run well eagerly, in a graph and under XLA."""

import functools
import re
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias, TypeVar, cast

import tensorflow as tf

TensorLike: TypeAlias = Any
"""A tensor, or anything that `tf.convert_to_tensor` takes."""

Size: TypeAlias = int | tf.Tensor
"""A dimension: an int where it is known while tracing, else a scalar tensor."""

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Result = TypeVar("_Result")
_TRACED_OUTSIDE_XLA = (
    "This_tf.function_was_first_traced_outside_XLA."
    "Give_it_jit_compile_too_or_call_the_undecorated_Python_function"
)


def op(function: _Function) -> _Function:
    """Marks a public op. It has no Python branch on a tensor, so AutoGraph may skip it."""
    return cast(_Function, tf.autograph.experimental.do_not_convert(function))


def under_xla() -> bool:
    """Whether XLA will compile the graph being traced, so that shapes cannot depend on values."""
    return tf.__internal__.get_enclosing_xla_context() is not None


def outside_xla(value: tf.Tensor) -> tf.Tensor:
    """Returns `value`, and marks the graph as one that XLA must refuse.

    TensorFlow reuses a function's trace inside and outside XLA. A trace whose shapes depend on
    values would fail there obscurely, or run without its checks. XLA has no kernel for this copy,
    so it stops here and prints the name, which says what to do.
    """
    return tf.raw_ops.DeepCopy(x=value, name=_TRACED_OUTSIDE_XLA)


def true_positions(mask: tf.Tensor) -> tf.Tensor:
    """The int32 indices at which a `[R]` mask is true. Their number depends on the values."""
    return tf.cast(tf.squeeze(tf.where(mask), 1), tf.int32)


def possible_rows(mask: tf.Tensor) -> tf.Tensor:
    """The rows worth working on: those where a `[R]` mask is true or, under XLA, all of them."""
    return tf.range(tf.size(mask)) if under_xla() else outside_xla(true_positions(mask))


def as_tensor(value: TensorLike, dtype: tf.DType = tf.float32) -> tf.Tensor:
    """Converts to a tensor of `dtype`, whatever type the value has."""
    tensor = tf.convert_to_tensor(value, dtype_hint=dtype)
    return tensor if tensor.dtype == dtype else tf.cast(tensor, dtype)


def shape_of(tensor: tf.Tensor) -> list[Size]:
    """The dimensions of a tensor of known rank, each static where it can be."""
    return [tf.shape(tensor)[i] if size is None else size for i, size in enumerate(tensor.shape)]


def put(table: tf.Tensor, rows: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    """The table with `[R, ...]` values written into `[R]` rows. Of two for one row, any stays."""
    return tf.tensor_scatter_nd_update(table, rows[:, None], values)


def require(value: tf.Tensor, holds: tf.Tensor, message: str, *found: TensorLike) -> tf.Tensor:
    """Returns `value` once `holds` is seen to be true.

    XLA drops the check. It is traced there all the same, since the trace may be reused outside.

    Args:
        value: What the check guards. A TF1 graph runs the check whenever it needs the result.
        holds: Scalar bool.
        message: The error, with a `{}` for each of `found`.
        found: Tensors to print. The first four numbers of each are shown.
    """
    texts = message.split("{}")
    data = [part for pair in zip(texts, found, strict=False) for part in pair] + texts[-1:]
    if tf.executing_eagerly():
        if not holds:
            raise ValueError(message.format(*(tf.reshape(x, [-1])[:4].numpy() for x in found)))
        return value
    # tf.debugging.Assert would wrap each check in a conditional, which slows the whole graph.
    with tf.control_dependencies([tf.raw_ops.Assert(condition=holds, data=data, summarize=4)]):
        return tf.identity(value)


def repeat_while(condition: Callable[..., tf.Tensor], body: Callable[..., Any], start: Any) -> Any:
    """`tf.while_loop` over a tuple of tensors, or of tuples of them, whose sizes may change."""
    ranks = tf.nest.map_structure(lambda x: tf.TensorShape([None] * x.shape.rank), start)
    return tf.while_loop(condition, body, start, ranks)


def run_as_graph(function: Callable[..., _Result], *tensors: Any, **options: Hashable) -> _Result:
    """Calls `function(*tensors, **options)`, through a cached graph if the caller is eager.

    An eager op costs as much as a hundred small ops in a graph. One graph serves all sizes.

    Args:
        function: A module-level function that holds no state.
        tensors: Tensors, tuples of tensors, or None.
        options: Python values. Each new combination is traced once.

    Raises:
        ValueError: In eager mode, if a `require` inside fails.
    """
    if not tf.executing_eagerly():
        return function(*tensors, **options)
    flat = tf.nest.flatten(tensors)
    specs = [None if x is None else _any_size(x.dtype, x.shape.rank) for x in flat]
    graph = _trace(function, tf.nest.pack_sequence_as(tensors, specs), **options)
    with failed_checks_as_value_errors():
        return graph(*(x for x in flat if x is not None))


@contextmanager
def failed_checks_as_value_errors() -> Iterator[None]:
    """Turns a `require` that fails inside a graph into a ValueError with its message alone."""
    try:
        yield
    except tf.errors.InvalidArgumentError as error:
        if failed := re.search(r"assertion failed: \[(.*)\]", error.message):
            raise ValueError(failed[1].replace("] [", "")) from None
        raise


@functools.cache
def _any_size(dtype: tf.DType, rank: int) -> tf.TensorSpec:
    return tf.TensorSpec([None] * rank, dtype)


@functools.lru_cache(maxsize=128)
def _trace(function: Callable[..., Any], specs: tuple[Any, ...], **options: Hashable) -> Any:
    slots = tf.nest.flatten(specs)

    def with_flat_arguments(*arguments: tf.Tensor) -> Any:
        given = iter(arguments)
        flat = [None if slot is None else next(given) for slot in slots]
        return function(*tf.nest.pack_sequence_as(specs, flat), **options)

    traced = tf.function(with_flat_arguments, autograph=False)
    return traced.get_concrete_function(*(slot for slot in slots if slot is not None))
