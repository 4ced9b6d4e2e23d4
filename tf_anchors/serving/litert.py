"""Writes a LiteRT file, with builtin ops only."""

import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tf_anchors.extras import optional
from tf_anchors.models.detector import Detector
from tf_anchors.serving import host
from tf_anchors.serving.formats import METADATA, Metadata
from tf_anchors.serving.graphs import (
    Outputs,
    candidates,
    holding_weights,
    image_spec,
    portable_detections,
)
from tf_anchors.serving.prefetch import prefetched
from tf_anchors.serving.runners import checked_image


def write_litert(
    net: Detector, metadata: Metadata, path: Path, calibration: Sequence[np.ndarray]
) -> None:
    """Writes the model that `metadata` describes, in eight bits if there are images for that."""
    optional("ai_edge_litert", "export")
    from tf_anchors.serving.flatbuffer import pack, state_input_size, unpack
    from tf_anchors.serving.quantise import quantise

    def serve(images: tf.Tensor) -> Outputs:
        if not (metadata.nms and metadata.suppression):
            return candidates(net, images)
        # LiteRT rounds when it resizes integers.
        pixels = net.preprocessing.resize(tf.cast(images, tf.float32), net.img_shape)
        return portable_detections(net, pixels, metadata.suppression)

    def sample(index: int) -> np.ndarray:
        image = checked_image(calibration[index])
        return host.resize(image, list(net.img_shape), net.preprocessing.half_pixel_centres)

    spec = image_spec(1, None if metadata.nms else net.img_shape)
    model = unpack(_convert(net, tf.function(serve, spec, autograph=False), path.parent))
    state_input_size(model, net.img_shape)
    if len(calibration):
        samples = (x.result() for _, x in prefetched(sample, range(len(calibration))))
        quantise(model, samples)
    path.write_bytes(pack(model))
    # LiteRT's convention for files that belong with a model is a zip archive after it.
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(METADATA, metadata.to_json())


def _convert(net: Detector, function: Any, scratch: Path) -> bytes:
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        tf.saved_model.save(holding_weights(net), folder, function)
        try:
            return tf.lite.TFLiteConverter.from_saved_model(folder).convert()
        except Exception as error:  # its own class is not public
            cause = str(error).strip()[-500:]
            raise ValueError(
                f"LiteRT cannot take this net. Try another --format.\n{cause}"
            ) from error
