"""The commands and their arguments."""

import argparse
import re
from typing import Any

from tf_anchors import __version__
from tf_anchors.serving.formats import EXPORT_FORMATS
from tf_anchors.training.settings import PRECISIONS, TrainSettings

NET_PRESETS = ("ssd300", "ssd300_voc", "ssd512")
PRESET_ADVICE = (
    "A checkpoint does not record its anchor sizes, and the wrong ones give wrong boxes without "
    "any error. Pass --preset ssd300 if it was trained with SSD-TensorFlow's defaults (smallest "
    "anchor 21 px), ssd300_voc if it has the sizes of Caffe's VOC model (30 px), or ssd512."
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> Any:
        if "required" in message and "--preset" in message:
            message += f"\n{PRESET_ADVICE}"
        super().error(message)


def _size(text: str) -> tuple[int, int]:
    if not (found := re.fullmatch(r"\s*(\d+)\s*(?:[xX×,]\s*(\d+))?\s*", text)):
        raise argparse.ArgumentTypeError(f"expected HEIGHTxWIDTH, such as 320x640, not {text!r}")
    return int(found[1]), int(found[2] or found[1])


def _preset(text: str) -> str:
    return text.lower().replace("-", "_")


def _data(command: argparse.ArgumentParser) -> None:
    command.add_argument("data", metavar="DATA", help="Pascal VOC, COCO, YOLO or TFRecords")
    command.add_argument("--split", metavar="NAME", help="such as train, val or test")


def _anchors(command: argparse.ArgumentParser, *more_presets: str) -> None:
    presets = (*NET_PRESETS, *more_presets)
    command.add_argument("--preset", type=_preset, choices=presets, help="default: ssd300")
    command.add_argument("--size", type=_size, metavar="HxW", help="of the net's input")
    command.add_argument("--anchors", metavar="FILE", help="an anchor file, such as from fit")


def _out(command: argparse.ArgumentParser, what: str) -> None:
    command.add_argument("--out", required=True, metavar="PATH", help=what)
    _overwrite(command)


def _overwrite(command: argparse.ArgumentParser) -> None:
    command.add_argument("--overwrite", action="store_true", help="replace what exists")


def _json(command: argparse.ArgumentParser) -> None:
    command.add_argument("--json", action="store_true", help="print JSON and not tables")


def _threshold(command: argparse.ArgumentParser, default: float) -> None:
    text = "keep scores above this (default: %(default)s)"
    command.add_argument("--score-threshold", type=float, default=default, metavar="X", help=text)


def _training(train: argparse.ArgumentParser) -> None:
    train.add_argument("--out", required=True, metavar="RUN", help="the run's folder")
    train.add_argument(
        "--val-split", metavar="NAME", help="default: val, if training does not include it"
    )
    train.add_argument(
        "--init",
        default="imagenet",
        metavar="START",
        help="imagenet (the default), scratch, a VGG16 .safetensors file, a .keras model, "
        "or a TF1 checkpoint",
    )
    train.add_argument("--fit-anchors", action="store_true", help="fit them to the data first")
    train.add_argument("--width", type=float, metavar="X", help="thins a net from scratch")
    texts = {
        "epochs": "passes over the data",
        "batch_size": "over all devices",
        "learning_rate": "AdamW's peak",
        "weight_decay": "AdamW's",
        "freeze": "first blocks that keep their weights; 0 from scratch",
        "plain_epochs": "last epochs without zooming out or cropping",
        "precision": " | ".join(PRECISIONS),
        "seed": "for new weights, order and augmentation",
    }
    for name, default in vars(TrainSettings()).items():
        train.add_argument(
            f"--{name.replace('_', '-')}",
            type=type(default),
            choices=PRECISIONS if name == "precision" else None,
            metavar="N" if isinstance(default, int) else "X",
            help=f"{texts[name]} (default: {default})",
        )


def parser() -> argparse.ArgumentParser:
    """The parser. Each command is `run_COMMAND` in the module of this package that it names."""
    root = _Parser(prog="tf-anchors", description="Anchors, training and export for SSD.")
    root.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, module: str, text: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=text, description=f"{text[0].upper()}{text[1:]}.")
        command.set_defaults(module=module)
        return command

    analyze = add("analyze", "coverage", "report how well anchors cover a data set")
    fit = add("fit", "coverage", "fit anchor sizes to a data set")
    plot = add("plot", "coverage", "draw anchors against a data set")
    plot.add_argument("picture", choices=("cell", "matches", "sizes", "coverage"))
    for command in (analyze, fit, plot):
        _data(command)
        _anchors(command, "faster_rcnn", "fpn")
    _json(analyze)
    _out(fit, "the anchor file")
    fit.add_argument("--for-training", action="store_true", help="fit to the augmented boxes")
    fit.add_argument("--seed", type=int, default=0, metavar="N")
    fit.add_argument("--plot", metavar="FILE", help="draw the best IoUs before and after")
    _json(fit)
    _out(plot, "a .png, .svg or .pdf file")
    plot.add_argument("--image", type=int, default=1, metavar="N", help="which image, from 1")
    plot.add_argument("--level", type=int, default=1, metavar="N", help="which level, from 1")

    train = add("train", "training", "train a detector, or resume its run")
    _data(train)
    _anchors(train)
    _training(train)

    evaluate = add("evaluate", "inference", "measure VOC and COCO average precision")
    detect = add("detect", "inference", "find objects in images")
    for command in (evaluate, detect):
        command.add_argument("model", metavar="MODEL", help="a .keras file or an export")
    _data(evaluate)
    evaluate.add_argument("--plot", metavar="FILE", help="draw precision and recall")
    detect.add_argument("images", metavar="IMAGE", nargs="+", help="files or folders")
    _threshold(detect, 0.3)
    detect.add_argument("--draw", metavar="FOLDER", help="write annotated pictures there")
    for command in (evaluate, detect):
        _json(command)
        _overwrite(command)

    export = add("export", "inference", "write a SavedModel, LiteRT or ONNX model")
    export.add_argument("model", metavar="MODEL", help="a .keras file")
    _out(export, "what to write")
    export.add_argument("--format", choices=EXPORT_FORMATS, help="default: from the suffix")
    export.add_argument("--int8", action="store_true", help="quantise a LiteRT model")
    export.add_argument(
        "--images", nargs="+", default=[], metavar="PATH", help="to calibrate and check on"
    )
    export.add_argument("--own-size", action="store_true", help="do not resize the images")
    _threshold(export, 0.01)
    export.add_argument("--iou-threshold", type=float, default=0.45, metavar="X")
    export.add_argument("--max-detections", type=int, default=200, metavar="N")

    convert = add("convert", "training", "turn an SSD-TensorFlow checkpoint into a .keras model")
    convert.add_argument(
        "checkpoint", metavar="CHECKPOINT", help="its prefix, a file or its folder"
    )
    convert.add_argument(
        "--preset", required=True, type=_preset, choices=NET_PRESETS, help=PRESET_ADVICE
    )
    convert.add_argument("--class-names", metavar="FILE", help="one name a line, or the word voc")
    _out(convert, "a .keras file")

    demo = add("demo", "demo", "check the anchors on a generated scene")
    demo.add_argument("--train", metavar="RUN", help="also train a thin net in this folder")
    return root
