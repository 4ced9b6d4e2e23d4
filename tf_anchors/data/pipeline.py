"""Streams augmented batches."""

import numpy as np
import tensorflow as tf

from tf_anchors.data.augment import Example, augment, mosaic
from tf_anchors.data.records import Dataset
from tf_anchors.graph import op
from tf_anchors.matching.assignment import IGNORED

_CACHE_BYTES = 2**29
_MOST_DETAIL = 3  # times the net's input: more than any zoom shows
_MOSAIC_SHARE = 0.5


class Pipeline:
    """Batches of `(images, (boxes, labels), present)`, as `Detector.fit` takes them.

    Images are float32 `[B, H, W, 3]` RGB in 0..255, and objects are padded with zeros. A short
    batch is filled up with repeated images, which the `[B]` bool `present` marks false.

    What an example looks like depends on the seed, the epoch and the records alone. So a run can
    resume at any step, and any number of replicas see the same data as one.

    Args:
        data: The records. Images are decoded as they are needed, and up to 512 MB are kept.
        img_shape: The (height, width) of the net's input.
        batch_size: Over all replicas.
        seed: For the order and the augmentation.
        augmentation: A `style` of `augment`, or `"mosaic"`: jitter, with half of the examples
            made from four images.
        half_pixel_centres: See `augment`.
    """

    def __init__(
        self,
        data: Dataset,
        img_shape: tuple[int, int],
        batch_size: int,
        seed: int = 0,
        augmentation: str = "mosaic",
        half_pixel_centres: bool = True,
    ) -> None:
        self.records, self.img_shape, self.seed = data.records, img_shape, seed
        self.batch_size = min(batch_size, len(data.records))
        self.augmentation, self.half_pixel_centres = augmentation, half_pixel_centres
        self._cache: dict[int, np.ndarray] = {}
        self._cached_bytes = 0

    @property
    def steps(self) -> int:
        """Batches per epoch."""
        return -(-len(self.records) // self.batch_size)

    def batches(
        self,
        epochs: int = 1,
        *,
        start: int = 0,
        plain_epochs: int = 0,
        context: tf.distribute.InputContext | None = None,
    ) -> tf.data.Dataset:
        """The batches from step `start` to the end of `epochs`.

        Args:
            epochs: How many times to go through the records.
            start: How many steps to leave out.
            plain_epochs: How many of the last epochs show whole images.
            context: From `distribute_datasets_from_function`, to get one worker's share alone.
        """
        context = context or tf.distribute.InputContext()
        replicas, count = context.num_replicas_in_sync, len(self.records)
        share = -(-self.batch_size // replicas)

        def schedule(epoch: tf.Tensor) -> tf.data.Dataset:
            order = tf.argsort(tf.random.stateless_uniform([count], [self.seed, epoch]))
            # Places in that order, a row a step. Those past the batch or the data are filler.
            columns = np.arange(share * replicas)
            places = np.arange(self.steps)[:, None] * self.batch_size + columns
            present = (places < count) & (columns < self.batch_size)
            first = tf.maximum(start - epoch * self.steps, 0)

            def own(table: np.ndarray) -> tf.Tensor:
                by_worker = table.reshape(self.steps, context.num_input_pipelines, -1)
                return tf.reshape(
                    tf.constant(by_worker[:, context.input_pipeline_id])[first:], [-1]
                )

            indices = tf.gather(order, own(places % count))
            epochs = tf.fill(tf.shape(indices), epoch)
            return tf.data.Dataset.from_tensor_slices((epochs, indices, own(present)))

        def example(epoch: tf.Tensor, index: tf.Tensor, present: tf.Tensor) -> tuple:
            seed = tf.stack([self.seed, (epoch + 1) * count + tf.cast(index, tf.int64)])
            cropped = epoch < epochs - plain_epochs
            image, boxes, labels = self._example(index, seed, cropped)
            return image, (boxes, labels), present

        return (
            tf.data.Dataset.range(start // self.steps, epochs)
            .flat_map(op(schedule))
            .map(op(example), num_parallel_calls=tf.data.AUTOTUNE)
            .padded_batch(share, drop_remainder=True)
            .prefetch(2)
        )

    def _example(self, index: tf.Tensor, seed: tf.Tensor, cropped: tf.Tensor) -> Example:
        def single() -> Example:
            return augment(
                *self._read(index),
                seed,
                self.img_shape,
                style="ssd" if self.augmentation == "ssd" else "jitter",
                zoom_and_crop=cropped,
                half_pixel_centres=self.half_pixel_centres,
            )

        if self.augmentation != "mosaic":
            return single()
        chance, *others = tf.unstack(tf.random.stateless_uniform([4], seed))

        def tiled() -> Example:
            indices = [index, *(tf.cast(x * len(self.records), tf.int32) for x in others)]
            examples = list(map(self._read, indices))
            return mosaic(examples, seed, self.img_shape, self.half_pixel_centres)

        return tf.cond(cropped & (chance < _MOSAIC_SHARE), tiled, single)

    def _read(self, index: tf.Tensor) -> Example:
        parts = tf.numpy_function(self._load, [index], [tf.uint8, tf.float32, tf.int32], False)
        return Example(*map(tf.ensure_shape, parts, ([None, None, 3], [None, 4], [None])))

    def _load(self, index: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        record, pixels = self.records[index], self._cache.get(int(index))
        if pixels is None:
            pixels = _thinned(record.load(), self.img_shape)
            if self._cached_bytes < _CACHE_BYTES:
                self._cache[int(index)] = pixels
                self._cached_bytes += pixels.nbytes
        return pixels, record.boxes, np.where(record.crowd, IGNORED, record.labels)


def _thinned(pixels: np.ndarray, img_shape: tuple[int, int]) -> np.ndarray:
    """Drops rows and columns of a huge photo, which resampling would skip anyway."""
    for axis, side in enumerate(img_shape):
        have, need = pixels.shape[axis], _MOST_DETAIL * side
        if have > need:
            pixels = pixels.take((2 * np.arange(need) + 1) * have // (2 * need), axis)
    return pixels
