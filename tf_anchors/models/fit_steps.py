"""Checks and pads each batch of `fit` in a plain graph, ahead of the step that XLA may compile.

XLA drops assertions, takes no ragged tensors, and compiles again for every shape. Keras would
hand it the raw batch. So Keras is told not to compile, and its step is compiled here, one level in.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import keras
import tensorflow as tf

from tf_anchors.graph import op, require
from tf_anchors.matching.inputs import check_objects, padded_objects

_ROOM_FOR_OBJECTS = [16 * 4**k for k in range(10)]  # one compilation for each that a run needs


def objects_of(y: Any) -> tuple[Any, Any]:
    """The boxes and labels of a batch's `y`."""
    if isinstance(y, Mapping) and {"boxes", "labels"} <= set(y):
        return y["boxes"], y["labels"]
    if not isinstance(y, list | tuple) or len(y) != 2:
        raise ValueError(f"y must be (boxes, labels), or a dict with those keys, not {y!r}.")
    return y[0], y[1]


@contextmanager
def guarded(model: keras.Model, name: str, classes: int) -> Iterator[None]:
    """While Keras builds its function, gives it a guarded form of the step called `name`."""
    compiled, step = model.jit_compile, getattr(model, name)
    inner = step
    if compiled and not model.run_eagerly:
        inner = tf.function(step, jit_compile=True, reduce_retracing=True)
    model.jit_compile = False
    setattr(model, name, _guard(inner, classes, pad=compiled))
    try:
        yield
    finally:
        delattr(model, name)
        model.jit_compile = compiled


def _guard(step: Callable[..., Any], classes: int, pad: bool) -> Callable[..., Any]:
    @op
    def guarded_step(data: Any) -> dict[str, tf.Tensor]:
        x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
        boxes, labels = check_objects(*objects_of(y), num_classes=classes + 1)
        with tf.control_dependencies([labels]):  # so that a bad batch does not reach BatchNorm
            x = tf.identity(x)
        if pad:
            boxes, labels = padded_objects(boxes, labels, _ROOM_FOR_OBJECTS)
        y = {**y, "boxes": boxes, "labels": labels} if isinstance(y, Mapping) else (boxes, labels)
        logs = step(keras.utils.pack_x_y_sample_weight(x, y, weights))
        if "loss" not in logs:
            return logs
        message = "The loss is {}. Look for NaN in the images, or lower the learning rate."
        return logs | {
            "loss": require(logs["loss"], ~tf.math.is_nan(logs["loss"]), message, logs["loss"])
        }

    return guarded_step
