"""A backbone, a head, anchor levels, a matcher and a loss, put together as one Keras model."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeAlias

import keras
import tensorflow as tf

from tf_anchors.anchors.grid import AnchorGrid, image_sides
from tf_anchors.anchors.levels import AnchorLevel
from tf_anchors.anchors.ssd import ssd_feat_shapes_from_net
from tf_anchors.compiling import can_compile, with_open_batch
from tf_anchors.extras import check_backend
from tf_anchors.graph import Size, TensorLike, as_tensor, op, shape_of
from tf_anchors.matching.assignment import IGNORED, Assignment
from tf_anchors.matching.atss import match_atss
from tf_anchors.models import configs, fit_steps, presets
from tf_anchors.models.design import check_strides, checked_design, default_levels
from tf_anchors.models.outputs import Layers, as_maps, by_anchor
from tf_anchors.models.preprocessing import Preprocessing, as_images
from tf_anchors.models.pyramid import PyramidHead
from tf_anchors.models.recipe import LIGHT_RECIPE, Recipe
from tf_anchors.models.stages import all_layers, stages_of
from tf_anchors.ops.boxes import PRIOR_SCALING
from tf_anchors.ops.detection import Activation, Detections, detect
from tf_anchors.ops.heads import join_levels
from tf_anchors.ops.losses import Losses, multibox_loss
from tf_anchors.ops.quality import quality_loss
from tf_anchors.ops.targets import Targets, encode_targets

Matcher: TypeAlias = Callable[[AnchorGrid, tf.Tensor, tf.Tensor], Assignment]
Loss: TypeAlias = Callable[[tf.Tensor, tf.Tensor, Targets], Losses]


@keras.saving.register_keras_serializable("tf_anchors")
class Detector(keras.Model):
    """A one-stage detector. Calling it maps `[B, H, W, 3]` RGB in 0..255 to logits and deltas.

    `fit` takes batches of `(images, (boxes, labels))`, padded or ragged, and needs no loss.

    Args:
        backbone: Maps normalised images to `[B, H, W, D]` feature maps, finest first.
        class_names: The names of labels 1, 2, and so on.
        img_shape: The (height, width) that `detect` and `train` resize to.
        head: A layer that maps the list of feature maps to two lists, with an entry per level:
            logits `[B, H, W, A * C]` and deltas `[B, H, W, A * 4]`. With a column per class the
            scores are sigmoids, and with a background column before those a softmax. The default
            is a `PyramidHead`.
        levels: The anchors of each level. The default is one square of 5 strides a cell.
        matcher: `(grid, boxes, labels) -> Assignment`. The default is `match_atss`.
        loss: `(logits, deltas, targets) -> Losses`. The default is `quality_loss`, or for a head
            with a background column `multibox_loss`.
        preprocessing: The normalisation that the backbone expects: `"imagenet"`, `"tf"` (-1..1),
            `"caffe"` (BGR less its mean), `"none"` or `"ssd_tensorflow"`.
        **kwargs: For `keras.Model`, such as `dtype="mixed_bfloat16"`.

    Attributes:
        best_threshold: The score of best F1 on the validation images, once `train` has found it.

    >>> pixels = keras.Input((None, None, 3))
    >>> backbone = keras.Model(pixels, keras.layers.Conv2D(8, 16, strides=16)(pixels))
    >>> Detector(backbone, ["cat", "dog"], (64, 96)).anchor_grid().boxes.shape
    TensorShape([24, 4])
    """

    iou_threshold = 0.6
    """The default of `detect`."""

    def __init__(
        self,
        backbone: keras.layers.Layer,
        class_names: Sequence[str],
        img_shape: tuple[int, int] = (320, 320),
        *,
        head: keras.layers.Layer | None = None,
        levels: Sequence[AnchorLevel] | None = None,
        matcher: Matcher | None = None,
        loss: Loss | None = None,
        preprocessing: str = "imagenet",
        **kwargs: Any,
    ) -> None:
        check_backend(keras.backend.backend())
        super().__init__(autocast=False, **kwargs)
        for name, part in (("backbone", backbone), ("head", head or backbone)):
            if not isinstance(part, keras.layers.Layer):
                raise TypeError(f"{name} must be a Keras model or layer, not {part!r}.")
        self._design = checked_design(class_names, img_shape, preprocessing)
        self.best_threshold: float | None = None
        if isinstance(backbone, keras.Sequential) and not backbone.built:
            backbone.build((None, None, None, 3))  # or it would keep the first size that it saw
        self.backbone = backbone
        self.head = self._default_head(levels, loss) if head is None else head
        # Tracing is slow, so each size's layers are read once, and eager calls share a graph.
        self._static_layers = functools.lru_cache(32)(self._symbolic_layers)
        self._graph = functools.partial(  # which hides it from Keras's tracking
            tf.function(self._forward, autograph=False, reduce_retracing=True)
        )
        self._design = replace(self._design, levels=tuple(levels or self._default_levels()))
        self.matcher: Matcher = matcher or match_atss
        self.loss_function: Loss = loss or self._default_loss()
        self._check_parts()
        self._record: Callable[[Losses], None] | None = None
        self.built = True

    @classmethod
    def from_preset(cls, name: str, class_names: Sequence[str], **options: Any) -> "Detector":
        """A ready detector: `"lite"`, `"ssd300"`, `"ssd300_voc"` or `"ssd512"`.

        Args:
            name: The preset.
            class_names: The names of labels 1, 2, and so on.
            **options: `weights` is `"imagenet"` (the default, from the Hugging Face hub), the path
                of a safetensors file, or None for random ones. `width` thins a net with random
                weights. `img_shape`, `levels`, `matcher`, `loss` and `dtype` replace the preset's
                own.
        """
        return presets.build(cls, name, class_names, **options)

    def _default_head(self, levels: Sequence[AnchorLevel] | None, loss: Loss | None) -> PyramidHead:
        maps = as_maps(self.backbone(keras.Input((*self.img_shape, 3))))
        per_cell = [len(level.sizes) for level in levels] if levels else [1] * len(maps)
        background = getattr(loss, "func", loss) is multibox_loss
        classes = len(self.class_names)
        return PyramidHead(classes, per_cell, background=background, dtype=self.dtype_policy)

    def _default_levels(self) -> list[AnchorLevel]:
        maps = [layer.shape[1:3] for layer in self._static_layers(self.img_shape)[0]]
        return default_levels(maps, self.img_shape)

    def _default_loss(self) -> Loss:
        return multibox_loss if self.activation == "softmax" else quality_loss

    def _check_parts(self) -> None:
        check_strides(self.anchor_grid())
        try:
            inspect.signature(self.loss_function).bind("logits", "deltas", "targets")
        except TypeError:
            raise TypeError(
                "loss must take (logits, deltas, targets), as quality_loss does. "
                f"Call {self.loss_function!r} inside such a function."
            ) from None
        wants_background = {multibox_loss: True, quality_loss: False}
        loss = getattr(self.loss_function, "func", self.loss_function)
        if wants_background.get(loss) == (self.activation == "sigmoid"):
            raise ValueError(
                f"{loss.__name__} needs a head {'with' if wants_background[loss] else 'without'} "
                "a background column. Change the head or the loss."
            )

    @property
    def class_names(self) -> list[str]:
        """The names of labels 1, 2, and so on."""
        return list(self._design.class_names)

    @property
    def img_shape(self) -> tuple[int, int]:
        """The (height, width) that `detect` and `train` resize to."""
        return self._design.img_shape

    @property
    def levels(self) -> tuple[AnchorLevel, ...]:
        """The anchors of each prediction layer."""
        return self._design.levels

    @property
    def preprocessing(self) -> Preprocessing:
        """How the net resizes and normalises."""
        return self._design.preprocessing

    @property
    def scaling(self) -> Sequence[float]:
        """What the deltas are divided by."""
        return PRIOR_SCALING

    @property
    def activation(self) -> Activation:
        """`"softmax"` if the logits have a background column, else `"sigmoid"`."""
        columns = {layer.shape[-1] for layer in self._static_layers(self.img_shape)[0]}
        classes = len(self.class_names)
        if columns not in ({classes}, {classes + 1}):
            raise ValueError(
                f"The head gives {sorted(columns)} logits an anchor for {classes} classes. "
                "Give one per class, with or without a background column before them."
            )
        return "sigmoid" if columns == {classes} else "softmax"

    def _forward(self, inputs: tf.Tensor, training: bool = False) -> tuple[Layers, Layers]:
        """Per level, logits `[B, H, W, A, C]` and deltas `[B, H, W, A, 4]` of normalised images."""
        maps = as_maps(self.backbone(inputs, training=training))
        return by_anchor(*self.head(maps, training=training))

    def _symbolic_layers(self, sides: tuple[int, int]) -> tuple[Layers, Layers]:
        return self._forward(keras.Input((*sides, 3)))

    @op
    def anchor_grid(self, img_shape: TensorLike = None) -> AnchorGrid:
        """The anchors for inputs of this (height, width), ints or tensors. Default: its own."""
        sides = self.img_shape if img_shape is None else image_sides(img_shape)
        if all(isinstance(side, int) for side in sides):
            logits, _ = self._static_layers(sides)
        else:
            # This costs a pass over one image. With none, oneDNN's convolutions get shapes wrong.
            logits, _ = self._forward(tf.zeros([1, *sides, 3]))
        return self._grid_on(logits, sides)

    def _grid_on(self, logits: Layers, sides: Sequence[Size]) -> AnchorGrid:
        return AnchorGrid(self.levels, ssd_feat_shapes_from_net(logits), sides)

    @op
    def preprocess(self, images: TensorLike) -> tf.Tensor:
        """Resizes and normalises `[B, H, W, 3]` or `[H, W, 3]` RGB in 0..255, for the backbone."""
        inputs = self.preprocessing.normalise(images)
        if inputs.shape.rank == 3:
            return self.preprocessing.resize(inputs[None], self.img_shape)[0]
        return self.preprocessing.resize(as_images(inputs), self.img_shape)

    @op
    def call(self, images: TensorLike, training: bool = False) -> tuple[tf.Tensor, tf.Tensor]:
        """Logits `[B, N, C]` and deltas `[B, N, 4]` for RGB in 0..255, at its own size."""
        inputs = self.preprocessing.normalise(as_images(as_tensor(images)))
        logits, deltas = self._forward(inputs, training)
        return join_levels(logits), join_levels(deltas)

    @op
    def detect(self, images: TensorLike, *, resize: bool = True, **options: Any) -> Detections:
        """Finds the objects in uint8 RGB images.

        Args:
            images: `[B, H, W, 3]`, or `[H, W, 3]` for results without a batch axis.
            resize: If false, the net runs at the images' own size and not at `img_shape`.
            **options: For `tf_anchors.detect`, such as `score_threshold`.

        Returns:
            `Detections`, normalised by the original images.
        """
        images = tf.convert_to_tensor(images)
        if images.dtype != tf.uint8:
            raise ValueError(f"detect takes uint8 RGB in 0..255, not {images.dtype.name}.")
        if images.shape.rank == 3:
            return Detections(*(x[0] for x in self.detect(images[None], resize=resize, **options)))
        # Other runtimes round when they resize integers. Normalising last is the cheaper order.
        images = as_images(as_tensor(images) if options.get("portable") else images)
        images = self.preprocessing.resize(images, self.img_shape) if resize else images
        inputs = self.preprocessing.normalise(images)
        logits, deltas = (self._graph if tf.executing_eagerly() else self._forward)(inputs)
        grid = self._grid_on(logits, shape_of(inputs)[1:3])
        options.setdefault("iou_threshold", self.iou_threshold)
        return detect(
            logits, deltas, grid, activation=self.activation, scaling=self.scaling, **options
        )

    @op
    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> tf.Tensor:
        """What `fit` and `train` minimise: the loss, and the regularisers' penalties.

        Args:
            x: The images.
            y: `(boxes, labels)`, or a dict of them.
            y_pred: The logits and the deltas.
            sample_weight: `[B]` bool. Images marked false are left out.
            training: Not used.
        """
        boxes, labels = fit_steps.objects_of(y)
        grid = self.anchor_grid(shape_of(x)[1:3])
        if isinstance(boxes, tf.Tensor) and can_compile():
            boxes = with_open_batch(boxes)  # compiling takes seconds, and saves under 1% of a step
        assignment = self.matcher(grid, boxes, labels)
        targets = encode_targets(assignment, grid, boxes, scaling=self.scaling)
        if sample_weight is not None:
            if tf.convert_to_tensor(sample_weight).dtype != tf.bool:
                raise ValueError("A detector takes no sample weights. Label a box -1 to ignore it.")
            counted = tf.where(sample_weight[:, None], targets.labels, IGNORED)
            targets = targets._replace(labels=counted)
        logits, deltas = y_pred
        losses = self.loss_function(logits, deltas, targets)
        if self._record:
            self._record(losses)
        # Each replica adds its own loss to the total, so they share the penalties.
        replicas = tf.distribute.get_strategy().num_replicas_in_sync
        return sum(losses) + sum(map(as_tensor, self.losses)) / replicas

    @contextmanager
    def recording(self) -> Iterator[list[Losses]]:
        """Yields a list, to which `compute_loss` adds its two terms."""
        recorded: list[Losses] = []
        self._record = recorded.append
        try:
            yield recorded
        finally:
            self._record = None

    def make_train_function(self, force: bool = False) -> None:
        """Has Keras check and pad each batch ahead of the compiled step."""
        with fit_steps.guarded(self, "train_step", len(self.class_names)):
            super().make_train_function(force)

    def make_test_function(self, force: bool = False) -> None:
        """See `make_train_function`."""
        with fit_steps.guarded(self, "test_step", len(self.class_names)):
            super().make_test_function(force)

    def stages(self) -> list[list[keras.layers.Layer]]:
        """The backbone's layers, grouped by the size of their output, finest first."""
        return stages_of(self.backbone, self.img_shape)

    def freeze(self, stages: int) -> None:
        """Stops the backbone's first `stages` from training. It unfreezes nothing."""
        if stages < 0:
            raise ValueError(f"stages must be at least 0, not {stages}.")
        for stage in self.stages()[:stages] if stages else []:
            for layer in stage:
                layer.trainable = False
        self.train_function = None

    @property
    def named_weights(self) -> dict[str, keras.Variable]:
        """The weights, by names that do not depend on what else the process has built."""
        return {f"{k}/{weight.name}": weight for k, weight in enumerate(self.weights)}

    @property
    def recipe(self) -> Recipe:
        """The defaults of `train`. It freezes stages only of a backbone that it knows."""
        known = any(getattr(x, "fixed_statistics", False) for x in all_layers(self.backbone))
        return LIGHT_RECIPE if known else LIGHT_RECIPE._replace(freeze=0)

    @property
    def pretrainable_weights(self) -> list[keras.Variable]:
        """The weights that a classifier would have trained before."""
        return list(self.backbone.weights)

    @property
    def pretrained(self) -> bool:
        """Whether those have been trained. Until then, each bias and norm is one value repeated."""
        vectors = (weight.numpy() for weight in self.pretrainable_weights if weight.ndim == 1)
        return any(vector.min() < vector.max() for vector in vectors)

    @property
    def predictors(self) -> list[keras.layers.Layer]:
        """The layers that give the logits and the deltas, where the head lists them."""
        kinds = ("class_predictors", "box_predictors")
        return [layer for kind in kinds for layer in getattr(self.head, kind, [])]

    @property
    def identity(self) -> dict[str, Any]:
        """What tells this net from another, as JSON values that are the same in any process."""
        return configs.identity(self)

    def adapted(
        self,
        class_names: Sequence[str],
        img_shape: tuple[int, int],
        levels: Sequence[AnchorLevel] | None,
    ) -> "Detector":
        """A net like this one, with random weights, for other classes, input size or anchors."""
        levels = levels or self.levels
        config = self.get_config() | configs.design_config(class_names, img_shape, levels)
        per_cell = [len(level.sizes) for level in levels]
        if isinstance(self.head, PyramidHead):
            config["head"]["config"] |= {"classes": len(class_names), "anchors_per_cell": per_cell}
        return configs.rebuilt(self, config | {"best_threshold": None})

    def copy(self, dtype: str | None = None) -> "Detector":
        """A net with the same weights, under its own policy or one such as `"mixed_float16"`."""
        config = self.get_config()
        net = configs.rebuilt(self, configs.with_policy(config, dtype) if dtype else config)
        for own, copied in zip(self.weights, net.weights, strict=True):
            copied.assign(own.numpy())
            copied.trainable, copied.regularizer = own.trainable, own.regularizer
        return net

    def get_config(self) -> dict[str, Any]:
        """What `save` stores beside the weights."""
        return configs.common_config(self) | self._parts_config()

    def _parts_config(self) -> dict[str, Any]:
        return {
            "backbone": keras.saving.serialize_keras_object(self.backbone),
            "head": keras.saving.serialize_keras_object(self.head),
            "preprocessing": self.preprocessing.name,
            **configs.design_config(self.class_names, self.img_shape, self.levels),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "Detector":
        """The inverse of `get_config`, for every format version."""
        return configs.from_config(cls._from_parts, config)

    @classmethod
    def _from_parts(cls, config: dict[str, Any], **kwargs: Any) -> "Detector":
        return cls(
            keras.saving.deserialize_keras_object(config["backbone"]),
            config["class_names"],
            config["img_shape"],
            head=keras.saving.deserialize_keras_object(config["head"]),
            levels=[AnchorLevel(**level) for level in config["levels"]],
            preprocessing=config["preprocessing"],
            **kwargs,
        )
