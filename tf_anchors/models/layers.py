"""The convolution that the light backbone and the pyramid are made of."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

EPSILON = 1.001e-5  # PyTorch's, raised to the least that cuDNN takes
_MOMENTUM = 0.9


@keras.saving.register_keras_serializable("tf_anchors")
class ConvNorm(keras.layers.Layer):
    """A convolution padded on both sides, as in PyTorch, then BatchNorm and ReLU.

    Wherever BatchNorm uses its stored statistics, it is folded into the kernel and costs nothing.

    Args:
        filters: None for a depthwise convolution.
        kernel_size: An odd number.
        stride: In both directions.
        relu: Whether to apply it.
        fixed_statistics: Use the stored statistics in training too, as suits pretrained weights.
        **kwargs: For `keras.layers.Layer`.
    """

    def __init__(
        self,
        filters: int | None,
        kernel_size: int,
        stride: int = 1,
        relu: bool = True,
        fixed_statistics: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.filters, self.kernel_size, self.stride = filters, kernel_size, stride
        self.relu, self.fixed_statistics = relu, fixed_statistics

    def build(self, input_shape: Sequence[Any]) -> None:
        size, depth = self.kernel_size, self.filters or input_shape[-1]
        shape = (size, size, input_shape[-1] if self.filters else 1, depth)
        start = keras.initializers.VarianceScaling(0.36)
        self.kernel = self.add_weight(shape, start, autocast=False, name="kernel")
        self.gamma = self.add_weight((depth,), "ones", autocast=False, name="gamma")
        self.beta = self.add_weight((depth,), "zeros", autocast=False, name="beta")
        stored = {"trainable": False, "autocast": False}
        self.moving_mean = self.add_weight((depth,), "zeros", name="moving_mean", **stored)
        self.moving_variance = self.add_weight((depth,), "ones", name="moving_variance", **stored)

    def call(self, inputs: tf.Tensor, training: bool = False) -> tf.Tensor:
        if training and self.trainable and not self.fixed_statistics:
            outputs = self._normalise_by_batch(self._convolve(inputs, self.kernel))
        else:
            scale = self.gamma * tf.math.rsqrt(self.moving_variance + EPSILON)
            bias = tf.cast(self.beta - self.moving_mean * scale, inputs.dtype)
            outputs = tf.nn.bias_add(self._convolve(inputs, self.kernel * scale), bias)
        return tf.nn.relu(outputs) if self.relu else outputs

    def _convolve(self, inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        kernel, size, padding = tf.cast(kernel, inputs.dtype), self.kernel_size, "SAME"
        if self.stride > 1:  # where SAME would pad only the far side
            inputs, padding = tf.pad(inputs, [[0, 0], *[[size // 2] * 2] * 2, [0, 0]]), "VALID"
        strides = [1, self.stride, self.stride, 1]
        if self.filters:
            return tf.nn.conv2d(inputs, kernel, strides, padding)
        return tf.nn.depthwise_conv2d(
            inputs, tf.reshape(kernel, [size, size, -1, 1]), strides, padding
        )

    def _normalise_by_batch(self, values: tf.Tensor) -> tf.Tensor:
        outputs, mean, variance, *_ = tf.raw_ops.FusedBatchNormV3(
            x=values, scale=self.gamma, offset=self.beta, mean=[], variance=[], epsilon=EPSILON
        )
        for moving, value in ((self.moving_mean, mean), (self.moving_variance, variance)):
            moving.assign(_MOMENTUM * moving + (1 - _MOMENTUM) * value)
        return outputs

    def compute_output_shape(self, input_shape: Sequence[Any]) -> tuple[Any, ...]:
        batch, height, width, depth = input_shape
        sides = (side and -(-side // self.stride) for side in (height, width))
        return batch, *sides, self.filters or depth

    def get_config(self) -> dict[str, Any]:
        own = ("filters", "kernel_size", "stride", "relu", "fixed_statistics")
        return super().get_config() | {name: getattr(self, name) for name in own}
