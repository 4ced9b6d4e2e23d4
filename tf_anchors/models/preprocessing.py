"""How pixels become a net's input. A model must be run the way that it was trained."""

from dataclasses import dataclass

import tensorflow as tf

from tf_anchors.graph import TensorLike, as_tensor


@dataclass(frozen=True)
class Preprocessing:
    """A bilinear resize, and a normalisation of RGB in 0..255."""

    name: str
    mean: tuple[float, float, float]
    deviation: tuple[float, float, float]
    half_pixel_centres: bool = True
    bgr: bool = False

    def resize(self, images: tf.Tensor, shape: tuple[int, int]) -> tf.Tensor:
        """`[B, H, W, 3]` of any type to float32 `[B, *shape, 3]`."""
        return tf.raw_ops.ResizeBilinear(
            images=images, size=shape, half_pixel_centers=self.half_pixel_centres
        )

    def normalise(self, images: TensorLike) -> tf.Tensor:
        """`[..., 3]` RGB in 0..255 to float32 of the same shape."""
        inputs = (as_tensor(images) - self.mean) / self.deviation
        # OpenCV cannot run what `tf.reverse` becomes in ONNX.
        return tf.concat(tf.split(inputs, 3, -1)[::-1], -1) if self.bgr else inputs


_KINDS = [
    Preprocessing("imagenet", (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)),
    Preprocessing("ssd_tensorflow", (123, 117, 104), (1, 1, 1), half_pixel_centres=False),
    # The rest are those of `keras.applications`.
    Preprocessing("tf", (127.5, 127.5, 127.5), (127.5, 127.5, 127.5)),
    Preprocessing("caffe", (123.68, 116.779, 103.939), (1, 1, 1), bgr=True),
    Preprocessing("none", (0, 0, 0), (1, 1, 1)),
]


def preprocessing_named(name: str) -> Preprocessing:
    """One of `"imagenet"`, `"ssd_tensorflow"`, `"tf"`, `"caffe"` and `"none"`."""
    kinds = {kind.name: kind for kind in _KINDS}
    if name not in kinds:
        raise ValueError(f"preprocessing must be one of {list(kinds)}, not {name!r}.")
    return kinds[name]


def as_images(images: tf.Tensor) -> tf.Tensor:
    """Checks that the images are `[B, H, W, 3]`."""
    if not images.shape.is_compatible_with([None, None, None, 3]):
        raise ValueError(f"Images must be RGB of shape [B, H, W, 3], not {images.shape}.")
    return tf.ensure_shape(images, [None, None, None, 3])
