"""The command `detect`."""

import logging
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tf_anchors.analysis.draw import draw_detections, save_image
from tf_anchors.cli.printing import print_json, print_table
from tf_anchors.data.folders import find_images
from tf_anchors.data.images import load_image
from tf_anchors.files import local_path
from tf_anchors.serving.destination import check_output
from tf_anchors.serving.prefetch import prefetched
from tf_anchors.serving.results import ImageResult, save_coco
from tf_anchors.serving.runners import Runner, load_detector, model_file

_PICTURE = "*.detections*.png"
_log = logging.getLogger(__name__)


def run_detect(args: Namespace) -> int:
    model = model_file(args.model)
    paths, pictures = find_images(args.images), {}
    if args.draw:
        folder = local_path(args.draw)
        paths = [path for path in paths if not _is_picture(path, folder)] or paths
        pictures = _picture_paths(paths, folder)
    for output in [*pictures.values(), *filter(None, [args.coco])]:
        check_output(output, args.overwrite, [model, *paths] if output == args.coco else [model])
    detector, threshold = _detector(model, args.score_threshold)
    errors: dict[Path, str] = {}

    def detections() -> Iterator[tuple[ImageResult, np.ndarray]]:
        for path, loading in prefetched(load_image, paths):
            try:
                image = loading.result()
                found = detector(image, name=path).above(threshold)
            except ValueError as error:
                print(f"error: {error}", file=sys.stderr)
                errors[path] = str(error)
            else:
                yield ImageResult(path, image.shape[:2], found), image

    def draw(detected: tuple[ImageResult, np.ndarray]) -> None:
        result, image = detected
        picture = draw_detections(image, result.found, detector.class_names)
        save_image(picture, pictures[result.path], overwrite=args.overwrite)

    if args.draw:
        results = []
        for (result, _), drawing in prefetched(draw, detections()):
            drawing.result()
            results.append(result)
    else:
        results = [result for result, _ in detections()]
    if args.coco:
        save_coco(results, detector.class_names, args.coco, overwrite=args.overwrite)
    if args.json:
        entries = {x.path: _entry(x, detector.class_names) for x in results}
        entries |= {path: {"error": text, "detections": []} for path, text in errors.items()}
        print_json([{"image": str(path), **entries[path]} for path in paths])
    else:
        _print_detections(results, detector.class_names)
    return int(bool(errors))


def _detector(model: Path, asked: float | None) -> tuple[Runner, float]:
    """The model, and the score threshold to use with it."""
    detector = load_detector(model, score_threshold=asked)
    if asked is None:
        threshold = detector.default_threshold
        reason = "the model's best" if threshold == detector.best_threshold else "the default"
        _log.info("Keeping scores above %.3g, %s. --score-threshold changes it.", threshold, reason)
        return detector, threshold
    if detector.score_threshold is None:
        _log.warning("%s does not record its built-in threshold, which may be higher.", model)
    return detector, asked


def _is_picture(path: Path, folder: Path) -> bool:
    """Whether an earlier `--draw` into this folder wrote it."""
    return path.match(_PICTURE) and path.parent.resolve() == folder.resolve()


def _picture_paths(images: list[Path], folder: Path) -> dict[Path, Path]:
    pictures, seen = {}, Counter[str]()
    for image in images:
        seen[image.stem.casefold()] += 1
        count = seen[image.stem.casefold()]
        pictures[image] = folder / f"{image.stem}.detections{'' if count == 1 else count}.png"
    return pictures


def _entry(result: ImageResult, names: Sequence[str]) -> dict[str, Any]:
    detections = [
        {"class": names[label - 1], "label": label, "score": score, "box": box}
        for box, score, label in result.rows()
    ]
    return {"size": result.size, "detections": detections}


def _print_detections(results: list[ImageResult], names: Sequence[str]) -> None:
    rows: list[list[Any]] = []
    for result in results:
        for box, score, label in result.rows():
            pixels = [round(x * side) for x, side in zip(box, result.size * 2, strict=True)]
            rows.append([str(result.path), names[label - 1], score, *pixels])
        if not result.found.count:
            rows.append([str(result.path), "(nothing)", *[None] * 5])
    print_table(["image", "class", "score", "ymin", "xmin", "ymax", "xmax"], rows)
