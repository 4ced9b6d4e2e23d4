"""What the exports compute, from the public parts of any `Detector`."""

from collections.abc import Callable
from dataclasses import asdict

import numpy as np
import tensorflow as tf

from tf_anchors.graph import shape_of
from tf_anchors.models.detector import Detector
from tf_anchors.ops.detection import decode_heads, detect
from tf_anchors.serving.formats import NmsOptions

Outputs = dict[str, tf.Tensor]


def image_spec(batch: int | None, shape: tuple[int, int] | None = None) -> list[tf.TensorSpec]:
    """The signature of an export."""
    return [tf.TensorSpec([batch, *(shape or (None, None)), 3], tf.uint8, name="images")]


def candidates(net: Detector, pixels: tf.Tensor) -> Outputs:
    """Every anchor's `boxes` and `scores`, for `[B, H, W, 3]` RGB at the size that the net sees."""
    logits, deltas = net(tf.cast(pixels, tf.float32))
    grid = net.anchor_grid(shape_of(pixels)[1:3])
    boxes, scores = decode_heads(
        logits, deltas, grid, activation=net.activation, scaling=net.scaling
    )
    return {"boxes": boxes, "scores": scores}


def portable_detections(net: Detector, pixels: tf.Tensor, options: NmsOptions) -> Outputs:
    """`Detections` in ops that other runtimes have, for float RGB of the net's own size."""
    logits, deltas = net(pixels)
    settings = asdict(options)
    settings.update(activation=net.activation, scaling=net.scaling)
    return detect(logits, deltas, net.anchor_grid(), portable=True, **settings)._asdict()


def run_candidates(
    net: Detector, *, resize: bool
) -> Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]:
    """`candidates` for one uint8 image of any size, as arrays."""

    @tf.function(input_signature=image_spec(1), autograph=False)
    def graph(images: tf.Tensor) -> Outputs:
        return candidates(
            net, net.preprocessing.resize(images, net.img_shape) if resize else images
        )

    def run(image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        outputs = graph(image[None])
        return outputs["boxes"].numpy()[0], outputs["scores"].numpy()[0]

    return run


def holding_weights(net: Detector) -> tf.Module:
    """The weights without Keras, which would otherwise save its own functions and configuration."""
    module = tf.Module()
    module.weights = [variable.value for variable in net.variables]
    return module
