"""The commands and their arguments."""

import argparse
import re
from typing import Any

from tf_anchors import __version__
from tf_anchors.cli import inference_arguments
from tf_anchors.cli.options import add_data, add_json, add_out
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


def _anchors(command: argparse.ArgumentParser, *more_presets: str) -> None:
    presets = (*NET_PRESETS, *more_presets)
    command.add_argument("--preset", type=_preset, choices=presets, help="default: ssd300")
    command.add_argument("--size", type=_size, metavar="HxW", help="of the net's input")
    command.add_argument("--anchors", metavar="FILE", help="an anchor file, such as from fit")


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
        add_data(command)
        _anchors(command, "faster_rcnn", "fpn")
    analyze.add_argument(
        "--matcher", choices=("iou", "atss"), default="iou", help="default: %(default)s"
    )
    add_json(analyze)
    add_out(fit, "the anchor file")
    fit.add_argument("--for-training", action="store_true", help="fit to the augmented boxes")
    fit.add_argument("--seed", type=int, default=0, metavar="N")
    fit.add_argument("--plot", metavar="FILE", help="draw the best IoUs before and after")
    add_json(fit)
    add_out(plot, "a .png, .svg or .pdf file")
    plot.add_argument("--image", type=int, default=1, metavar="N", help="which image, from 1")
    plot.add_argument("--level", type=int, default=1, metavar="N", help="which level, from 1")

    train = add("train", "training", "train a detector, or resume its run")
    add_data(train)
    _anchors(train)
    _training(train)

    inference_arguments.add_commands(add)

    convert = add("convert", "training", "turn an SSD-TensorFlow checkpoint into a .keras model")
    convert.add_argument(
        "checkpoint", metavar="CHECKPOINT", help="its prefix, a file or its folder"
    )
    convert.add_argument(
        "--preset", required=True, type=_preset, choices=NET_PRESETS, help=PRESET_ADVICE
    )
    convert.add_argument("--class-names", metavar="FILE", help="one name a line, or the word voc")
    add_out(convert, "a .keras file")

    demo = add("demo", "demo", "check the anchors on a generated scene")
    demo.add_argument("--train", metavar="RUN", help="also train a thin net in this folder")
    return root
