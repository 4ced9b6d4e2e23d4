"""The arguments of `evaluate`, `detect` and `export`."""

import argparse
from collections.abc import Callable

from tf_anchors.cli.options import add_data, add_json, add_out, add_overwrite
from tf_anchors.serving.formats import EXPORT_FORMATS, NmsOptions

_ANY_MODEL = "a .keras file, a run's folder or an export"


def add_commands(add: Callable[[str, str, str], argparse.ArgumentParser]) -> None:
    """Adds the commands through `add(name, module, text)`."""
    _evaluate(add("evaluate", "evaluate", "measure average precision, and count the mistakes"))
    _detect(add("detect", "detect", "find objects in images"))
    _export(add("export", "export", "write a SavedModel, LiteRT or ONNX model"))


def _evaluate(command: argparse.ArgumentParser) -> None:
    command.add_argument("model", metavar="MODEL", help=_ANY_MODEL)
    add_data(command)
    command.add_argument("--plot", metavar="FILE", help="draw precision and recall")
    command.add_argument("--draw", metavar="FOLDER", help="draw the images with most mistakes")
    add_json(command)
    add_overwrite(command)


def _detect(command: argparse.ArgumentParser) -> None:
    command.add_argument("model", metavar="MODEL", help=_ANY_MODEL)
    command.add_argument("images", metavar="IMAGE", nargs="+", help="files or folders")
    command.add_argument(
        "--score-threshold",
        type=float,
        metavar="X",
        help="keep scores above this (default: the model's best)",
    )
    command.add_argument("--draw", metavar="FOLDER", help="write annotated pictures there")
    command.add_argument("--coco", metavar="FILE", help="write the detections as COCO labels")
    add_json(command)
    add_overwrite(command)


def _export(command: argparse.ArgumentParser) -> None:
    command.add_argument("model", metavar="MODEL", help="a .keras file or a run's folder")
    add_out(command, "a .onnx or .tflite file, or a folder for a SavedModel")
    command.add_argument("--format", choices=EXPORT_FORMATS, help="default: from the suffix")
    command.add_argument("--int8", action="store_true", help="quantise a LiteRT model")
    command.add_argument(
        "--images", nargs="+", default=[], metavar="PATH", help="to calibrate and check on"
    )
    command.add_argument(
        "--no-nms",
        action="store_true",
        help="fixed shapes and no loop, with every anchor's box and scores as outputs",
    )
    command.add_argument("--own-size", action="store_true", help="do not resize the images")
    command.add_argument(
        "--score-threshold",
        type=float,
        default=NmsOptions.score_threshold,
        metavar="X",
        help="the export gives only scores above this (default: %(default)s)",
    )
    command.add_argument(
        "--iou-threshold", type=float, metavar="X", help="of NMS (default: the model's own)"
    )
    command.add_argument(
        "--max-detections",
        type=int,
        default=NmsOptions.max_detections,
        metavar="N",
        help="in an image (default: %(default)s)",
    )
