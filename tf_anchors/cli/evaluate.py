"""The command `evaluate`."""

import logging
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np

from tf_anchors.analysis.curves import plot_precision_recall
from tf_anchors.analysis.draw import draw_mistakes, save_image
from tf_anchors.analysis.figures import save_figure
from tf_anchors.cli.printing import print_json, print_table
from tf_anchors.data.read import read_for_evaluation, read_splits
from tf_anchors.data.records import Dataset
from tf_anchors.evaluation.evaluate import Evaluation, evaluate, score_image
from tf_anchors.extras import optional
from tf_anchors.files import local_path
from tf_anchors.serving.destination import check_output
from tf_anchors.serving.runners import Runner, load_detector, model_file
from tf_anchors.training.held_out import LISTING, held_out

_MOST_PICTURES, _MOST_COLUMNS, _MOST_MISTAKES = 20, 10, 15
_PICTURES = "worst-[0-9][0-9]-*.png"
_log = logging.getLogger(__name__)


def run_evaluate(args: Namespace) -> None:
    model = model_file(args.model)
    if args.plot or args.draw:
        optional("matplotlib", "plot")  # so as to fail before the work
    earlier = sorted(local_path(args.draw).glob(_PICTURES)) if args.draw else []
    for picture in earlier:
        check_output(picture, args.overwrite, [])
    data = _read(args.data, args.split, args.data_format, model)
    if args.plot:
        images = (x.image for x in data.records if isinstance(x.image, Path))
        check_output(args.plot, args.overwrite, [model, args.data, *images])

    detector = load_detector(model)
    data = data.with_classes(detector.class_names)
    result = evaluate(detector, data, progress=sys.stderr.isatty())
    (print_json if args.json else print_evaluation)(result.as_dict())
    if args.plot:
        save_figure(plot_precision_recall(result), args.plot, overwrite=args.overwrite)
    if args.draw:
        drawn = _draw_worst(result, detector, data, Path(args.draw))
        for stale in set(earlier) - set(drawn):
            stale.unlink()
        _log.info("Drew the %d images with most mistakes in %s.", len(drawn), args.draw)


def _read(path: str, split: str | None, format: str | None, model: Path) -> Dataset:
    """The split that is asked for or declared, or else the images that training held out."""
    if split not in (None, "val") or not model.with_name(LISTING).is_file():
        return read_for_evaluation(path, split, format=format)
    try:
        data = read_for_evaluation(path, split, format=format)
    except ValueError:  # there is no such split
        held = held_out(model, read_splits(path, format=format)[0])
        if held is None:
            raise
    else:
        held = None if split or data.split in ("val", "test") else held_out(model, data)
        if held is None:
            return data
    _log.info("Evaluating on the %d images that training held out.", len(held.records))
    return held


def _draw_worst(result: Evaluation, detector: Runner, data: Dataset, folder: Path) -> list[Path]:
    """Runs the model on those images again, since an evaluation keeps no boxes."""
    paths = []
    for rank, index in enumerate(result.worst_images(_MOST_PICTURES), 1):
        record = data.records[index]
        pixels = record.load()
        scored, size = score_image(detector, record, pixels), record.size or pixels.shape[:2]
        threshold = result.score_floor if result.best_threshold is None else result.best_threshold
        picture = draw_mistakes(pixels, scored, size, result.class_names, threshold)
        name = record.image.stem[:50] if isinstance(record.image, Path) else f"image{index + 1}"
        paths.append(folder / f"worst-{rank:02}-{name}.png")
        save_image(picture, paths[-1], overwrite=True)
    return paths


def print_evaluation(report: dict[str, Any]) -> None:
    """Prints `Evaluation.as_dict()` as tables."""
    print("{images:,} images: COCO AP {ap:.3f}, AP50 {ap50:.3f}, AP75 {ap75:.3f}".format(**report))
    sizes = {size: report[f"ap_{size}"] for size in ("small", "medium", "large")}
    parts = [f"{size} {'none' if ap is None else f'{ap:.3f}'}" for size, ap in sizes.items()]
    print(f"AP by object size: {', '.join(parts)}")
    if report["best_threshold"] is None:
        print("Nothing is found at any threshold. Check that the model was trained on such data.")
    else:
        print(
            "Best score threshold {best_threshold:.3f}: "
            "F1 {f1:.3f}, precision {precision:.3f}, recall {recall:.3f}".format(**report)
        )

    header = ["class", "objects", "AP", "AP50", "VOC 11-point", "all-point", "precision", "recall"]
    keys = ("objects", "ap", "ap50", "ap_11_point", "ap_all_points", "precision", "recall")
    rows = [[name, *(row[key] for key in keys)] for name, row in report["classes"].items()]
    overall = [report.get(key, report.get(f"voc_{key}")) for key in keys[1:]]
    print_table(header, [*rows, ["(all)", sum(row[1] for row in rows), *overall]])
    if report["absent"]:
        print(f"\nLeft out of the means, for having no objects: {report['absent']}")
    _print_confusion(np.array(report["confusion"]), ["(background)", *report["class_names"]])
    if report["best_threshold"] is not None:
        print(f"\n{_advice(np.array(report['confusion']), sizes)}")


def _print_confusion(matrix: np.ndarray, names: list[str]) -> None:
    """The matrix or, if it would be too wide, its largest mistakes."""
    used = [*(np.flatnonzero(matrix.sum(0)[1:] + matrix.sum(1)[1:]) + 1), 0]
    if len(used) <= _MOST_COLUMNS:
        rows = [[names[k], *matrix[k, used].tolist()] for k in used]
        rows[-1][-1] = None
        print_table(["true \\ detected", *(names[k] for k in used)], rows)
        return
    mistakes = [(int(matrix[i, j]), i, j) for i, j in np.argwhere(matrix) if i != j]
    worst = sorted(mistakes, reverse=True)[:_MOST_MISTAKES]
    print_table(["true", "detected", "times"], [[names[i], names[j], n] for n, i, j in worst])


def _advice(matrix: np.ndarray, ap_by_size: dict[str, float | None]) -> str:
    """What to try against the commonest kind of mistake."""
    missed, false_alarms = matrix[1:, 0].sum(), matrix[0].sum()
    confused = matrix[1:, 1:].sum() - matrix.trace()
    counts = f"Missed: {missed:,}. Wrong class: {confused:,}. False alarms: {false_alarms:,}."
    small, *larger = ap_by_size.values()
    if not missed + confused + false_alarms:
        return counts
    if confused >= max(missed, false_alarms):
        step = "Check the labels of the classes that are confused, and add images of them."
    elif false_alarms > missed:
        step = "Look for objects that lack a label, and add images of what fools the model."
    elif small is not None and small < max(filter(None, larger), default=0) / 2:
        step = "Small objects do much worse, so try training with a larger --size."
    else:
        step = "Train for longer, or add images like those with misses."
    return f"{counts}\n{step} --draw FOLDER shows the worst images."
