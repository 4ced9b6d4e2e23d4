"""SSD-TensorFlow's box methods. Each flattens the per-level lists and calls a core op."""

from collections.abc import Sequence
from typing import TypeAlias

import tensorflow as tf

from tf_anchors.anchors.ssd import LayerAnchors
from tf_anchors.graph import TensorLike, as_tensor, op, run_as_graph, shape_of
from tf_anchors.matching.geometry import TINY
from tf_anchors.matching.inputs import as_objects
from tf_anchors.matching.iou import describe_matches
from tf_anchors.matching.matches import Matches, Tables
from tf_anchors.matching.scene import Scene, search_scene
from tf_anchors.models.ssd.params import SSDParams
from tf_anchors.ops.boxes import as_boxes, decode_boxes, from_centres
from tf_anchors.ops.heads import join_anchor_levels, join_levels
from tf_anchors.ops.losses import Losses, multibox_loss
from tf_anchors.ops.per_class import suppress_per_class
from tf_anchors.ops.targets import Targets, deltas_to

PerLevel: TypeAlias = Sequence[TensorLike]
PerClass: TypeAlias = dict[int, tf.Tensor]


class PerLevelMethods:
    """The methods of `SSDNet` that need no weights. They also run in a `tf.compat.v1` graph."""

    @property
    def params(self) -> SSDParams:
        """The net's parameters, which `SSDNet` provides."""
        raise NotImplementedError

    @op
    def bboxes_encode(
        self,
        labels: TensorLike,
        bboxes: TensorLike,
        anchors: Sequence[LayerAnchors],
        scope: str | None = None,
    ) -> tuple[list[tf.Tensor], list[tf.Tensor], list[tf.Tensor]]:
        """Encodes one image's objects. Each anchor takes its best object, however poor.

        Args:
            labels: `[M]`.
            bboxes: `[M, 4]`.
            anchors: From `anchors`.
            scope: A name scope for the ops.

        Returns:
            Per level: int64 labels `[H, W, A]`, localisations `[H, W, A, 4]` and scores
            `[H, W, A]`. A score is the IoU, raised to 1 for each object's forced match.
        """
        with tf.name_scope(scope or "ssd_bboxes_encode"):
            bboxes, labels = as_objects(bboxes, labels)
            if bboxes.shape.rank != 2:
                raise ValueError(f"bboxes must be one image's [M, 4], not {bboxes.shape}.")
            scaling = tuple(self.params.prior_scaling)
            return run_as_graph(_encode, labels, bboxes, _as_layers(anchors), scaling=scaling)

    @op
    def bboxes_decode(
        self,
        feat_localizations: PerLevel,
        anchors: Sequence[LayerAnchors],
        scope: str | None = None,
    ) -> list[tf.Tensor]:
        """Per level, turns `[..., H, W, A, 4]` localisations into boxes of the same shape."""
        if len(feat_localizations) != len(anchors):
            raise ValueError(
                f"There are {len(feat_localizations)} localisation layers "
                f"but {len(anchors)} levels of anchors."
            )
        with tf.name_scope(scope or "ssd_bboxes_decode"):
            deltas = tuple(as_boxes(x, "feat_localizations") for x in feat_localizations)
            scaling = tuple(self.params.prior_scaling)
            return run_as_graph(_decode, deltas, _as_layers(anchors), scaling=scaling)

    @op
    def detected_bboxes(
        self,
        predictions: PerLevel,
        localisations: PerLevel,
        select_threshold: float | None = None,
        nms_threshold: float = 0.5,
        clipping_bbox: TensorLike = None,
        top_k: int = 400,
        keep_top_k: int = 200,
    ) -> tuple[PerClass, PerClass]:
        """Non-maximum suppression of each class's `top_k` best boxes.

        Args:
            predictions: Per level, `[B, H, W, A, C]` scores.
            localisations: Per level, `[B, H, W, A, 4]` boxes from `bboxes_decode`.
            select_threshold: The lowest score to keep.
            nms_threshold: A box is suppressed by a better one that it overlaps more than this.
            clipping_bbox: `[4]`. If given, the results are clipped to it.
            top_k: How many boxes of each class go in.
            keep_top_k: How many boxes of each class come out, zero padded.

        Returns:
            Scores `[B, keep_top_k]` and boxes `[B, keep_top_k, 4]`, each in a dict by class.
        """
        return run_as_graph(
            _detected,
            tuple(map(as_tensor, predictions)),
            tuple(map(as_tensor, localisations)),
            tf.constant([select_threshold or 0, nms_threshold], tf.float32),
            None if clipping_bbox is None else as_boxes(clipping_bbox, "clipping_bbox"),
            classes=predictions[0].shape[-1] or self.params.num_classes,
            top_k=top_k,
            keep=keep_top_k,
        )

    @op
    def losses(
        self,
        logits: PerLevel,
        localisations: PerLevel,
        gclasses: PerLevel,
        glocalisations: PerLevel,
        gscores: PerLevel,
        match_threshold: float = 0.5,
        negative_ratio: float = 3.0,
        alpha: float = 1.0,
        label_smoothing: float = 0.0,
        scope: str | None = None,
    ) -> Losses:
        """`multibox_loss` on the outputs of `net` and batched outputs of `bboxes_encode`.

        An anchor is positive if its score is above `match_threshold`. `alpha` weighs the
        localisation loss.

        Returns:
            The classification and localisation losses. Minimise their sum.
        """
        with tf.name_scope(scope or "ssd_losses"):
            given = gclasses, glocalisations, gscores
            kinds = tf.int32, tf.float32, tf.float32
            targets = run_as_graph(
                _targets,
                *(tuple(as_tensor(x, t) for x in xs) for xs, t in zip(given, kinds, strict=True)),
                as_tensor(match_threshold),
            )
            return multibox_loss(
                join_levels(logits),
                join_levels(localisations),
                targets,
                negative_ratio=negative_ratio,
                label_smoothing=label_smoothing,
                localization_weight=alpha,
            )


def _as_layers(anchors: Sequence[LayerAnchors]) -> tuple[LayerAnchors, ...]:
    """As constants where they can be. A graph would take eager tensors as inputs, and fold none."""

    def fixed(part: TensorLike) -> tf.Tensor:
        known = None if tf.executing_eagerly() else tf.get_static_value(part)
        return as_tensor(part if known is None else known)

    return tuple(tuple(map(fixed, layer)) for layer in anchors)


def _encode(
    labels: tf.Tensor, boxes: tf.Tensor, layers: Sequence[LayerAnchors], *, scaling: Sequence[float]
) -> tuple[list[tf.Tensor], list[tf.Tensor], list[tf.Tensor]]:
    anchors = join_anchor_levels(layers)
    shapes = [[*shape_of(y)[:2], shape_of(h)[0]] for y, _, h, _ in layers]

    def describe(scene: Scene, matches: Matches) -> Tables:
        label = tf.where(matches.found, scene.labels_of(matches.object), 0)
        deltas = deltas_to(scene.boxes, matches.object, matches.anchor_box, matches.found, scaling)
        return label, deltas, tf.where(matches.forced, 1.0, matches.iou)

    def split(table: tf.Tensor) -> list[tf.Tensor]:
        parts = tf.split(table, [h * w * a for h, w, a in shapes], axis=1, num=len(shapes))
        pairs = zip(parts, shapes, strict=True)
        return [tf.reshape(part, [1, *shape, *table.shape[2:]]) for part, shape in pairs]

    def search(scene: Scene) -> tuple[list[tf.Tensor], list[tf.Tensor], list[tf.Tensor]]:
        classes, deltas, scores = describe_matches(scene, tf.constant(TINY), "bipartite", describe)
        return split(tf.cast(classes, tf.int64)), split(deltas), split(scores)

    return search_scene(search, boxes, labels, anchors, None)


def _decode(
    deltas: Sequence[tf.Tensor], layers: Sequence[LayerAnchors], *, scaling: Sequence[float]
) -> list[tf.Tensor]:
    pairs = zip(deltas, layers, strict=True)
    return [decode_boxes(x, from_centres(*layer), scaling=scaling) for x, layer in pairs]


def _targets(
    classes: PerLevel, deltas: PerLevel, scores: PerLevel, threshold: tf.Tensor
) -> Targets:
    def join(layers: PerLevel, *depth: int) -> tf.Tensor:
        batch = shape_of(classes[0])[0] if classes[0].shape.rank == 4 else 1
        return tf.concat([tf.reshape(x, [batch, -1, *depth]) for x in layers], axis=1)

    return Targets(tf.where(join(scores) > threshold, join(classes), 0), join(deltas, 4))


def _detected(
    predictions: PerLevel,
    localisations: PerLevel,
    thresholds: tf.Tensor,
    window: tf.Tensor | None,
    *,
    classes: int,
    top_k: int,
    keep: int,
) -> tuple[PerClass, PerClass]:
    scores, boxes = join_levels(predictions)[..., 1:], join_levels(localisations)
    least_score, iou_threshold = tf.unstack(thresholds, 2)
    found = suppress_per_class(
        scores, boxes, least_score, iou_threshold, window, top_k=top_k, keep=keep
    )
    scores, boxes = (dict(enumerate(tf.unstack(x, classes - 1, axis=1), start=1)) for x in found)
    return scores, boxes
