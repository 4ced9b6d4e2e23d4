"""MobileNetV4-conv-small (Qin et al., 2024) without its classifier, and timm's weights for it."""

import itertools
from typing import Any, NamedTuple

import keras
import numpy as np

from tf_anchors.files import PathLike
from tf_anchors.models.hub import HubModel, read_tensors
from tf_anchors.models.layers import EPSILON, ConvNorm

IMAGENET = HubModel(
    "timm/mobilenetv4_conv_small.e2400_r224_in1k", "331fb803779522b685cf942e15f914fb6741c1eb"
)
_TIMM_EPSILON = 1e-5
_FILTER_RMS = 0.1


class Bottleneck(NamedTuple):
    """An inverted bottleneck, with a depthwise convolution before or inside it, or both."""

    before: int  # kernel size, or 0 for none
    inside: int
    expansion: int


_PLAIN_STAGES = [(32, 32), (96, 64)]  # the filters of a strided 3x3 and of a 1x1 convolution
_BOTTLENECK_STAGES = {
    96: [Bottleneck(5, 5, 3), *[Bottleneck(0, 3, 2)] * 4, Bottleneck(3, 0, 4)],
    128: [
        Bottleneck(3, 3, 6),
        Bottleneck(5, 5, 4),
        Bottleneck(0, 5, 4),
        Bottleneck(0, 5, 3),
        *[Bottleneck(0, 3, 4)] * 2,
    ],
}


def mobilenet(width: float = 1.0, dtype: Any = None) -> keras.Model:
    """Maps normalised images of any size to feature maps at strides 8, 16 and 32.

    Layers have timm's names, with hyphens for its dots. `width` multiplies the filters.
    """

    def layer(name: str, filters: int | None, kernel: int, **options: Any) -> ConvNorm:
        filters = filters and max(1, round(filters * width))
        return ConvNorm(filters, kernel, name=name, dtype=dtype, **options)

    def bottleneck(x: Any, name: str, block: Bottleneck, inputs: int, filters: int) -> Any:
        y, stride = x, 1 if inputs == filters else 2
        if block.before:
            y = layer(f"{name}-dw_start", None, block.before, relu=False)(y)
        y = layer(f"{name}-pw_exp", inputs * block.expansion, 1)(y)
        if block.inside:
            y = layer(f"{name}-dw_mid", None, block.inside, stride=stride)(y)
        y = layer(f"{name}-pw_proj", filters, 1, relu=False)(y)
        return keras.layers.Add(dtype=dtype)([x, y]) if stride == 1 else y

    images = keras.Input((None, None, 3))
    x = layer("conv_stem", 32, 3, stride=2)(images)
    for k, (strided, pointwise) in enumerate(_PLAIN_STAGES):
        x = layer(f"blocks-{k}-0", strided, 3, stride=2)(x)
        x = layer(f"blocks-{k}-1", pointwise, 1)(x)
    maps, inputs = [x], pointwise
    for k, (filters, blocks) in enumerate(_BOTTLENECK_STAGES.items(), len(_PLAIN_STAGES)):
        for j, block in enumerate(blocks):
            x, inputs = bottleneck(x, f"blocks-{k}-{j}", block, inputs, filters), filters
        maps.append(x)
    return keras.Model(images, maps, name="mobilenet")


def load_imagenet(backbone: keras.Model, path: PathLike | None = None) -> None:
    """Gives `mobilenet()` timm's weights, from a safetensors file or from the hub.

    BatchNorm then keeps ImageNet's statistics, which a small batch would estimate badly. The
    depthwise layers stop training: their gradients take over a quarter of a step on a CPU.
    """
    layers = {x: _timm_names(x.name) for x in backbone.layers if isinstance(x, ConvNorm)}
    path = path or IMAGENET.download()
    stored = read_tensors(path, itertools.chain(*layers.values()), "MobileNetV4-conv-small")
    for layer, names in layers.items():
        kernel, gamma, beta, mean, variance = (stored[name].astype(float) for name in names)
        kernel = kernel.transpose(2, 3, 1, 0)
        # BatchNorm undoes any scale of a filter. Giving all the same lets one rate suit them all.
        scale = _FILTER_RMS / np.sqrt(np.mean(kernel**2, axis=(0, 1, 2)) + 1e-12)
        variance = (variance + _TIMM_EPSILON) * scale**2 - EPSILON
        layer.set_weights([kernel * scale, gamma, beta, mean * scale, variance])
        layer.fixed_statistics, layer.trainable = True, layer.filters is not None


def _timm_names(layer: str) -> list[str]:
    """Of a layer's five weights, in our order."""
    scope = layer.replace("-", ".")
    convolution, norm = f"{scope}.conv", f"{scope}.bn1" if scope[-1].isdigit() else f"{scope}.bn"
    if layer == "conv_stem":
        convolution, norm = layer, "bn1"
    kinds = ("weight", "bias", "running_mean", "running_var")
    return [f"{convolution}.weight", *(f"{norm}.{kind}" for kind in kinds)]
