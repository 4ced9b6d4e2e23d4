"""How pixels become a net's input. A model must be run the way that it was trained."""

from typing import NamedTuple

import tensorflow as tf

from tf_anchors.graph import TensorLike, as_tensor


class Preprocessing(NamedTuple):
    """A bilinear resize, and a normalisation of RGB in 0..255."""

    mean: tuple[float, float, float]
    deviation: tuple[float, float, float]
    half_pixel_centres: bool

    def resize(self, images: tf.Tensor, shape: tuple[int, int]) -> tf.Tensor:
        """`[B, H, W, 3]` of any type to float32 `[B, *shape, 3]`."""
        return tf.raw_ops.ResizeBilinear(
            images=images, size=shape, half_pixel_centers=self.half_pixel_centres
        )

    def normalise(self, images: TensorLike) -> tf.Tensor:
        """`[..., 3]` RGB in 0..255 to float32 of the same shape."""
        return (as_tensor(images) - self.mean) / self.deviation


PREPROCESSING = {
    "ssd_tensorflow": Preprocessing((123, 117, 104), (1, 1, 1), half_pixel_centres=False),
    "imagenet": Preprocessing(
        (123.675, 116.28, 103.53), (58.395, 57.12, 57.375), half_pixel_centres=True
    ),
}
