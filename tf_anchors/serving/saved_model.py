"""Writes a SavedModel, which serves pixels or encoded files."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import tensorflow as tf

from tf_anchors.data.encoded import decode_upright
from tf_anchors.models.detector import Detector
from tf_anchors.serving.formats import Metadata, NmsOptions
from tf_anchors.serving.graphs import Outputs, candidates, holding_weights, image_spec


def write_saved_model(net: Detector, metadata: Metadata, path: Path, *, resize: bool) -> None:
    """Writes the model that `metadata` describes."""
    assert metadata.suppression
    if metadata.nms:
        signatures = _signatures(net, metadata.suppression, resize)
    else:
        spec = image_spec(1, net.img_shape)
        signatures = tf.function(lambda images: candidates(net, images), spec, autograph=False)
    module = holding_weights(net)
    module.metadata = tf.Variable(metadata.to_json(), trainable=False)
    tf.saved_model.save(module, str(path), signatures)


def _signatures(net: Detector, options: NmsOptions, resize: bool) -> Any:
    graph = partial(tf.function, autograph=False)

    @graph(input_signature=image_spec(None))
    def from_pixels(images: tf.Tensor) -> Outputs:
        found = net.detect(images, resize=resize, **asdict(options))._asdict()
        return found | {"class_names": tf.gather(["", *net.class_names], found["labels"])}

    @graph(input_signature=[tf.TensorSpec([None], tf.string, "image_bytes")])
    def from_bytes(image_bytes: tf.Tensor) -> Outputs:
        outputs = from_pixels.get_concrete_function().structured_outputs
        specs = {name: tf.TensorSpec(x.shape[1:], x.dtype) for name, x in outputs.items()}

        def one(data: tf.Tensor) -> Outputs:
            return {name: x[0] for name, x in from_pixels(decode_upright(data)[None]).items()}

        return tf.map_fn(one, image_bytes, fn_output_signature=specs, parallel_iterations=2)

    return {"serving_default": from_pixels, "serving_bytes": from_bytes}
