"""Writes an ONNX file."""

from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tf_anchors.extras import optional
from tf_anchors.models.detector import Detector
from tf_anchors.serving.formats import METADATA, Metadata
from tf_anchors.serving.graphs import Outputs, candidates, portable_detections


def write_onnx(net: Detector, metadata: Metadata, path: Path) -> None:
    """Writes the model that `metadata` describes."""
    convert = optional("tf2onnx.convert", "export")

    @tf.function(autograph=False)
    def serve(pixels: tf.Tensor) -> Outputs:
        if metadata.nms and metadata.suppression:
            return portable_detections(net, pixels, metadata.suppression)
        return candidates(net, pixels)

    spec = tf.TensorSpec([None if metadata.nms else 1, *net.img_shape, 3], name="pixels")
    model, _ = convert.from_function(serve, [spec], opset=18, inputs_as_nchw=["pixels"])
    _take_images(model.graph, metadata)
    _renew_nearest_resizes(model.graph)
    for output in model.graph.output if metadata.nms else ():
        output.type.tensor_type.shape.dim[0].dim_param = "batch"
    model.metadata_props.add(key=METADATA, value=metadata.to_json())
    path.write_bytes(model.SerializeToString())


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
        bilinear = {"mode": "linear", "coordinate_transformation_mode": centres, "axes": [2, 3]}
        steps = [
            node("Transpose", ["images"], ["planes"], perm=[0, 3, 1, 2]),
            node("Cast", ["planes"], ["floats"], **to_float),
            node("Resize", ["floats", "", "", "size"], [pixels.name], **bilinear),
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
