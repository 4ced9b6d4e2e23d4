"""The default head: a thin feature pyramid, top-down and then bottom-up, and its predictors."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_anchors.graph import shape_of
from tf_anchors.models.layers import ConvNorm

_FIRST_SCORE = 0.01  # so that the background does not swamp the first steps


@keras.saving.register_keras_serializable("tf_anchors")
class PyramidHead(keras.Model):
    """Maps feature maps, finest first, to per-level logits and deltas.

    Args:
        classes: How many there are, without the background.
        anchors_per_cell: One number per level. Levels past the feature maps each halve the last.
        channels: Of every level of the pyramid.
        background: Add a background column, for a softmax.
        **kwargs: For `keras.Model`.
    """

    def __init__(
        self,
        classes: int,
        anchors_per_cell: Sequence[int],
        channels: int = 64,
        background: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.classes, self.anchors_per_cell = classes, list(anchors_per_cell)
        self.channels, self.background = channels, background

    def build(self, shapes: Sequence[Sequence[int | None]]) -> None:
        maps, levels = len(shapes), len(self.anchors_per_cell)
        if levels < maps:
            raise ValueError(
                f"The backbone gives {maps} feature maps, but there are {levels} anchor levels. "
                "Give a level for each map."
            )
        self.lateral = [self._block(shape[-1], kernel=1) for shape in shapes]
        self.top_down = [self._block(self.channels) for _ in range(maps - 1)]
        self.halve = [self._block(self.channels, stride=2) for _ in range(levels - 1)]
        self.bottom_up = [self._block(self.channels) for _ in range(levels - 1)]
        # A coarse level has few cells, so one more layer there costs little and widens its view.
        self.towers = [self._block(self.channels) for _ in range(levels - 1)]
        odds = math.log(_FIRST_SCORE / (1 - _FIRST_SCORE))
        scores = [0.0] * self.background + [odds] * self.classes
        self.class_predictors = [self._predictor(scores * n) for n in self.anchors_per_cell]
        self.box_predictors = [self._predictor([0.0] * 4 * n) for n in self.anchors_per_cell]

    def _block(self, inputs: int | None, kernel: int = 3, stride: int = 1) -> ConvNorm:
        layer = ConvNorm(self.channels, kernel, stride, dtype=self.dtype_policy)
        layer.build((None, None, None, inputs))
        return layer

    def _predictor(self, biases: list[float]) -> keras.layers.Conv2D:
        layer = keras.layers.Conv2D(
            len(biases),
            3,
            padding="same",
            data_format="channels_last",
            kernel_initializer=keras.initializers.RandomNormal(stddev=0.003),
            dtype=self.dtype_policy,
        )
        layer.build((None, None, None, self.channels))
        layer.bias.assign(biases)
        return layer

    def call(
        self, maps: Sequence[tf.Tensor], training: bool = False
    ) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        levels = [block(x, training=training) for block, x in zip(self.lateral, maps, strict=True)]
        for k in reversed(range(len(self.top_down))):
            coarse = _resized(levels[k + 1], levels[k], training)
            levels[k] = self.top_down[k](levels[k] + coarse, training=training)
        for k, (halve, block) in enumerate(zip(self.halve, self.bottom_up, strict=True)):
            fine = halve(levels[k], training=training)
            if k + 1 == len(levels):
                levels.append(block(fine, training=training))
            else:
                # An unpadded backbone's maps shrink by a little more than half.
                fine = _resized(fine, levels[k + 1], training)
                levels[k + 1] = block(levels[k + 1] + fine, training=training)
        levels[1:] = [f(x, training=training) for f, x in zip(self.towers, levels[1:], strict=True)]
        logits = [layer(x) for layer, x in zip(self.class_predictors, levels, strict=True)]
        deltas = [layer(x) for layer, x in zip(self.box_predictors, levels, strict=True)]
        return logits, deltas

    def get_config(self) -> dict[str, Any]:
        own = ("classes", "anchors_per_cell", "channels", "background")
        return super().get_config() | {name: getattr(self, name) for name in own}


def _resized(maps: tf.Tensor, like: tf.Tensor, training: bool) -> tf.Tensor:
    """Resizes to the height and width of `like`, by the nearest cell."""
    old, new = shape_of(maps)[1:3], shape_of(like)[1:3]
    if maps.shape[1:3].is_fully_defined() and maps.shape[1:3] == like.shape[1:3]:
        return maps
    if not training:
        return tf.image.resize(maps, new, "nearest")
    # XLA has no gradient for that op. Gathering the same cells has one.
    for axis, (before, after) in enumerate(zip(old, new, strict=True), 1):
        maps = tf.gather(maps, (2 * tf.range(after) + 1) * before // (2 * after), axis=axis)
    return maps
