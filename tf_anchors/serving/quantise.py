"""Marks a net's convolutions for LiteRT's converter to run in eight bits.

Softmax, decoding and suppression stay in float32, since eight bits would ruin scores and boxes.
The converter's own calibration is all or nothing, and crashes on a graph with a loop.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf


def mark_for_int8(net: Any, images: Sequence[np.ndarray]) -> None:
    """Measures each convolution's range on uint8 `[H, W, 3]` images, and rounds to it from then on.

    This changes the `SSDNet` for good, so give it a copy.
    """
    # A pool keeps the range of its input.
    layers = {name: layer for name, layer in net.parts.items() if layer.weights}
    seen: dict[str, list[tuple[float, float]]] = {}

    def measure(name: str, values: tf.Tensor) -> tf.Tensor:
        seen.setdefault(name, []).append(
            (float(tf.reduce_min(values)), float(tf.reduce_max(values)))
        )
        return values

    def rounded(name: str, values: tf.Tensor) -> tf.Tensor:
        low, high = min(0.0, np.min(seen[name])), max(1e-3, np.max(seen[name]))
        values = tf.quantization.fake_quant_with_min_max_args(values, low, high)
        # Eight bits would spread from a head into the softmax, but stop at a sum with no range.
        return values + 1e-30 if "_box/conv" in name else values

    def run(name: str, tap: Callable[..., tf.Tensor], values: tf.Tensor) -> tf.Tensor:
        first = name == next(iter(layers))
        return tap(name, layers[name](tap("image", values) if first else values))

    def install(tap: Callable[..., tf.Tensor]) -> None:
        vars(net)["parts"] = {**net.parts, **{name: partial(run, name, tap) for name in layers}}

    install(measure)
    for image in images:
        net.net(net.preprocess(image)[None], is_training=False)
    install(rounded)
