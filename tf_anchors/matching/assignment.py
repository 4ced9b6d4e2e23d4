"""What every matcher returns."""

from typing import NamedTuple

import tensorflow as tf

IGNORED = -1
"""The label of an anchor that no loss looks at, and of a region whose anchors get that label."""

INVALID = 2**30
"""Under XLA, which drops errors, the label of every anchor of an image that has a bad value.

It lies past any net's classes, so each loss turns NaN.
"""


class Assignment(NamedTuple):
    """Each anchor's object. Only a positive anchor has one."""

    objects: tf.Tensor
    """`[..., N]` int32: an index into the image's boxes, or -1 for none."""
    labels: tf.Tensor
    """`[..., N]` int32: a class from 1, 0 for background, or -1 for ignored."""
    iou: tf.Tensor
    """`[..., N]` float32: the IoU with that object, or 0 for none."""
