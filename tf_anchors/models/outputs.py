"""Checks what a backbone and a head return, and gives it one form. Keras tensors pass too."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import keras
import tensorflow as tf

Layers: TypeAlias = list[tf.Tensor]


def as_maps(outputs: Any) -> Layers:
    """A backbone's one map, list of maps or dict of maps, as a list."""
    maps = list(outputs.values()) if isinstance(outputs, Mapping) else tf.nest.flatten(outputs)
    shapes = [tuple(x.shape) for x in maps]
    if any(len(shape) != 4 for shape in shapes):
        raise ValueError(
            f"The backbone must return feature maps of shape [B, H, W, D], not {shapes}. "
            "Cut it before its pooling and its classifier."
        )
    heights = [shape[1] for shape in shapes if shape[1]]
    if heights != sorted(heights, reverse=True):
        raise ValueError(f"The backbone returns {shapes}. Put the finest map first.")
    return maps


def by_anchor(logits: Sequence[Any], deltas: Sequence[Any]) -> tuple[Layers, Layers]:
    """A head's outputs as float32 `[B, H, W, A, C]` and `[B, H, W, A, 4]`."""
    scores, boxes = [], []
    for level_logits, level_deltas in zip(logits, deltas, strict=True):
        columns, moves = (_depth(x) for x in (level_logits, level_deltas))
        if moves % 4 or columns % (moves // 4):
            raise ValueError(
                f"The head returns logits {level_logits.shape} and deltas {level_deltas.shape}. "
                "For A anchors a cell, give [B, H, W, A * C] and [B, H, W, A * 4]."
            )
        scores.append(_split(level_logits, moves // 4))
        boxes.append(_split(level_deltas, moves // 4))
    return scores, boxes


def _depth(layer: Any) -> int:
    return tf.TensorShape(layer.shape[3:]).num_elements()


def _split(layer: Any, anchors: int) -> tf.Tensor:
    shape = (-1, *keras.ops.shape(layer)[1:3], anchors, _depth(layer) // anchors)
    return keras.ops.reshape(keras.ops.cast(layer, "float32"), shape)
