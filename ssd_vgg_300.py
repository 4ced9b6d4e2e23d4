"""SSD on VGG16, for Keras 3, with anchors built in the graph from its prediction layers.

>>> net = SSDNet(SSD300._replace(num_classes=4, width=0.125))
>>> net.anchor_grid((300, 300)).boxes.shape
TensorShape([8732, 4])
>>> net.detect(tf.zeros([2, 480, 640, 3], tf.uint8)).boxes.shape
TensorShape([2, 200, 4])
"""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_anchors.anchors.grid import AnchorGrid
from tf_anchors.anchors.levels import AnchorLevel, ssd_size_bounds_to_values
from tf_anchors.anchors.ssd import (
    LayerAnchors,
    layer_anchors,
    ssd_anchor_one_layer,
    ssd_anchors_all_layers,
    ssd_feat_shapes_from_net,
)
from tf_anchors.files import PathLike, check_version
from tf_anchors.graph import TensorLike, as_tensor, op, shape_of
from tf_anchors.models.preprocessing import PREPROCESSING, Preprocessing
from tf_anchors.models.ssd import vgg
from tf_anchors.models.ssd.geometry import Geometry
from tf_anchors.models.ssd.params import SSDParams, from_config, to_config
from tf_anchors.models.ssd.per_level import PerLevelMethods, join_levels
from tf_anchors.models.ssd.weights import restore
from tf_anchors.ops.detection import Detections, detect
from tf_anchors.ops.losses import multibox_loss
from tf_anchors.ops.targets import assign_targets

__all__ = [
    "SSD300",
    "SSD300_VOC",
    "SSD512",
    "SSDNet",
    "SSDParams",
    "ssd_anchor_one_layer",
    "ssd_anchors_all_layers",
    "ssd_feat_shapes_from_net",
    "ssd_size_bounds_to_values",
]

FORMAT_VERSION = 1
"""Of the configuration and the order of weights in a `.keras` file."""


def _chain(*sides: float) -> list[tuple[float, float]]:
    return list(zip(sides, sides[1:], strict=False))


SSD300 = SSDParams(
    img_shape=(300, 300),
    num_classes=21,
    no_annotation_label=21,
    feat_layers=["block4", "block7", "block8", "block9", "block10", "block11"],
    feat_shapes=[(38, 38), (19, 19), (10, 10), (5, 5), (3, 3), (1, 1)],
    anchor_size_bounds=[0.15, 0.90],
    anchor_sizes=_chain(21, 45, 99, 153, 207, 261, 315),
    anchor_ratios=[[2, 1 / 2], *[[2, 1 / 2, 3, 1 / 3]] * 3, [2, 1 / 2], [2, 1 / 2]],
    anchor_steps=[8, 16, 32, 64, None, None],  # 100 and 300 at 300 px, and even at any other size
    anchor_offset=0.5,
    normalizations=[20, -1, -1, -1, -1, -1],
    prior_scaling=[0.1, 0.1, 0.2, 0.2],
)
"""SSD-TensorFlow's default SSD300."""

SSD300_VOC = SSD300._replace(
    anchor_size_bounds=[0.20, 0.90], anchor_sizes=_chain(30, 60, 111, 162, 213, 264, 315)
)
"""SSD300 with the anchor sizes of Caffe's VOC model."""

SSD512 = SSD300._replace(
    img_shape=(512, 512),
    feat_layers=[*SSD300.feat_layers, "block12"],
    feat_shapes=[(64, 64), (32, 32), (16, 16), (8, 8), (4, 4), (2, 2), (1, 1)],
    anchor_size_bounds=[0.10, 0.90],
    anchor_sizes=_chain(20.48, 51.2, 133.12, 215.04, 296.96, 378.88, 460.8, 542.72),
    anchor_ratios=[[2, 1 / 2], *[[2, 1 / 2, 3, 1 / 3]] * 4, [2, 1 / 2], [2, 1 / 2]],
    anchor_steps=[8, 16, 32, 64, None, None, None],  # 128, 256 and 512 at 512 px
    normalizations=[20, -1, -1, -1, -1, -1, -1],
    topology="ssd512",
)
"""SSD-TensorFlow's SSD512."""


@keras.saving.register_keras_serializable("tf_anchors")
class SSDNet(PerLevelMethods, keras.Model):
    """The SSD net. Calling it maps `[B, H, W, 3]` RGB in 0..255 to logits and deltas.

    `fit` takes batches of `(images, (boxes, labels))`, as for `assign_targets`, and needs no loss.

    Args:
        params: A preset, or one changed with `_replace`. The default is `SSD300`.
        **kwargs: For `keras.Model`, such as `dtype="mixed_bfloat16"`.

    Attributes:
        parts: The layers, by their names in SSD-TensorFlow checkpoints.
    """

    default_params = SSD300

    def __init__(self, params: SSDParams | None = None, **kwargs: Any) -> None:
        super().__init__(autocast=False, **kwargs)
        params = self.default_params if params is None else params
        # Assigning these as attributes would let Keras wrap their lists in its own types.
        self.__dict__.update(_geometry=Geometry(params), _params=params)
        self.parts = self._make_parts()
        any_size = [tf.TensorSpec([None, None, None, 3])]
        self.__dict__["_graph"] = tf.function(self._forward, any_size, autograph=False)
        # Keras cannot make variables in a TF1 graph, where the box methods must still work.
        if tf.compat.v1.executing_eagerly_outside_functions():
            self.build()

    def _make_parts(self) -> dict[str, keras.layers.Layer]:
        params, policy = self.params, self.dtype_policy
        parts = {}
        gain = self.preprocessing.deviation[0] / 58  # photos vary by about 58
        for steps in self._geometry.blocks.values():
            for step in steps:
                parts[step.name], gain = vgg.make_layer(step, params.width, gain, policy), 1.0
        heads = zip(params.feat_layers, self.levels, params.normalizations, strict=True)
        for block, level, scale in heads:
            if scale > 0:
                norm = vgg.L2Normalization(scale, name=f"{block}_norm", dtype=policy)
                parts[f"{block}_box/L2Normalization"] = norm
            for kind, depth in (("loc", 4), ("cls", params.num_classes)):
                name = f"{block}_box/conv_{kind}"
                parts[name] = vgg.make_head(name, len(level.sizes) * int(depth), policy)
        return parts

    def build(self, input_shape: Any = None) -> None:
        """Makes the weights, which do not depend on the input's shape."""
        channels = {"": 3}
        for block, steps in self._geometry.blocks.items():
            channels[block] = list(channels.values())[-1]
            for layer in (self.parts[step.name] for step in steps if step.filters):
                layer.build((None, None, None, channels[block]))
                channels[block] = layer.filters
        for name, layer in self.parts.items():
            if "_box/" in name:
                layer.build((None, None, None, channels[name.split("_box/")[0]]))

    @property
    def levels(self) -> tuple[AnchorLevel, ...]:
        """The anchors of each prediction layer."""
        return self._geometry.levels

    @property
    def preprocessing(self) -> Preprocessing:
        """How the net resizes and normalises."""
        return PREPROCESSING[self.params.preprocessing]

    @property
    def class_names(self) -> list[str]:
        """The names of labels 1, 2, and so on. Unnamed classes go by their numbers."""
        return list(map(str, self.params.class_names or range(1, self.params.num_classes)))

    @op
    def net(
        self,
        inputs: TensorLike,
        is_training: bool = True,
        update_feat_shapes: bool = True,
        dropout_keep_prob: float = 1.0,
        prediction_fn: Callable[[tf.Tensor], tf.Tensor] = tf.nn.softmax,
        reuse: Any = None,
        scope: str | None = None,
    ) -> tuple[list[tf.Tensor], list[tf.Tensor], list[tf.Tensor], dict[str, tf.Tensor]]:
        """Runs the net on preprocessed `[B, H, W, 3]` images.

        Args:
            inputs: From `preprocess`.
            is_training: Whether dropout applies.
            update_feat_shapes: Whether to call `update_feature_shapes`.
            dropout_keep_prob: For the outputs of blocks 6 and 7.
            prediction_fn: Turns logits into predictions.
            reuse: Has no effect: a net always reuses its own weights.
            scope: A name scope for the ops.

        Returns:
            Per level, float32 predictions `[B, H, W, A, C]`, localisations `[B, H, W, A, 4]` and
            logits `[B, H, W, A, C]`; and the output of each block by name.
        """
        with tf.name_scope(scope or "ssd_vgg"):
            end_points = self._features(inputs, 1 - dropout_keep_prob if is_training else 0.0)
            logits, localisations = self._heads(end_points)
            if update_feat_shapes:
                self.update_feature_shapes(logits)
            return [prediction_fn(x) for x in logits], localisations, logits, end_points

    def _features(self, inputs: TensorLike, dropout: float = 0.0) -> dict[str, tf.Tensor]:
        features = _as_images(as_tensor(inputs))
        features = self._geometry.large_enough(features, shape_of(features)[1:3])
        end_points = {}
        for block, steps in self._geometry.blocks.items():
            for step in steps:
                if step.pad:
                    features = tf.pad(features, [[0, 0], *[[step.pad, step.pad]] * 2, [0, 0]])
                features = self.parts[step.name](features)
            end_points[block] = features
            if dropout and block in ("block6", "block7"):
                features = tf.nn.dropout(features, dropout)
        return end_points

    def _heads(self, end_points: dict[str, tf.Tensor]) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        logits, deltas = [], []
        for block, level in zip(self.params.feat_layers, self.levels, strict=True):
            features = end_points[block]
            if norm := self.parts.get(f"{block}_box/L2Normalization"):
                features = norm(features)
            shape = [*shape_of(features)[:3], len(level.sizes)]
            scores, moves = (self.parts[f"{block}_box/conv_{x}"](features) for x in ("cls", "loc"))
            logits.append(tf.reshape(as_tensor(scores), [*shape, self.params.num_classes]))
            deltas.append(tf.reshape(as_tensor(moves), [*shape, 4]))
        return logits, deltas

    def _forward(self, inputs: tf.Tensor) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        return self._heads(self._features(inputs))

    def update_feature_shapes(self, predictions: Sequence[Any]) -> None:
        """Sets `params.feat_shapes` to each layer's `[H, W, A]`, if those are static."""
        if all(None not in list(layer.shape[1:4]) for layer in predictions):
            shapes = ssd_feat_shapes_from_net(predictions)
            self.__dict__["_params"] = self.params._replace(feat_shapes=shapes)

    def anchor_grid(self, img_shape: TensorLike = None) -> AnchorGrid:
        """The anchors for inputs of this (height, width), ints or tensors. Default: its own."""
        return self._geometry.grid(img_shape)

    def anchors(self, img_shape: TensorLike, dtype: Any = np.float32) -> list[LayerAnchors]:
        """`anchor_grid` as one `(y, x, h, w)` per level. See `ssd_anchor_one_layer`."""
        return layer_anchors(self.anchor_grid(img_shape), dtype)

    @op
    def preprocess(self, images: TensorLike) -> tf.Tensor:
        """Resizes and normalises `[B, H, W, 3]` or `[H, W, 3]` RGB in 0..255, for `net`."""
        inputs = self.preprocessing.normalise(images)
        if inputs.shape.rank == 3:
            return self.preprocessing.resize(inputs[None], self.params.img_shape)[0]
        return self.preprocessing.resize(_as_images(inputs), self.params.img_shape)

    @op
    def call(self, images: TensorLike) -> tuple[tf.Tensor, tf.Tensor]:
        """Logits `[B, N, C]` and deltas `[B, N, 4]` for RGB in 0..255, at its own size."""
        logits, deltas = self._forward(self.preprocessing.normalise(images))
        return join_levels(logits), join_levels(deltas)

    @op
    def detect(self, images: TensorLike, *, resize: bool = True, **options: Any) -> Detections:
        """Finds the objects in uint8 RGB images.

        Args:
            images: `[B, H, W, 3]`, or `[H, W, 3]` for results without a batch axis.
            resize: If false, the net runs at the images' own size and not at `params.img_shape`.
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
        images = _as_images(as_tensor(images) if options.get("portable") else images)
        images = self.preprocessing.resize(images, self.params.img_shape) if resize else images
        inputs = self.preprocessing.normalise(images)
        if tf.executing_eagerly():  # a graph fuses each convolution with its bias and ReLU
            inputs = self._geometry.large_enough(inputs, inputs.shape[1:3])
            logits, deltas = self._graph(inputs)
        else:
            logits, deltas = self._forward(inputs)
        grid = self._geometry.grid_on(ssd_feat_shapes_from_net(logits), shape_of(inputs)[1:3])
        heads = join_levels(logits), join_levels(deltas)
        return detect(*heads, grid, scaling=self.params.prior_scaling, **options)

    @op
    def compute_loss(
        self, x: Any = None, y: Any = None, y_pred: Any = None, sample_weight: Any = None, **_: Any
    ) -> tf.Tensor:
        """What `fit` minimises: the multibox loss for `y = (boxes, labels)`, or a dict of them."""
        if sample_weight is not None:
            raise ValueError("SSDNet takes no sample weights. Label a box -1 to have it ignored.")
        boxes, labels = (y["boxes"], y["labels"]) if isinstance(y, dict) else y
        grid = self.anchor_grid(shape_of(x)[1:3])
        targets = assign_targets(grid, boxes, labels, scaling=self.params.prior_scaling)
        logits, deltas = y_pred
        return tf.add(*multibox_loss(logits, deltas, targets))

    @property
    def named_weights(self) -> dict[str, keras.Variable]:
        """The weights by their names in SSD-TensorFlow checkpoints, without the scope."""
        names = {"kernel": "weights", "bias": "biases", "gamma": "gamma"}
        parts = self.parts.items()
        return {f"{part}/{names[w.name]}": w for part, layer in parts for w in layer.weights}

    def restore(self, path: PathLike, *, reset_classes: bool = False) -> None:
        """Loads an SSD-TensorFlow checkpoint, or slim's `vgg_16` for the backbone alone.

        From then on the net preprocesses as SSD-TensorFlow does.

        Args:
            path: A checkpoint's prefix, its `.index` or `.data-*` file, or its folder.
            reset_classes: Leave the class heads as they are, to train on other classes.

        Raises:
            ValueError: If a file or variable is missing or a shape is wrong. Nothing is changed.
        """
        restore(self, path, reset_classes=reset_classes)
        self.__dict__["_params"] = self.params._replace(preprocessing="ssd_tensorflow")
        self.train_function = self.test_function = self.predict_function = None

    def copy(self, dtype: str) -> "SSDNet":
        """A net with the same parameters and weights, under a policy such as `"mixed_float16"`."""
        net = type(self)(self.params, dtype=dtype)
        net.set_weights(self.get_weights())
        return net

    def get_config(self) -> dict[str, Any]:
        """What `save` stores beside the weights."""
        return {"format_version": FORMAT_VERSION, "params": to_config(self.params)}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "SSDNet":
        """The inverse of `get_config`."""
        check_version(config["format_version"], FORMAT_VERSION)
        return cls(from_config(config["params"]))


def _as_images(images: tf.Tensor) -> tf.Tensor:
    if not images.shape.is_compatible_with([None, None, None, 3]):
        raise ValueError(f"Images must be RGB of shape [B, H, W, 3], not {images.shape}.")
    return tf.ensure_shape(images, [None, None, None, 3])
