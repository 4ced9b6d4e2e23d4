"""VGG16 and SSD's extra blocks, from one table that also gives their output sizes."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import keras
import tensorflow as tf

from tf_anchors.graph import Size, require, shape_of


class Step(NamedTuple):
    """A convolution with ReLU or, with no filters, a max pool. Names are those of checkpoints."""

    name: str
    filters: int
    kernel: int = 3
    stride: int = 1
    pad: int | None = None  # on every side, before a VALID window; None is SAME
    dilation: int = 1


Blocks: TypeAlias = dict[str, list[Step]]


def _vgg(number: int, filters: int, repeats: int) -> list[Step]:
    pool = [Step(f"pool{number - 1}", 0, kernel=2, stride=2)] if number > 1 else []
    return pool + [Step(f"conv{number}/conv{number}_{k + 1}", filters) for k in range(repeats)]


def _extra(number: int, filters: int, stride: int, pad: int, kernel: int = 3) -> Blocks:
    name = f"block{number}"
    wide = Step(f"{name}/conv{kernel}x{kernel}", filters, kernel, stride, pad)
    return {name: [Step(f"{name}/conv1x1", filters // 2, kernel=1), wide]}


_SHARED = {
    "block1": _vgg(1, 64, 2),
    "block2": _vgg(2, 128, 2),
    "block3": _vgg(3, 256, 3),
    "block4": _vgg(4, 512, 3),
    "block5": _vgg(5, 512, 3),
    "block6": [Step("pool5", 0), Step("conv6", 1024, dilation=6)],
    "block7": [Step("conv7", 1024, kernel=1)],
    **_extra(8, 512, stride=2, pad=1),
    **_extra(9, 256, stride=2, pad=1),
}
TOPOLOGIES = {
    "ssd300": _SHARED | _extra(10, 256, stride=1, pad=0) | _extra(11, 256, stride=1, pad=0),
    "ssd512": _SHARED
    | _extra(10, 256, stride=2, pad=1)
    | _extra(11, 256, stride=2, pad=1)
    | _extra(12, 256, stride=1, pad=1, kernel=4),
}


def blocks_for(topology: str, feat_layers: Sequence[str]) -> Blocks:
    """The blocks of a topology, as far as the last one that has a head."""
    if topology not in TOPOLOGIES:
        raise ValueError(f"topology must be one of {list(TOPOLOGIES)}, not {topology!r}.")
    names = list(TOPOLOGIES[topology])
    if not feat_layers or len(set(feat_layers) & set(names)) != len(feat_layers):
        raise ValueError(
            f"feat_layers must be distinct blocks of {topology}, from block1 to {names[-1]}, "
            f"not {feat_layers}."
        )
    depth = max(map(names.index, feat_layers)) + 1
    return {name: TOPOLOGIES[topology][name] for name in names[:depth]}


def _shrinkage(step: Step) -> int:
    return 0 if step.pad is None else step.kernel - 1 - 2 * step.pad


def output_sides(blocks: Blocks, side: Size) -> dict[str, Size]:
    """The height of each block's output for an image of that height, and likewise for width."""
    sides = {}
    for name, steps in blocks.items():
        for step in steps:
            side = (side - _shrinkage(step) - 1) // step.stride + 1
        sides[name] = side
    return sides


def smallest_side(blocks: Blocks) -> int:
    """The smallest image side that leaves the last block one cell."""
    side = 1
    for step in reversed([step for steps in blocks.values() for step in steps]):
        side = (side - 1) * step.stride + 1 + _shrinkage(step)
    return side


def large_enough(blocks: Blocks, value: Any, sides: Sequence[Size]) -> Any:
    """Returns `value` once an image with these sides is seen to be large enough."""
    least = smallest_side(blocks)
    message = f"The image is {{}} x {{}}, and this net needs at least {least} px on each side."
    if not all(isinstance(side, int) for side in sides):
        return require(value, tf.minimum(*sides) >= least, message, *sides)
    if min(sides) < least:
        raise ValueError(message.format(*sides))
    return value


class DilatedConv2D(keras.layers.Conv2D):
    """A dilated SAME convolution, as a 1x1 convolution over shifted copies of its input.

    On a CPU this is up to four times as fast as TensorFlow's own, which pads conv6 to 36 x 36.
    """

    def convolution_op(self, inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        shifts = [k * self.dilation_rate[0] for k in range(self.kernel_size[0])]
        reach = shifts[-1]
        padded = tf.pad(inputs, [[0, 0], *[[reach // 2] * 2] * 2, [0, 0]])
        windows = [slice(shift, shift - reach or None) for shift in shifts]
        taps = tf.concat([padded[:, rows, columns] for rows in windows for columns in windows], -1)
        return tf.nn.conv2d(taps, tf.reshape(kernel, [1, 1, -1, self.filters]), 1, "VALID")


def _make_layer(step: Step, width: float, gain: float, dtype: Any) -> keras.layers.Layer:
    """The layer for a step, with `width` times its filters. It does not apply `step.pad`."""
    options = {"name": step.name.replace("/", "_"), "dtype": dtype, "data_format": "channels_last"}
    if not step.filters:
        return keras.layers.MaxPooling2D(step.kernel, step.stride, "same", **options)
    return (DilatedConv2D if step.dilation > 1 else keras.layers.Conv2D)(
        max(1, round(step.filters * width)),
        step.kernel,
        step.stride,
        "same" if step.pad is None else "valid",
        dilation_rate=step.dilation,
        activation="relu",
        kernel_initializer=keras.initializers.VarianceScaling(2 * gain**2),
        **options,
    )


class VGG(keras.Model):
    """Maps normalised images to the outputs of the blocks in `feat_layers`.

    Args:
        blocks: From `blocks_for`.
        feat_layers: The blocks to return.
        width: Multiplies the number of filters.
        gain: Multiplies the first layer's random weights, to suit the scale of its input.
        **kwargs: For `keras.Model`.

    Attributes:
        by_name: The layers, by their names in SSD-TensorFlow checkpoints.
    """

    def __init__(
        self, blocks: Blocks, feat_layers: Sequence[str], width: float, gain: float, **kwargs: Any
    ) -> None:
        super().__init__(autocast=False, **kwargs)
        self.blocks, self.feat_layers = blocks, list(feat_layers)
        steps = [step for block in blocks.values() for step in block]
        self.by_name = {
            step.name: _make_layer(step, width, 1.0 if k else gain, self.dtype_policy)
            for k, step in enumerate(steps)
        }

    def build(self, input_shape: Any = None) -> None:
        channels = 3
        for layer in self.by_name.values():
            if hasattr(layer, "filters"):
                layer.build((None, None, None, channels))
                channels = layer.filters

    def channels(self, block: str) -> int:
        """The depth of a block's output."""
        return self.by_name[self.blocks[block][-1].name].filters

    def end_points(self, inputs: tf.Tensor, dropout: float = 0.0) -> dict[str, tf.Tensor]:
        """The output of every block, with dropout after blocks 6 and 7."""
        features, outputs = large_enough(self.blocks, inputs, shape_of(inputs)[1:3]), {}
        for block, steps in self.blocks.items():
            for step in steps:
                if step.pad:
                    features = tf.pad(features, [[0, 0], *[[step.pad, step.pad]] * 2, [0, 0]])
                features = self.by_name[step.name](features)
            outputs[block] = features
            if dropout and block in ("block6", "block7"):
                features = tf.nn.dropout(features, dropout)
        return outputs

    def call(self, inputs: tf.Tensor) -> list[tf.Tensor]:
        end_points = self.end_points(inputs)
        return [end_points[block] for block in self.feat_layers]
