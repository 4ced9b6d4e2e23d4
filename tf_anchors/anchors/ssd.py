"""Anchors in SSD-TensorFlow's per-level form. `ssd_vgg_300` exports these functions."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from tf_anchors.anchors.grid import AnchorGrid
from tf_anchors.anchors.levels import AnchorLevel, Stride, ssd_level
from tf_anchors.graph import Size, TensorLike, as_tensor, op

LayerAnchors: TypeAlias = tuple[tf.Tensor, tf.Tensor, tf.Tensor, tf.Tensor]
"""One level's normalised centres `y`, `x`, each `[H, W, 1]`, and sizes `h`, `w`, each `[A]`."""


@op
def ssd_feat_shapes_from_net(
    predictions: Sequence[Any], default_shapes: Any = None
) -> list[list[Size]]:
    """Reads each level's `[H, W, A]` off its prediction layer.

    Args:
        predictions: Per level, a `[B, H, W, A, C]` tensor, Keras tensor or array.
        default_shapes: If given, it is returned whole when any dimension is unknown.

    Returns:
        Ints for known dimensions, and scalar tensors for unknown ones.

    >>> ssd_feat_shapes_from_net([np.zeros((1, 38, 76, 4, 21))])
    [[38, 76, 4]]
    """
    shapes = []
    for layer in predictions:
        shape = tf.TensorShape(layer.shape)
        if shape.rank is not None and shape.rank < 4:
            raise ValueError(f"A prediction layer must be [B, H, W, A, C], not {layer.shape}.")
        known = [None] * 3 if shape.rank is None else list(shape[1:4])
        if None in known and default_shapes is not None:
            return default_shapes
        shapes.append([_size(layer, i) if n is None else n for i, n in enumerate(known, 1)])
    return shapes


def _size(layer: Any, axis: int) -> tf.Tensor:
    def read(tensor: tf.Tensor) -> tf.Tensor:
        return tf.shape(tensor)[axis]

    if tf.is_tensor(layer):
        return read(layer)
    # A Keras tensor takes no TensorFlow op except through a layer.
    return tf.keras.layers.Lambda(read, output_shape=lambda _: (), dtype="int32")(layer)


@op
def ssd_anchor_one_layer(
    img_shape: TensorLike,
    feat_shape: TensorLike,
    sizes: Sequence[float],
    ratios: Sequence[float],
    step: Stride,
    offset: float = 0.5,
    dtype: Any = np.float32,
) -> LayerAnchors:
    """The anchors of one SSD level. See `ssd_level` and `AnchorGrid` for the arguments.

    Returns:
        Normalised `y [H, W, 1]`, `x [H, W, 1]`, `h [A]` and `w [A]`.

    >>> y, x, h, w = ssd_anchor_one_layer((100, 200), (1, 2), (50,), (), step=100)
    >>> x.numpy().ravel().tolist(), w.numpy().tolist()
    ([0.25, 0.75], [0.25])
    """
    layers = ssd_anchors_all_layers(
        img_shape, [feat_shape], [sizes], [ratios], [step], offset, dtype
    )
    return layers[0]


@op
def ssd_anchors_all_layers(
    img_shape: TensorLike,
    layers_shape: TensorLike,
    anchor_sizes: Sequence[Sequence[float]],
    anchor_ratios: Sequence[Sequence[float]],
    anchor_steps: Sequence[Stride],
    offset: float = 0.5,
    dtype: Any = np.float32,
) -> list[LayerAnchors]:
    """`ssd_anchor_one_layer` for each level: a list of `(y, x, h, w)`."""
    levels = ssd_levels(anchor_sizes, anchor_ratios, anchor_steps, offset)
    return layer_anchors(AnchorGrid(levels, layers_shape, img_shape), dtype)


def ssd_levels(
    sizes: Sequence[Sequence[float]],
    ratios: Sequence[Sequence[float]],
    steps: Sequence[Stride],
    offset: float,
) -> tuple[AnchorLevel, ...]:
    """One `ssd_level` for each entry of three lists of equal length."""
    if not len(sizes) == len(ratios) == len(steps):
        raise ValueError(
            f"anchor_sizes has {len(sizes)} entries, anchor_ratios {len(ratios)} and "
            f"anchor_steps {len(steps)}. Give each one entry per level."
        )
    return tuple(ssd_level(*level, offset) for level in zip(sizes, ratios, steps, strict=True))


def layer_anchors(grid: AnchorGrid, dtype: Any = np.float32) -> list[LayerAnchors]:
    """A grid as one `(y, x, h, w)` per level."""
    height, width = map(as_tensor, grid.img_shape)
    layers = []
    for level, (y, x) in zip(grid.levels, grid.centres, strict=True):
        h, w = np.array(level.sizes, np.float32).T
        parts = (y[..., None], x[..., None], h / height, w / width)
        layers.append(tuple(tf.cast(part, dtype) for part in parts))
    return layers
