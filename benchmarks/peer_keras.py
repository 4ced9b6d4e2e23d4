"""KerasHub and TF Model Garden."""

import keras
import keras_hub
import numpy as np
import tensorflow as tf
from keras_hub.src.models.retinanet.retinanet_label_encoder import RetinaNetLabelEncoder
from official.vision.losses import focal_loss as garden_focal
from official.vision.losses import maskrcnn_losses
from official.vision.modeling.layers import roi_generator
from official.vision.ops import anchor as garden_anchor
from official.vision.ops import box_ops, iou_similarity, sampling_ops

from benchmarks.cases import anchors_of, in_pixels
from benchmarks.contenders import (
    LEAVES_DELTAS,
    NO_FORCE,
    SHARED_FORCE,
    SWAPPED,
    as_anchor_sizes,
    as_arrays,
    as_detections,
    as_sample,
    as_targets,
)
from benchmarks.modes import GRAPHS, in_map, in_modes, with_gradients

HUB, GARDEN = "KerasHub", "Model Garden"
_PYRAMID = 3, 7, 3, [0.5, 1.0, 2.0], 4
_WEIGHTS = [10.0, 10.0, 5.0, 5.0]
_MATCHING = {HUB: NO_FORCE, GARDEN: SHARED_FORCE}


def _graphs(library, function, *arrays, modes=GRAPHS, **options):
    return in_modes(function, *arrays, library=library, modes=modes, **options)


def _y_first(deltas):
    """Both libraries order deltas as (dy, dx, dh, dw)."""
    return np.asarray(deltas)[..., SWAPPED]


def _hub_encoder(grid):
    generator = keras_hub.layers.AnchorGenerator("yxyx", *_PYRAMID)
    options = {"negative_threshold": 0.5, "box_variance": [1 / x for x in _WEIGHTS]}
    encoder = RetinaNetLabelEncoder(generator, "yxyx", **options)
    anchors = tf.constant(in_pixels(anchors_of(grid), grid))

    def run(boxes, labels):
        labels = tf.cast(labels, tf.float32)[..., None]
        return encoder._encode_sample(boxes, labels, anchors, *grid[2], 3)[::-1]

    return run


def _garden_encoder(grid):
    labeler = garden_anchor.AnchorLabeler(box_coder_weights=_WEIGHTS)
    anchors = {"3": tf.constant(in_pixels(anchors_of(grid), grid))[:, None]}

    def run(boxes, labels):
        labels, deltas, *_ = labeler.label_anchors(anchors, boxes, labels[:, None])
        return labels["3"], deltas["3"]

    return run


def _padded_pixels(grid, boxes, labels):
    return np.where(labels[..., None] > 0, in_pixels(boxes, grid), np.float32(-1))


def _matching(library):
    return {"read": lambda x: as_targets(x[0], _y_first(x[1])), "differs": _MATCHING[library]}


def assign_targets(grid, boxes, labels):
    arrays, one_image = (_padded_pixels(grid, boxes, labels), labels), _garden_encoder(grid)

    def each_image(boxes, labels):
        if len(boxes) == 1:
            return one_image(boxes[0], labels[0])
        kinds = tf.int32, tf.float32
        return tf.map_fn(lambda x: one_image(*x), (boxes, labels), fn_output_signature=kinds)

    # With many objects the plain graphs need gigabytes, and are by far the slowest.
    modes = GRAPHS if labels.size < 1000 else ["XLA"]
    hub = _graphs(HUB, _hub_encoder(grid), *arrays, modes=modes, **_matching(HUB))
    return hub | _graphs(GARDEN, each_image, *arrays, modes=modes, **_matching(GARDEN))


def assign_targets_in_map(grid, boxes, labels):
    arrays, hub = (_padded_pixels(grid, boxes, labels), labels), _hub_encoder(grid)

    def one_image(boxes, labels):
        return hub(boxes[None], labels[None])

    return {
        **in_map(one_image, *arrays, library=HUB, needs_padding=True, **_matching(HUB)),
        **in_map(_garden_encoder(grid), *arrays, library=GARDEN, **_matching(GARDEN)),
    }


bboxes_encode_in_map = assign_targets_in_map


def sample_targets(labels, **_):
    def contender(mode):
        sampler = sampling_ops.BalancedPositiveNegativeSampler(is_static=mode == "XLA")

        def one_image(labels):
            return tf.where(sampler.subsample(labels >= 0, 256, labels > 0), labels, -1)

        options = {"modes": [mode], "read": as_sample, "differs": LEAVES_DELTAS}
        return _graphs(GARDEN, lambda x: tf.map_fn(one_image, x), labels, **options)

    return contender("plain graph") | contender("XLA")


def focal_loss(logits, labels):
    classes = logits.shape[-1]
    # The first is what KerasHub's RetinaNet trains with. It gives the mean over the classes.
    hub = keras.losses.BinaryFocalCrossentropy(True, 0.25, 2.0, from_logits=True, reduction="sum")
    garden = garden_focal.FocalLoss(0.25, 2.0, reduction="sum")

    def contender(library, loss, scale):
        def total(logits, labels):
            positives = tf.reduce_sum(tf.cast(labels > 0, tf.float32))
            return loss(tf.one_hot(labels - 1, classes), logits) * scale / positives

        return _graphs(library, with_gradients(total, 1), logits, labels)

    return contender(HUB, hub, classes) | contender(GARDEN, garden, 1)


def rpn_loss(logits, deltas, labels, wanted, **_):
    score_loss, box_loss = maskrcnn_losses.RpnScoreLoss(256), maskrcnn_losses.RpnBoxLoss(1 / 9)
    weight = 9 * 4 * (labels > 0).sum() / (labels >= 0).sum()  # from its normalisation to ours

    def total(*tensors):
        logits, deltas, labels, wanted = ({"3": x} for x in tensors)
        return score_loss(logits, labels) + float(weight) * box_loss(deltas, wanted)

    arrays = (np.float32(x).reshape(len(x), 38, 50, -1) for x in (logits, deltas, labels, wanted))
    return _graphs(GARDEN, with_gradients(total, 2), *arrays)


def propose(grid, logits, deltas):
    anchors, sides = tf.constant(in_pixels(anchors_of(grid), grid)), np.tile(grid[2], 2)
    suppress = keras_hub.layers.NonMaxSuppression("yxyx", False, 0.7, 0.0, 300)

    def hub(logits, deltas):
        """KerasHub has no RPN, so this puts one together from its decoding and its NMS."""
        logits, best = tf.math.top_k(logits[..., 0], 6000)
        chosen = tf.gather(anchors, best), tf.gather(deltas, best, batch_dims=1)
        boxes = keras.utils.bounding_boxes.decode_deltas_to_boxes(*chosen, "yxyx", "yxyx")
        boxes = tf.clip_by_value(boxes, 0, np.float32(sides))
        large = tf.reduce_min(boxes[..., 2:] - boxes[..., :2], axis=-1) >= 16
        found = suppress(boxes, tf.where(large, tf.sigmoid(logits), 0.0)[..., None])
        return found["boxes"], found["confidence"]

    limits = {"test_pre_nms_top_k": 6000, "test_num_proposals": 300}
    generator = roi_generator.MultilevelROIGenerator(test_pre_nms_min_size_threshold=16.0, **limits)

    def garden(logits, deltas):
        level = ({"3": x[:, :, None]} for x in (deltas, logits, anchors[None]))
        return generator(*level, tf.constant([grid[2]], tf.float32), training=False)

    def read(found):
        return as_detections(found[0].numpy() / sides, found[1])

    arrays = logits, _y_first(deltas)
    return {
        **_graphs(HUB, hub, *arrays, modes=["XLA"], read=read),
        f"{HUB}, plain graph": "left out, since its boxes differ from its own under XLA",
        **_graphs(GARDEN, garden, *arrays, read=read),
    }


def anchors(size, static):
    generator, image = keras_hub.layers.AnchorGenerator("yxyx", *_PYRAMID), tf.zeros([1, *size, 1])

    def read(levels):
        return as_anchor_sizes(np.vstack([np.reshape(x, (-1, 4)) for x in levels.values()]))

    def garden():
        return garden_anchor.Anchor(*_PYRAMID, size).multilevel_boxes

    options = {"modes": GRAPHS if static else ["eager"], "read": read}
    contenders = _graphs(HUB, lambda: generator(image), **options)
    contenders |= _graphs(GARDEN, garden, **options)
    reason = "needs the size while tracing, so it has no compiled mode for a run-time size"
    return contenders | ({} if static else dict.fromkeys([HUB, GARDEN], reason))


def pairwise_iou(anchors, boxes):
    return _graphs(GARDEN, iou_similarity.iou, boxes, anchors)


def encode_boxes(anchors, boxes):
    return _graphs(
        GARDEN,
        lambda *x: box_ops.encode_boxes(*x, _WEIGHTS),
        *(boxes, anchors),
        read=lambda deltas: as_arrays(_y_first(deltas)),
    )


def decode_boxes(anchors, boxes):
    return _graphs(GARDEN, lambda *x: box_ops.decode_boxes(*x, _WEIGHTS), _y_first(boxes), anchors)


def convert_boxes(boxes, **_):
    convert = keras.utils.bounding_boxes.convert_format
    return _graphs("Keras", lambda x: convert(x, "center_xywh", "xyxy"), boxes)
