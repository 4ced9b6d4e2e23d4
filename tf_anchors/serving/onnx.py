"""Writes an ONNX file."""

from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tf_anchors.extras import optional
from tf_anchors.models.detector import Detector
from tf_anchors.ops.detection import sides_in_image
from tf_anchors.serving.formats import METADATA, Metadata, NmsOptions
from tf_anchors.serving.graphs import Outputs, candidates, portable_detections

_FEW_CLASSES = 20
"""ONNX's own NMS op finds the best K of every class, so with many it is slower than the loop."""


def write_onnx(net: Detector, metadata: Metadata, path: Path) -> None:
    """Writes the model that `metadata` describes."""
    convert = optional("tf2onnx.convert", "export")

    @tf.function(autograph=False)
    def serve(pixels: tf.Tensor) -> Outputs:
        options = metadata.suppression
        if not (metadata.nms and options):
            return candidates(net, pixels)
        if len(net.class_names) > _FEW_CLASSES or options.class_agnostic:
            return portable_detections(net, pixels, options)
        return _suppressed_by_kernel(candidates(net, pixels), options)

    spec = tf.TensorSpec([None if metadata.nms else 1, *net.img_shape, 3], name="pixels")
    model, _ = convert.from_function(serve, [spec], opset=18, inputs_as_nchw=["pixels"])
    _take_images(model.graph, metadata)
    _renew_nearest_resizes(model.graph)
    for output in model.graph.output if metadata.nms else ():
        output.type.tensor_type.shape.dim[0].dim_param = "batch"
    model.metadata_props.add(key=METADATA, value=metadata.to_json())
    path.write_bytes(model.SerializeToString())


def _suppressed_by_kernel(found: Outputs, options: NmsOptions) -> Outputs:
    """As `detect`, except that equal scores of different classes go by class before anchor."""
    sides = sides_in_image(found["boxes"])
    has_area = (sides[..., :1] > 0) & (sides[..., 1:] > 0)
    boxes, scores, columns, count = tf.image.combined_non_max_suppression(
        found["boxes"][:, :, None],
        found["scores"] * tf.cast(has_area, tf.float32),
        options.max_detections,
        options.max_detections,
        options.iou_threshold,
        options.score_threshold,
    )
    labels = (tf.cast(columns, tf.int32) + 1) * tf.cast(scores > 0, tf.int32)
    return {"boxes": boxes, "scores": scores, "labels": labels, "count": count}


def _take_images(graph: Any, metadata: Metadata) -> None:
    """Puts the steps from uint8 `images` before the input, float `[B, 3, H, W]` at the net's size.

    The converter would move the channels last of all, and so either move floats of the whole
    image or normalise along an axis of three. Each is several times slower.
    """
    onnx = optional("onnx", "export")
    node, (pixels,) = onnx.helper.make_node, graph.input
    to_float = {"to": onnx.TensorProto.FLOAT}
    if metadata.nms:
        shape = ["batch", "height", "width", 3]
        graph.initializer.append(
            onnx.numpy_helper.from_array(np.array(metadata.img_shape, np.int64), "size")
        )
        centres = "half_pixel" if metadata.half_pixel_centres else "asymmetric"
        bilinear = {"mode": "linear", "coordinate_transformation_mode": centres}
        steps = [
            node("Transpose", ["images"], ["planes"], perm=[0, 3, 1, 2]),
            node("Cast", ["planes"], ["floats"], **to_float),
            node("Shape", ["planes"], ["batch_and_depth"], end=2),
            node("Concat", ["batch_and_depth", "size"], ["new_shape"], axis=0),
            node("Resize", ["floats", "", "", "new_shape"], [pixels.name], **bilinear),
        ]
    else:  # OpenCV wants floats first
        shape = [1, *(metadata.img_shape or ()), 3]
        steps = [
            node("Cast", ["images"], ["floats"], **to_float),
            node("Transpose", ["floats"], [pixels.name], perm=[0, 3, 1, 2]),
        ]
    for place, step in enumerate(steps):
        graph.node.insert(place, step)
    pixels.CopyFrom(onnx.helper.make_tensor_value_info("images", onnx.TensorProto.UINT8, shape))


def _renew_nearest_resizes(graph: Any) -> None:
    """The converter names a mode that opset 13 dropped. Rounding a half up picks the same cells."""
    for node in graph.node:
        settings = {attribute.name: attribute for attribute in node.attribute}
        mode = settings.get("coordinate_transformation_mode")
        if mode is not None and mode.s == b"tf_half_pixel_for_nn":
            mode.s, settings["nearest_mode"].s = b"half_pixel", b"round_prefer_ceil"
