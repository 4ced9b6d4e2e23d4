"""The arguments of `evaluate`, `detect` and `export`."""

import argparse
from collections.abc import Callable

from tf_anchors.cli.options import add_data, add_json, add_out, add_overwrite
from tf_anchors.serving.formats import EXPORT_FORMATS


def _threshold(command: argparse.ArgumentParser, default: float) -> None:
    text = "keep scores above this (default: %(default)s)"
    command.add_argument("--score-threshold", type=float, default=default, metavar="X", help=text)


def add_commands(add: Callable[[str, str, str], argparse.ArgumentParser]) -> None:
    """Adds the commands through `add(name, module, text)`."""
    evaluate = add("evaluate", "inference", "measure VOC and COCO average precision")
    detect = add("detect", "inference", "find objects in images")
    for command in (evaluate, detect):
        command.add_argument("model", metavar="MODEL", help="a .keras file or an export")
    add_data(evaluate)
    evaluate.add_argument("--plot", metavar="FILE", help="draw precision and recall")
    detect.add_argument("images", metavar="IMAGE", nargs="+", help="files or folders")
    _threshold(detect, 0.3)
    detect.add_argument("--draw", metavar="FOLDER", help="write annotated pictures there")
    for command in (evaluate, detect):
        add_json(command)
        add_overwrite(command)

    export = add("export", "inference", "write a SavedModel, LiteRT or ONNX model")
    export.add_argument("model", metavar="MODEL", help="a .keras file")
    add_out(export, "what to write")
    export.add_argument("--format", choices=EXPORT_FORMATS, help="default: from the suffix")
    export.add_argument("--int8", action="store_true", help="quantise a LiteRT model")
    export.add_argument(
        "--images", nargs="+", default=[], metavar="PATH", help="to calibrate and check on"
    )
    export.add_argument("--own-size", action="store_true", help="do not resize the images")
    _threshold(export, 0.01)
    export.add_argument("--iou-threshold", type=float, default=0.45, metavar="X")
    export.add_argument("--max-detections", type=int, default=200, metavar="N")
