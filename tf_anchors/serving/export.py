"""Writes a net with its preprocessing, decoding and suppression, and checks what it wrote."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tf_anchors.data.shapes import generate_shapes
from tf_anchors.files import PathLike, local_path, staged
from tf_anchors.models.detector import Detector
from tf_anchors.models.loader import load_model
from tf_anchors.models.stages import all_layers
from tf_anchors.serving import host
from tf_anchors.serving.check import FLOAT32, INT8, check
from tf_anchors.serving.destination import check_output, check_saved_model_output
from tf_anchors.serving.formats import EXPORT_FORMATS, SCORE_FLOOR, Metadata, NmsOptions
from tf_anchors.serving.graphs import run_candidates
from tf_anchors.serving.litert import write_litert
from tf_anchors.serving.onnx import write_onnx
from tf_anchors.serving.runners import checked_image, load_detector, model_file
from tf_anchors.serving.saved_model import write_saved_model

_SUFFIXES = {".tflite": "litert", ".onnx": "onnx"}
_CHECKED_IMAGES = 8


def export(
    net: Detector | PathLike,
    path: PathLike,
    format: str | None = None,
    *,
    images: Sequence[np.ndarray] = (),
    int8: bool = False,
    nms: bool = True,
    resize: bool = True,
    overwrite: bool = False,
    score_threshold: float = SCORE_FLOOR,
    iou_threshold: float | None = None,
    max_detections: int = 200,
    class_agnostic: bool = False,
) -> int:
    """Exports a model that maps uint8 `images` to `boxes`, `scores`, `labels` and `count`.

    Args:
        net: A `Detector`, its `.keras` file or its run's folder.
        path: What to write. Nothing appears there unless the check passes.
        format: `"savedmodel"`, `"litert"` or `"onnx"`. The default follows a suffix of
            `.tflite` or `.onnx`, and is otherwise a SavedModel.
        images: Typical uint8 `[H, W, 3]` images to check on. The default is generated ones.
        int8: For LiteRT: quantise the convolutions, calibrated on `images`.
        nms: If false, the model has fixed shapes and no loop. It takes one image of the net's size,
            and gives every anchor's `boxes` and `scores`.
        resize: If false, a SavedModel runs the net at each image's own size.
        overwrite: Whether to replace an earlier export.
        score_threshold: See `detect`, as for the rest.
        iou_threshold: The default is the net's own.
        max_detections: At most 10,000.
        class_agnostic: Whether classes suppress each other.

    Returns:
        How many detections the check compared.

    Raises:
        ValueError: If the written model does not agree with `net`.
    """
    path = local_path(path)
    format = format or _SUFFIXES.get(path.suffix.lower(), "savedmodel")
    _check_choices(format, int8=int8, calibrated=len(images) > 0, nms=nms, resize=resize)
    _check_path(path, format, overwrite, [] if isinstance(net, Detector) else [model_file(net)])
    net = net if isinstance(net, Detector) else load_model(model_file(net))
    iou_threshold = net.iou_threshold if iou_threshold is None else float(iou_threshold)
    options = NmsOptions(float(score_threshold), iou_threshold, int(max_detections), class_agnostic)
    half_pixel = net.preprocessing.half_pixel_centres
    shape = list(net.img_shape)
    metadata = Metadata(net.class_names, net.best_threshold, nms, options, shape, half_pixel)
    in_float32 = all(layer.dtype_policy.name == "float32" for layer in all_layers(net))
    source = net if in_float32 else net.copy("float32")
    samples = _samples(images, net.img_shape)
    if not nms:  # so that both models see the same pixels
        samples = [host.resize(image, shape, half_pixel) for image in samples]

    with staged(path, overwrite=overwrite or path.is_dir()) as draft:
        if format == "savedmodel":
            write_saved_model(source, metadata, draft, resize=resize)
        elif format == "litert":
            write_litert(source, metadata, draft, images if int8 else ())
        else:
            write_onnx(source, metadata, draft)
        try:
            written = load_detector(draft)
        except ValueError as error:
            raise ValueError(
                f"The runtime cannot load this net as {format}, so {path} was not written. "
                f"Try another --format.\n{error.__cause__ or error}"
            ) from error
        # Eight bits reorder the weak detections, which nobody is shown.
        tolerance, confident = (INT8, written.default_threshold) if int8 else (FLOAT32, 0.0)
        candidates = run_candidates(source, resize=resize)
        compared = check(candidates, written, samples, options, tolerance, confident)
        if format == "savedmodel":  # the folder may have gained files meanwhile
            check_saved_model_output(path, overwrite)
    return compared


def _check_choices(format: str, *, int8: bool, calibrated: bool, nms: bool, resize: bool) -> None:
    if format not in EXPORT_FORMATS:
        raise ValueError(f"format must be one of {EXPORT_FORMATS}, not {format!r}.")
    if int8 and (format != "litert" or not calibrated):
        raise ValueError("int8 needs the litert format, and images to calibrate on (--images).")
    if not resize and (format != "savedmodel" or not nms):
        raise ValueError("Only a SavedModel with NMS can run the net at each image's own size.")


def _check_path(path: Path, format: str, overwrite: bool, inputs: list[Path]) -> None:
    if path.suffix.lower() == ".keras":
        raise ValueError(
            f"{path} is the name of a Keras model, which is what export takes as its input. "
            "Name a .onnx or .tflite file, or a folder for a SavedModel."
        )
    if format == "savedmodel":
        check_saved_model_output(path, overwrite)
    else:
        check_output(path, overwrite, inputs)


def _samples(images: Sequence[np.ndarray], img_shape: tuple[int, int]) -> list[np.ndarray]:
    """The images to check on: some from all over the list, or else generated ones."""
    if not len(images):
        size = img_shape[0] + 37, img_shape[1] + 90
        return [record.load() for record in generate_shapes(2, size=size).records]
    count = min(len(images), _CHECKED_IMAGES)
    return [checked_image(images[k * len(images) // count]) for k in range(count)]
