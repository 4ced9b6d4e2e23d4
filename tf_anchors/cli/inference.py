"""The commands `detect`, `evaluate` and `export`."""

import sys
from argparse import Namespace
from collections import Counter
from pathlib import Path
from typing import Any

from tf_anchors.analysis import plot
from tf_anchors.cli.models import load_net
from tf_anchors.cli.printing import print_json, print_table
from tf_anchors.data.folders import find_images
from tf_anchors.data.images import ImageFiles, load_image
from tf_anchors.data.read import read_dataset
from tf_anchors.evaluation.evaluate import evaluate
from tf_anchors.files import check_free
from tf_anchors.serving.export import export
from tf_anchors.serving.runners import Runner, as_runner

_CALIBRATION_IMAGES = 100


def _detector(path: str, **options: Any) -> Runner:
    return as_runner(load_net(path) if path.endswith(".keras") else path, **options)


def run_detect(args: Namespace) -> int:
    if not 0 <= args.score_threshold <= 1:
        raise ValueError(f"--score-threshold must lie in 0 to 1, not {args.score_threshold}.")
    paths = find_images(args.images)
    pictures = _picture_paths(paths, Path(args.draw), args.overwrite) if args.draw else {}
    detector = _detector(args.model, score_threshold=args.score_threshold)
    results: list[dict[str, Any]] = []
    for path in paths:
        try:
            image = load_image(path)
        except ValueError as error:
            print(f"error: {error}", file=sys.stderr)
            results.append({"image": str(path), "error": str(error), "detections": []})
            continue
        found, names = detector(image), detector.class_names
        detections = [
            {"class": names[label - 1], "label": label, "score": score, "box": box}
            for box, score, label in zip(*(x.tolist() for x in found[:3]), strict=True)
            if score > args.score_threshold
        ]
        results.append({"image": str(path), "size": image.shape[:2], "detections": detections})
        if args.draw:
            figure = plot.plot_detections(image, found, names, min_score=args.score_threshold)
            plot.save_figure(figure, pictures[path], overwrite=args.overwrite)
    (print_json if args.json else _print_detections)(results)
    return int(any("error" in result for result in results))


def _picture_paths(images: list[Path], folder: Path, overwrite: bool) -> dict[Path, Path]:
    pictures, seen = {}, Counter[str]()
    for image in images:
        seen[image.stem.casefold()] += 1
        count = seen[image.stem.casefold()]
        pictures[image] = folder / f"{image.stem}.detections{'' if count == 1 else count}.png"
        check_free(pictures[image], overwrite)
    return pictures


def _print_detections(results: list[dict[str, Any]]) -> None:
    rows = []
    for result in (x for x in results if "error" not in x):
        for found in result["detections"]:
            box = [
                round(x * side) for x, side in zip(found["box"], result["size"] * 2, strict=True)
            ]
            rows.append([result["image"], found["class"], found["score"], *box])
        if not result["detections"]:
            rows.append([result["image"], "(nothing)", *[None] * 5])
    print_table(["image", "class", "score", "ymin", "xmin", "ymax", "xmax"], rows)


def run_evaluate(args: Namespace) -> None:
    if args.plot:
        check_free(args.plot, args.overwrite)
    data = read_dataset(args.data, args.split)
    result = evaluate(_detector(args.model), data, progress=sys.stderr.isatty())
    (print_json if args.json else print_evaluation)(result.as_dict())
    if args.plot:
        plot.save_figure(plot.plot_precision_recall(result), args.plot, overwrite=args.overwrite)


def print_evaluation(report: dict[str, Any]) -> None:
    """Prints `Evaluation.as_dict()` as a table."""
    print("{images:,} images: COCO AP {ap:.3f}, AP50 {ap50:.3f}, AP75 {ap75:.3f}".format(**report))
    rows = [[name, *list(row.values())[:3]] for name, row in report["classes"].items()]
    mean = ["(mean)", None, report["voc_ap_11_point"], report["voc_ap_all_points"]]
    print_table(["class", "objects", "VOC AP, 11-point", "all-point"], [*rows, mean])
    if report["absent"]:
        print(f"\nLeft out of the means, for having no objects: {report['absent']}")


def run_export(args: Namespace) -> None:
    paths = find_images(args.images)
    spread = paths[:: max(1, -(-len(paths) // _CALIBRATION_IMAGES))]
    compared = export(
        load_net(args.model),
        args.out,
        args.format,
        images=ImageFiles(spread),
        int8=args.int8,
        overwrite=args.overwrite,
        resize=not args.own_size,
        score_threshold=args.score_threshold,
        iou_threshold=args.iou_threshold,
        max_detections=args.max_detections,
    )
    print(f"Wrote {args.out}, and checked {compared} detections against {args.model}.")
