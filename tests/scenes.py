"""Seeded inputs that several test files use."""

import keras
import numpy as np
import tensorflow as tf

from ssd_vgg_300 import SSD300, SSDNet
from tf_anchors import AnchorGrid, AnchorLevel, Detector, PyramidHead, ssd_level

BAD_VALUE = (ValueError, tf.errors.InvalidArgumentError)
CHAIN = [21, 45, 99, 153, 207, 261, 315]
RATIOS = [(2, 0.5)] + [(2, 0.5, 3, 1 / 3)] * 3 + [(2, 0.5)] * 2
STRIDES = [8, 16, 32, 64, 100, 300]
MAPS = [(n, n) for n in (38, 19, 10, 5, 3, 1)]


def ssd300_grid():
    levels = [ssd_level(CHAIN[k : k + 2], RATIOS[k], STRIDES[k]) for k in range(6)]
    return AnchorGrid(levels, MAPS, (300, 300))


def random_levels(rng):
    """Raw `(sizes, stride, offset)` levels, their maps and an image shape, none of them square."""
    image = rng.integers(40, 200, 2)
    levels, maps = [], []
    for _ in range(rng.integers(1, 4)):
        stride = rng.uniform(5, 50, 2)
        maps.append(np.ceil(image / stride).astype(int).tolist())
        sizes = np.exp(rng.uniform(np.log(4), np.log(220), (rng.integers(1, 5), 2)))
        stride = [None, float(stride[0]), tuple(stride)][rng.integers(3)]
        levels.append((sizes, stride, rng.choice([0, 0.3, 0.5])))
    return levels, maps, image.tolist()


def random_grid(rng):
    levels, maps, image = random_levels(rng)
    return AnchorGrid([AnchorLevel(*level) for level in levels], maps, image)


def random_boxes(rng, *shape, smallest=0.01, snap=None):
    """Boxes of all sizes, some across the border. Snapping to whole pixels makes many ties."""
    size = np.exp(rng.uniform(np.log(smallest), 0, (*shape, 2)))
    centre = rng.uniform(0, 1, (*shape, 2))
    boxes = np.concatenate([centre - size / 2, centre + size / 2], -1)
    return np.float32(np.round(boxes * snap) / snap if snap else boxes)


def tiny_net(**changes):
    """Two levels on a 64 x 80 image, with three classes."""
    keras.utils.set_random_seed(0)
    params = SSD300._replace(
        img_shape=(64, 80),
        num_classes=4,
        feat_layers=["block3", "block7"],
        anchor_levels=(ssd_level((10, 20), (2,), 4), ssd_level((24, 32), (2, 0.4), 16)),
        normalizations=[5, -1],
        preprocessing="imagenet",
        width=0.06,
    )
    return SSDNet(params._replace(**changes))


def own_backbone(padding="same", dropout=0.0, **options):
    """A user's Keras net with BatchNorm, which gives maps at strides 4 and 8."""
    x = pixels = keras.Input((None, None, 3))
    maps = []
    for stride in (2, 4, 8):
        x = keras.layers.Conv2D(8, 3, 2, padding, name=f"conv_{stride}", **options)(x)
        x = keras.layers.ReLU()(keras.layers.BatchNormalization(name=f"norm_{stride}")(x))
        maps.append(keras.layers.Dropout(dropout)(x) if dropout else x)
    return keras.Model(pixels, maps[1:])


def own_net(backbone=None, **options):
    """A `Detector` of three classes on that backbone, with a thin head."""
    keras.utils.set_random_seed(0)
    head = PyramidHead(3, [1, 1], channels=8)
    names = ["box", "disc", "triangle"]
    return Detector(backbone or own_backbone(), names, (64, 80), head=head, **options)
