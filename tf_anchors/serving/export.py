"""Writes a net with its preprocessing, decoding and suppression, and checks what it wrote."""

import json
import logging
import tempfile
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tf_anchors.data.encoded import decode_upright
from tf_anchors.data.shapes import generate_shapes
from tf_anchors.extras import optional
from tf_anchors.files import PathLike, staged
from tf_anchors.ops.detection import Detections
from tf_anchors.reference import pairwise_iou
from tf_anchors.serving.formats import EXPORT_FORMATS
from tf_anchors.serving.quantise import mark_for_int8
from tf_anchors.serving.runners import (
    EXPORT_VERSION,
    METADATA,
    Runner,
    as_runner,
    load_detector,
)

_CHECKED_IMAGES = 4
_log = logging.getLogger(__name__)


def export(
    net: Any,
    path: PathLike,
    format: str | None = None,
    *,
    images: Sequence[np.ndarray] = (),
    int8: bool = False,
    overwrite: bool = False,
    **options: Any,
) -> int:
    """Exports a model that maps uint8 `images` to `boxes`, `scores`, `labels` and `count`.

    Args:
        net: An `SSDNet`.
        path: What to write. Nothing appears there unless the check passes.
        format: `"savedmodel"`, `"litert"` or `"onnx"`. The default follows a suffix of
            `.tflite` or `.onnx`, and is otherwise a SavedModel.
        images: Typical uint8 `[H, W, 3]` images to check on. The default is generated ones.
        int8: For LiteRT: quantise the convolutions, calibrated on `images`.
        overwrite: Whether to replace an earlier export.
        **options: For `SSDNet.detect`, such as `score_threshold`, or `resize=False` to run the
            net at each image's own size.

    Returns:
        How many detections the check compared.

    Raises:
        ValueError: If the written model does not agree with `net`.
    """
    path = Path(path)
    format = format or {".tflite": "litert", ".onnx": "onnx"}.get(path.suffix, "savedmodel")
    if format not in EXPORT_FORMATS:
        raise ValueError(f"format must be one of {EXPORT_FORMATS}, not {format!r}.")
    if int8 and (format != "litert" or not len(images)):
        raise ValueError("int8 needs the litert format, and images to calibrate on (--images).")
    if format != "savedmodel" and not options.get("resize", True):
        raise ValueError("Only a SavedModel can run the net at each image's own size.")
    if path.is_dir() and not (format == "savedmodel" and (path / "saved_model.pb").exists()):
        if any(path.iterdir()) or format != "savedmodel":
            raise FileExistsError(f"{path} is a folder of other files. Choose another name.")
        overwrite = True

    source = net.copy("float32")
    metadata = json.dumps({"format_version": EXPORT_VERSION, "class_names": net.class_names})

    def serve(images: tf.Tensor) -> dict[str, tf.Tensor]:
        return source.detect(images, portable=format != "savedmodel", **options)._asdict()

    with staged(path, overwrite=overwrite) as draft:
        if format == "savedmodel":
            _write_saved_model(serve, draft, metadata, source)
        elif format == "litert":
            _write_litert(serve, draft, metadata, source, images if int8 else ())
        else:
            _write_onnx(serve, draft, metadata)
        height, width = net.params.img_shape
        probes = generate_shapes(2, size=(height + 37, width + 90)).records
        samples = [images[k] for k in range(min(len(images), _CHECKED_IMAGES))]
        samples = samples or [record.load() for record in probes]
        floor, tolerance = options.get("score_threshold", 0.01), 0.15 if int8 else 1e-3
        return check(
            as_runner(net.copy("float32"), **options),
            load_detector(draft),
            samples,
            floor,
            tolerance,
        )


def _images(batch: int | None) -> list[tf.TensorSpec]:
    return [tf.TensorSpec([batch, None, None, 3], tf.uint8, name="images")]


def _holding(net: Any) -> tf.Module:
    """The weights without Keras, which would otherwise save its own functions and configuration."""
    module = tf.Module()
    module.weights = [weight.value for weight in net.weights]
    return module


def _write_saved_model(serve: Callable[..., Any], path: Path, metadata: str, net: Any) -> None:
    @tf.function(input_signature=_images(None), autograph=False)
    def from_pixels(images: tf.Tensor) -> dict[str, tf.Tensor]:
        found = serve(images)
        return found | {"class_names": tf.gather(["", *net.class_names], found["labels"])}

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, "image_bytes")], autograph=False)
    def from_bytes(image_bytes: tf.Tensor) -> dict[str, tf.Tensor]:
        outputs = from_pixels.get_concrete_function().structured_outputs
        specs = {name: tf.TensorSpec(x.shape[1:], x.dtype) for name, x in outputs.items()}

        def one(data: tf.Tensor) -> dict[str, tf.Tensor]:
            return {name: x[0] for name, x in from_pixels(decode_upright(data)[None]).items()}

        return tf.map_fn(one, image_bytes, fn_output_signature=specs, parallel_iterations=2)

    module = _holding(net)
    module.metadata = tf.Variable(metadata, trainable=False)
    signatures = {"serving_default": from_pixels, "serving_bytes": from_bytes}
    tf.saved_model.save(module, str(path), signatures)


def _write_litert(
    serve: Callable[..., Any], path: Path, metadata: str, net: Any, samples: Sequence[np.ndarray]
) -> None:
    optional("ai_edge_litert", "export")
    module = _holding(net)
    if len(samples):
        mark_for_int8(net, samples)
    with tempfile.TemporaryDirectory() as folder:
        signature = tf.function(serve, _images(1), autograph=False)
        tf.saved_model.save(module, folder, signature)
        converter = tf.lite.TFLiteConverter.from_saved_model(folder)
        converter.optimizations = [tf.lite.Optimize.DEFAULT] if len(samples) else []
        model = converter.convert()
    path.write_bytes(model)
    # LiteRT's convention for files that belong with a model is a zip archive after it.
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(METADATA, metadata)


def _write_onnx(serve: Callable[..., Any], path: Path, metadata: str) -> None:
    convert = optional("tf2onnx.convert", "export")
    function = tf.function(serve, autograph=False)
    model, _ = convert.from_function(function, _images(None), opset=18)
    model.metadata_props.add(key=METADATA, value=metadata)
    path.write_bytes(model.SerializeToString())


def check(
    source: Runner,
    written: Runner,
    images: Sequence[np.ndarray],
    floor: float,
    tolerance: float,
) -> int:
    """Compares two detectors, and returns how many of the source's detections it looked at.

    Rounding can tip a suppression or swap two near-equal scores, so nine in ten must agree.
    """
    agreed = np.concatenate([_agree(source(x), written(x), floor, tolerance) for x in images])
    if not len(agreed):
        _log.warning("The check saw no detections. Give images that have some (--images).")
    elif agreed.mean() < 0.9:
        raise ValueError(
            f"The exported model agrees with the source on only {agreed.sum()} of {len(agreed)} "
            "detections, so it was not kept. For int8, calibrate on more typical images."
        )
    return len(agreed)


def _agree(ours: Detections, theirs: Detections, floor: float, tolerance: float) -> np.ndarray:
    """For each rank, whether the scores are close and a detection that stands out has a twin."""
    count = max(ours.count, theirs.count)
    a, b = (np.pad(x.scores, (0, count - x.count), constant_values=floor) for x in (ours, theirs))
    close = np.abs(ours.boxes[:, None] - theirs.boxes).max(axis=-1, initial=0) <= tolerance / 10
    near = close | (pairwise_iou(ours.boxes, theirs.boxes) >= 1 - 3 * tolerance)
    twin = (near & (ours.labels[:, None] == theirs.labels)).any(axis=1)
    marginal = a <= a.min(initial=1) + tolerance
    return (np.abs(a - b) <= tolerance) & (marginal | np.pad(twin, (0, count - ours.count)))
