"""SSD's head: two convolutions on each feature map, with an L2 normalisation before some."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_anchors.models.ssd.params import SSDParams, checked_levels


class L2Normalization(keras.layers.Layer):
    """Scales each cell to unit length over its channels, then by a learned scale per channel."""

    def __init__(self, scale: float, **kwargs: Any) -> None:
        super().__init__(autocast=False, **kwargs)
        self.scale = scale

    def build(self, input_shape: Sequence[int | None]) -> None:
        start = keras.initializers.Constant(self.scale)
        self.gamma = self.add_weight(
            name="gamma", shape=input_shape[-1:], initializer=start, autocast=False
        )

    def call(self, features: tf.Tensor) -> tf.Tensor:
        # The sum of squares would overflow float16. LiteRT would run `l2_normalize` in eight
        # bits with a fixed step, which leaves a unit vector of 512 channels only a few levels.
        features, channels = tf.cast(features, tf.float32), self.gamma.shape[0]
        power = tf.reduce_mean(features * features, axis=-1, keepdims=True)
        scaled = features * tf.math.rsqrt(tf.maximum(power, 1e-12 / channels))
        return scaled * (tf.cast(self.gamma, tf.float32) * channels**-0.5)


class MultiboxHead(keras.Model):
    """Maps the outputs of `params.feat_layers` to per-level logits and deltas.

    Attributes:
        by_name: The layers, by their names in SSD-TensorFlow checkpoints.
    """

    def __init__(self, params: SSDParams, **kwargs: Any) -> None:
        super().__init__(autocast=False, **kwargs)
        self.scopes = [f"{block}_box" for block in params.feat_layers]
        layers = {}
        levels = zip(self.scopes, checked_levels(params), params.normalizations, strict=True)
        for scope, level, scale in levels:
            if scale > 0:
                layers[f"{scope}/L2Normalization"] = L2Normalization(scale, dtype=self.dtype_policy)
            for kind, depth in (("conv_loc", 4), ("conv_cls", int(params.num_classes))):
                layers[f"{scope}/{kind}"] = keras.layers.Conv2D(
                    len(level.sizes) * depth,
                    3,
                    padding="same",
                    data_format="channels_last",
                    kernel_initializer=keras.initializers.VarianceScaling(0.01),
                    name=f"{scope}_{kind}",
                    dtype=self.dtype_policy,
                )
        self.by_name = layers

    @property
    def class_predictors(self) -> list[keras.layers.Layer]:
        """The layers that give the logits."""
        return [self.by_name[f"{scope}/conv_cls"] for scope in self.scopes]

    @property
    def box_predictors(self) -> list[keras.layers.Layer]:
        """The layers that give the deltas."""
        return [self.by_name[f"{scope}/conv_loc"] for scope in self.scopes]

    def build(self, shapes: Sequence[Sequence[int | None]]) -> None:
        for scope, shape in zip(self.scopes, shapes, strict=True):
            for kind in ("L2Normalization", "conv_loc", "conv_cls"):
                if layer := self.by_name.get(f"{scope}/{kind}"):
                    layer.build((None, None, None, shape[-1]))

    def call(self, maps: Sequence[tf.Tensor]) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        norms = [self.by_name.get(f"{scope}/L2Normalization") for scope in self.scopes]
        maps = [x if norm is None else norm(x) for norm, x in zip(norms, maps, strict=True)]
        logits = [layer(x) for layer, x in zip(self.class_predictors, maps, strict=True)]
        deltas = [layer(x) for layer, x in zip(self.box_predictors, maps, strict=True)]
        return logits, deltas
