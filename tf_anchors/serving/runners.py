"""One way to run a net or any export on an image. ONNX and LiteRT files need no TensorFlow."""

import os
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from tf_anchors.extras import optional
from tf_anchors.files import MAX_FILE_BYTES, PathLike, local_path
from tf_anchors.serving import host
from tf_anchors.serving.formats import METADATA, SCORE_FLOOR, USUAL_THRESHOLD, Metadata, NmsOptions

if TYPE_CHECKING:
    from tf_anchors.models.detector import Detector

Run: TypeAlias = Callable[[np.ndarray], Mapping[str, Any]]
"""From uint8 `[B, H, W, 3]` to a model's outputs by name."""

Model: TypeAlias = "Detector | Runner | PathLike"

RUN_MODEL = "model.keras"
"""The model in a training run's folder."""


class Found(NamedTuple):
    """One image's `Detections`, as arrays without padding."""

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    count: int  # type: ignore[assignment]

    def above(self, threshold: float) -> "Found":
        """Those that score above `threshold`."""
        kept = self.scores > threshold
        return Found(self.boxes[kept], self.scores[kept], self.labels[kept], int(kept.sum()))


@dataclass(frozen=True)
class Runner:
    """A model that is ready to run. Call it on one uint8 `[H, W, 3]` RGB image."""

    run: Run
    class_names: Sequence[str]
    score_threshold: float | None = None
    """No score at or under this comes out. None if the model does not say."""
    best_threshold: float | None = None
    """Of best F1 on the images that validated its training, if any did."""

    def __call__(self, image: np.ndarray, *, name: object = None) -> Found:
        """Detects in the image. If the model refuses it, the error starts with its `name`."""
        try:
            outputs = self.run(checked_image(image)[None])
        except ValueError as error:
            raise ValueError(f"{name}: {error}" if name else str(error)) from None
        boxes, scores, labels, count = (np.asarray(outputs[key])[0] for key in Found._fields)
        scores, labels = scores.astype(np.float32), labels.astype(np.int32)
        return Found(boxes[:count], scores[:count], labels[:count], int(count))

    @property
    def default_threshold(self) -> float:
        """What `tf-anchors detect` keeps scores above, unless it is told otherwise."""
        best = USUAL_THRESHOLD if self.best_threshold is None else self.best_threshold
        return max(best, self.score_threshold or 0)


def checked_image(image: np.ndarray) -> np.ndarray:
    """The image as an array, if it is one that a model takes."""
    image = np.asarray(image)
    if image.dtype != np.uint8 or image.shape[2:] != (3,) or not image.size:
        raise ValueError(f"An image must be uint8 [H, W, 3], not {image.dtype} {image.shape}.")
    return image


def as_runner(model: Model, **options: Any) -> Runner:
    """Wraps a `Detector`, with `options` for its `detect`, or loads a path."""
    if isinstance(model, Runner):
        return model
    if isinstance(model, str | os.PathLike):
        return load_detector(model, **options)
    from tf_anchors.serving.in_tensorflow import run_net

    floor = options.get("score_threshold", SCORE_FLOOR)
    return Runner(run_net(model, **options), model.class_names, floor, model.best_threshold)


def load_detector(path: PathLike, *, score_threshold: float | None = None) -> Runner:
    """Loads a `.keras` file, a run's folder or an export. It runs no code from them.

    Args:
        path: The model. An export's contents say which runtime it needs.
        score_threshold: The lowest scores that are wanted. By default that is 0.01, or what an
            export was given.

    Raises:
        ValueError: If it is no model, or has a higher threshold built in.
    """
    floor = SCORE_FLOOR if score_threshold is None else NmsOptions(score_threshold).score_threshold
    path = model_file(path)
    if path.suffix.lower() == ".keras" and not path.is_dir():
        from tf_anchors.models.loader import load_model

        return as_runner(load_model(path), score_threshold=floor)
    run, metadata = _open_export(path)
    options = metadata.suppression
    if options and score_threshold is not None:
        if metadata.nms and score_threshold < options.score_threshold:
            raise ValueError(
                f"{path} has a score threshold of {options.score_threshold:g} built in, so it "
                f"cannot give scores down to {score_threshold:g}. Export it again with a lower "
                "--score-threshold, or use its .keras model."
            )
        options = replace(options, score_threshold=score_threshold)
    if not metadata.nms:
        run = partial(_run_without_nms, run, replace(metadata, suppression=options))
    elif score_threshold is not None:
        run = partial(_run_above, run, score_threshold)
    built_in = options.score_threshold if options else None
    return Runner(run, metadata.class_names, built_in, metadata.best_threshold)


def model_file(path: PathLike) -> Path:
    """The path itself or, for a run's folder, its model."""
    path = local_path(path)
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    is_run = (path / RUN_MODEL).is_file() and not (path / "saved_model.pb").exists()
    return path / RUN_MODEL if is_run else path


def _run_above(run: Run, threshold: float, images: np.ndarray) -> Mapping[str, Any]:
    outputs = run(images)
    return {**outputs, "count": (np.asarray(outputs["scores"]) > threshold).sum(axis=1)}


def _run_without_nms(run: Run, metadata: Metadata, images: np.ndarray) -> Mapping[str, Any]:
    assert metadata.img_shape and metadata.suppression
    (image,) = images
    outputs = run(host.resize(image, metadata.img_shape, bool(metadata.half_pixel_centres))[None])
    boxes, scores = (np.asarray(outputs[name])[0] for name in ("boxes", "scores"))
    boxes, scores, labels = host.suppress(boxes, scores, metadata.suppression)
    return {"boxes": [boxes], "scores": [scores], "labels": [labels], "count": [len(scores)]}


def _open_export(path: Path) -> tuple[Run, Metadata]:
    if path.is_dir():
        if not (path / "saved_model.pb").exists():
            raise ValueError(f"{path}: not a model. It holds no saved_model.pb or {RUN_MODEL}.")
        from tf_anchors.serving.in_tensorflow import open_saved_model as open_model
    else:
        with path.open("rb") as file:
            open_model = _open_litert if file.read(8)[4:] == b"TFL3" else _open_onnx
    try:
        run, text = open_model(path)
        return run, Metadata.from_json(text)
    except ImportError:
        raise
    except Exception as error:  # each runtime has its own, with no common base
        raise ValueError(f"{path}: not a model from tf-anchors export. {error}") from error


def _open_litert(path: Path) -> tuple[Run, bytes]:
    with zipfile.ZipFile(path) as archive, archive.open(METADATA) as file:
        text = file.read(MAX_FILE_BYTES)
    runtime = optional("ai_edge_litert.interpreter", "export")
    runner = runtime.Interpreter(str(path), num_threads=cores()).get_signature_runner()
    return lambda x: runner(images=x), text


def _open_onnx(path: Path) -> tuple[Run, bytes]:
    runtime = optional("onnxruntime", "export")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = cores()
    session = runtime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]

    def run(images: np.ndarray) -> dict[str, np.ndarray]:
        return dict(zip(names, session.run(names, {"images": images}), strict=True))

    return run, session.get_modelmeta().custom_metadata_map[METADATA]


def cores() -> int:
    """How many threads a runtime gets."""
    return min(os.cpu_count() or 1, 8)
