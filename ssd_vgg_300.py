"""SSD on VGG16, for Keras 3, with anchors built in the graph from its prediction layers.

>>> net = SSDNet(SSD300._replace(num_classes=4, width=0.125))
>>> net.anchor_grid((300, 300)).boxes.shape
TensorShape([8732, 4])
>>> net.detect(tf.zeros([2, 480, 640, 3], tf.uint8)).boxes.shape
TensorShape([2, 200, 4])
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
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
from tf_anchors.files import PathLike
from tf_anchors.graph import Size, TensorLike, as_tensor, op
from tf_anchors.matching.iou import match_iou
from tf_anchors.models import configs
from tf_anchors.models.detector import Detector
from tf_anchors.models.outputs import Layers, by_anchor
from tf_anchors.models.preprocessing import as_images, preprocessing_named
from tf_anchors.models.recipe import VGG_RECIPE
from tf_anchors.models.ssd.geometry import Geometry
from tf_anchors.models.ssd.multibox import MultiboxHead
from tf_anchors.models.ssd.params import SSDParams, from_config, to_config
from tf_anchors.models.ssd.per_level import PerLevelMethods
from tf_anchors.models.ssd.vgg import VGG
from tf_anchors.models.ssd.weights import restore
from tf_anchors.ops.detection import Activation
from tf_anchors.ops.losses import Losses, multibox_loss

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


class _PenaltiesAndLosses(list[tf.Tensor]):
    """`losses` is a list to Keras and a method to SSD-TensorFlow, so this is both."""

    def __init__(self, penalties: Sequence[tf.Tensor], method: Callable[..., Losses]) -> None:
        super().__init__(penalties)
        self._method = method

    @op
    def __call__(self, *args: Any, **kwargs: Any) -> Losses:
        return self._method(*args, **kwargs)


@keras.saving.register_keras_serializable("tf_anchors")
class SSDNet(PerLevelMethods, Detector):
    """The `Detector` of the SSD paper, with SSD-TensorFlow's methods besides.

    Args:
        params: A preset, or one changed with `_replace`. The default is `SSD300`.
        **kwargs: A `matcher` or a `loss` to replace SSD's, or arguments of `keras.Model`, such as
            `dtype="mixed_bfloat16"`.
    """

    default_params = SSD300
    iou_threshold = 0.45
    recipe = VGG_RECIPE

    def __init__(self, params: SSDParams | None = None, **kwargs: Any) -> None:
        params = self.default_params if params is None else params
        geometry, dtype = Geometry(params), kwargs.get("dtype")
        gain = preprocessing_named(params.preprocessing).deviation[0] / 58  # photos vary by 58
        backbone = VGG(geometry.blocks, params.feat_layers, params.width, gain, dtype=dtype)
        head = MultiboxHead(params, dtype=dtype)
        # Keras cannot make variables in a TF1 graph, where the box methods must still work.
        if tf.compat.v1.executing_eagerly_outside_functions():
            backbone.build(None)
            head.build([(None, None, None, backbone.channels(x)) for x in params.feat_layers])
        self._geometry = geometry
        super().__init__(
            backbone,
            params.class_names or list(map(str, range(1, params.num_classes))),
            params.img_shape,
            head=head,
            levels=geometry.levels,
            preprocessing=params.preprocessing,
            matcher=kwargs.pop("matcher", None) or match_iou,
            loss=kwargs.pop("loss", None) or multibox_loss,
            **kwargs,
        )

    def _check_parts(self) -> None:
        """`Geometry` has checked them."""

    @property
    def params(self) -> SSDParams:
        """The net's parameters. To change one, make a new net."""
        return self._geometry.params

    @property
    def scaling(self) -> Sequence[float]:
        """What the deltas are divided by."""
        return self.params.prior_scaling

    @property
    def activation(self) -> Activation:
        """Column 0 of the logits is the background."""
        return "softmax"

    @property
    def losses(self) -> _PenaltiesAndLosses:
        """Keras's list of penalties. Called, it is SSD-TensorFlow's `PerLevelMethods.losses`."""
        return _PenaltiesAndLosses(super(PerLevelMethods, self).losses, super().losses)

    @property
    def layers(self) -> list[keras.layers.Layer]:
        """Every layer of the backbone and of the head. Format version 1 stores weights by this."""
        return [*self.backbone.layers, *self.head.layers]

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
    ) -> tuple[Layers, Layers, Layers, dict[str, tf.Tensor]]:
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
            dropout = 1 - dropout_keep_prob if is_training else 0.0
            end_points = self.backbone.end_points(as_images(as_tensor(inputs)), dropout)
            maps = [end_points[block] for block in self.params.feat_layers]
            logits, localisations = by_anchor(*self.head(maps))
            if update_feat_shapes:
                self.update_feature_shapes(logits)
            return [prediction_fn(x) for x in logits], localisations, logits, end_points

    def _forward(self, inputs: tf.Tensor, training: bool = False) -> tuple[Layers, Layers]:
        _, deltas, logits, _ = self.net(inputs, update_feat_shapes=False, prediction_fn=tf.identity)
        return logits, deltas

    def update_feature_shapes(self, predictions: Sequence[Any]) -> None:
        """Sets `params.feat_shapes` to each layer's `[H, W, A]`, if those are static."""
        if all(None not in list(layer.shape[1:4]) for layer in predictions):
            shapes = ssd_feat_shapes_from_net(predictions)
            if shapes != self.params.feat_shapes:
                self._geometry = Geometry(self.params._replace(feat_shapes=shapes))

    def anchor_grid(self, img_shape: TensorLike = None) -> AnchorGrid:
        """The anchors for inputs of this (height, width), ints or tensors. Default: its own."""
        return self._geometry.grid(img_shape)

    def _grid_on(self, logits: Layers, sides: Sequence[Size]) -> AnchorGrid:
        return self._geometry.grid_on(ssd_feat_shapes_from_net(logits), sides)

    def anchors(self, img_shape: TensorLike, dtype: Any = np.float32) -> list[LayerAnchors]:
        """`anchor_grid` as one `(y, x, h, w)` per level. See `ssd_anchor_one_layer`."""
        return layer_anchors(self.anchor_grid(img_shape), dtype)

    def stages(self) -> list[list[keras.layers.Layer]]:
        """The layers of each block."""
        blocks = self._geometry.blocks.values()
        return [[self.backbone.by_name[step.name] for step in steps] for steps in blocks]

    @property
    def named_weights(self) -> dict[str, keras.Variable]:
        """The weights by their names in SSD-TensorFlow checkpoints, without the scope."""
        names = {"kernel": "weights", "bias": "biases", "gamma": "gamma"}
        layers = {**self.backbone.by_name, **self.head.by_name}.items()
        return {f"{name}/{names[w.name]}": w for name, layer in layers for w in layer.weights}

    @property
    def pretrainable_weights(self) -> list[keras.Variable]:
        """Those of VGG16, conv1 to conv7."""
        return [x for name, x in self.named_weights.items() if name.startswith("conv")]

    @property
    def identity(self) -> dict[str, Any]:
        """What tells this net from another. `feat_shapes` only follows the last input."""
        params = {name: x for name, x in to_config(self.params).items() if name != "feat_shapes"}
        return super().identity | params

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
        self._geometry = Geometry(self.params._replace(preprocessing="ssd_tensorflow"))
        self._design = replace(self._design, preprocessing=preprocessing_named("ssd_tensorflow"))
        self.train_function = self.test_function = self.predict_function = None

    def adapted(
        self,
        class_names: Sequence[str],
        img_shape: tuple[int, int],
        levels: Sequence[AnchorLevel] | None,
    ) -> "SSDNet":
        """A net like this one, with random weights, for other classes, input size or anchors."""
        params = to_config(self.params.adapted(class_names, img_shape, levels))
        return configs.rebuilt(self, self.get_config() | {"params": params, "best_threshold": None})

    def _parts_config(self) -> dict[str, Any]:
        return {"params": to_config(self.params)}

    @classmethod
    def _from_parts(cls, config: dict[str, Any], **kwargs: Any) -> "SSDNet":
        return cls(from_config(config["params"]), **kwargs)
