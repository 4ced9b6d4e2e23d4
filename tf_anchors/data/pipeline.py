"""Streams augmented batches with their targets."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from tf_anchors.anchors.grid import AnchorGrid
from tf_anchors.data.augment import augment
from tf_anchors.data.records import Dataset
from tf_anchors.ops.boxes import PRIOR_SCALING
from tf_anchors.ops.targets import IGNORED, Targets, assign_targets

_ABSENT = -1


@dataclass(frozen=True)
class Pipeline:
    """Batches of `(images, Targets)`, where images are float32 `[B, H, W, 3]` RGB in 0..255.

    What an example looks like depends on the seed, the epoch and the record alone. So a run can
    resume at any step, and any number of replicas see the same data as one.

    Args:
        data: The records. Images are decoded as they are needed.
        grid: The anchors, with a static image shape.
        batch_size: Over all replicas.
        seed: For the order and the augmentation.
        scaling: See `encode_boxes`.
        half_pixel_centres: See `augment`.
    """

    data: Dataset
    grid: AnchorGrid
    batch_size: int
    seed: int = 0
    scaling: Sequence[float] = PRIOR_SCALING
    half_pixel_centres: bool = True

    @property
    def steps(self) -> int:
        """Batches per epoch."""
        return -(-len(self.data.records) // self.batch_size)

    def batches(
        self,
        epochs: int = 1,
        *,
        start: int = 0,
        reframe_until: int | None = None,
        context: tf.distribute.InputContext | None = None,
    ) -> tf.data.Dataset:
        """The batches from step `start` to the end of `epochs`.

        A short batch is filled up with images whose anchors are all ignored.

        Args:
            epochs: How many times to go through the records.
            start: How many steps to leave out.
            reframe_until: The first epoch without zooming out and cropping.
            context: From `distribute_datasets_from_function`, to get one worker's share alone.
        """
        context = context or tf.distribute.InputContext()
        replicas, count = context.num_replicas_in_sync, len(self.data.records)
        share = -(-self.batch_size // replicas)

        def schedule(epoch: tf.Tensor) -> tf.data.Dataset:
            luck = tf.random.stateless_uniform([count], [self.seed, epoch])
            missing = self.steps * self.batch_size - count
            order = tf.pad(tf.argsort(luck), [[0, missing]], constant_values=_ABSENT)
            table = tf.reshape(order, [self.steps, self.batch_size])
            filler = [[0, 0], [0, share * replicas - self.batch_size]]
            table = tf.pad(table, filler, constant_values=_ABSENT)
            table = tf.reshape(table, [self.steps, context.num_input_pipelines, -1])
            first = tf.maximum(start - epoch * self.steps, 0)
            own = tf.reshape(table[first:, context.input_pipeline_id], [-1])
            return tf.data.Dataset.from_tensor_slices((tf.fill(tf.shape(own), epoch), own))

        def example(epoch: tf.Tensor, index: tf.Tensor) -> tuple[tf.Tensor, ...]:
            parts = tf.numpy_function(self._load, [index], [tf.uint8, tf.float32, tf.int32])
            image, boxes, labels = map(tf.ensure_shape, parts, ([None, None, 3], [None, 4], [None]))
            changed = augment(
                image,
                boxes,
                labels,
                seed=[self.seed, (epoch + 1) * count + tf.cast(index, tf.int64)],
                shape=self.grid.img_shape,
                reframe=reframe_until is None or epoch < reframe_until,
                half_pixel_centres=self.half_pixel_centres,
            )
            return *changed, index != _ABSENT

        def with_targets(
            images: tf.Tensor, boxes: tf.Tensor, labels: tf.Tensor, present: tf.Tensor
        ) -> tuple[tf.Tensor, Targets]:
            targets = assign_targets(self.grid, boxes, labels, scaling=self.scaling)
            return images, Targets(tf.where(present[:, None], targets[0], IGNORED), targets[1])

        return (
            tf.data.Dataset.range(start // self.steps, epochs)
            .flat_map(schedule)
            .map(example, num_parallel_calls=tf.data.AUTOTUNE)
            .padded_batch(share, drop_remainder=True)
            .map(with_targets)
            .prefetch(2)
        )

    def _load(self, index: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        if index == _ABSENT:
            return (
                np.zeros((2, 2, 3), np.uint8),
                np.zeros((0, 4), np.float32),
                np.zeros(0, np.int32),
            )
        record = self.data.records[index]
        return record.load(), record.boxes, np.where(record.crowd, IGNORED, record.labels)
