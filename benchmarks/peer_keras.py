"""KerasHub and TF Model Garden."""

import keras_hub
import numpy as np
import tensorflow as tf
from keras_hub.src.models.retinanet.retinanet_label_encoder import RetinaNetLabelEncoder
from official.vision.ops import anchor as garden

from benchmarks.cases import anchors_of
from benchmarks.modes import in_modes, per_image

GRAPHS = ("function", "XLA")


def _hub_encoder(grid):
    generator = keras_hub.layers.AnchorGenerator("yxyx", 3, 7, 3, [0.5, 1.0, 2.0], 4)
    # It forces no match by default, which is less work than ours does.
    encoder = RetinaNetLabelEncoder(generator, "yxyx", negative_threshold=0.5)
    anchors = tf.constant(anchors_of(grid) * np.tile(grid[2], 2), tf.float32)
    return lambda boxes, labels: encoder._encode_sample(
        boxes, tf.cast(labels, tf.float32)[..., None], anchors, *grid[2], 3
    )


def _garden_encoder(grid):
    labeler = garden.AnchorLabeler()
    anchors = {"3": tf.constant(anchors_of(grid) * np.tile(grid[2], 2), tf.float32)[:, None]}
    return lambda boxes, labels: labeler.label_anchors(anchors, boxes, labels[:, None])


def _in_pixels(grid, boxes, labels):
    return np.float32(np.where(labels[..., None] > 0, boxes * np.tile(grid[2], 2), -1))


def targets(grid, boxes, labels):
    arrays, one = (_in_pixels(grid, boxes, labels), labels), _garden_encoder(grid)

    def batch(boxes, labels):
        return [one(*image) for image in zip(tf.unstack(boxes), tf.unstack(labels), strict=True)]

    # The plain graphs need many gigabytes on the largest inputs, where they are also the slowest.
    modes = GRAPHS if labels.size * len(anchors_of(grid)) < 2e7 else ("XLA",)
    hub = in_modes(_hub_encoder(grid), *arrays, modes=modes, prefix="KerasHub ")
    return hub | in_modes(batch, *arrays, modes=modes, prefix="Model Garden ")


def anchors(size):
    generator = keras_hub.layers.AnchorGenerator("yxyx", 3, 7, 3, [0.5, 1.0, 2.0], 4)
    image = tf.zeros([1, *size, 1])
    return {
        "KerasHub eager": lambda: generator(image),
        "Model Garden eager": lambda: garden.Anchor(3, 7, 3, [0.5, 1.0, 2.0], 4, size),
    }


def encode_in_dataset(grid, boxes, labels):
    boxes, hub = _in_pixels(grid, boxes, labels), _hub_encoder(grid)
    encoders = {
        "KerasHub": lambda boxes, labels: hub(boxes[None], labels[None]),
        "Model Garden": _garden_encoder(grid),
    }
    encoders |= {f"{k} XLA": tf.function(f, jit_compile=True) for k, f in encoders.items()}
    # KerasHub needs a static number of boxes, and XLA would compile for each.
    return {
        name: per_image(f, boxes, labels, padded=name != "Model Garden")
        for name, f in encoders.items()
    }
