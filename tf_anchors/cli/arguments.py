"""The commands and their arguments."""

import argparse
import re
from typing import Any

from tf_anchors import __version__
from tf_anchors.cli import inference_arguments
from tf_anchors.cli.options import add_data, add_json, add_out
from tf_anchors.models.preset_names import PRESET_ADVICE, PRESETS, SSD_PRESETS
from tf_anchors.training.settings import CHOICES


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


def _anchors(command: argparse.ArgumentParser, default: str, *more_presets: str) -> None:
    presets = (*PRESETS, *more_presets)
    command.add_argument("--preset", type=_preset, choices=presets, help=f"default: {default}")
    command.add_argument("--size", type=_size, metavar="HxW", help="of the net's input")
    command.add_argument("--anchors", metavar="FILE", help="an anchor file, such as from fit")


_SETTINGS = {
    "epochs": (int, "passes over the data"),
    "batch_size": (int, "over all devices"),
    "learning_rate": (float, "at its peak"),
    "schedule": (str, "how that rate decays"),
    "backbone_rate": (float, "the backbone's share of the learning rate"),
    "weight_decay": (float, "on kernels"),
    "optimizer": (str, "for the kernels of hidden layers"),
    "freeze": (int, "first stages of the backbone that keep their weights"),
    "augmentation": (str, "how images are zoomed and cropped"),
    "plain_epochs": (int, "last epochs that show whole images"),
    "val_fraction": (float, "share to hold out, where the data has no validation split"),
    "patience": (int, "stop after this many epochs without a better validation AP"),
    "precision": (str, "of the convolutions"),
    "seed": (int, "for new weights, order, augmentation and the held-out images"),
}


def _training(train: argparse.ArgumentParser) -> None:
    train.add_argument("--out", required=True, metavar="RUN", help="the run's folder")
    train.add_argument("--val-split", metavar="NAME", help="default: val, or a held-out share")
    train.add_argument(
        "--init",
        metavar="START",
        help="imagenet (the default), scratch, a .safetensors file, a .keras model, "
        "or a TF1 checkpoint",
    )
    train.add_argument("--fit-anchors", action="store_true", help="fit them to the data first")
    train.add_argument("--width", type=float, metavar="X", help="thins a net from scratch")
    settings = train.add_argument_group("settings", "The defaults follow the net and the data.")
    for name, (kind, text) in _SETTINGS.items():
        flag, metavar = f"--{name.replace('_', '-')}", {int: "N", float: "X"}.get(kind)
        settings.add_argument(
            flag, type=kind, choices=CHOICES.get(name), metavar=metavar, help=text
        )


def parser() -> argparse.ArgumentParser:
    """The parser. Each command is `run_COMMAND` in the module of this package that it names."""
    root = _Parser(prog="tf-anchors", description="Anchors, training and export for detectors.")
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
        _anchors(command, "ssd300", "faster_rcnn", "fpn")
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
    _anchors(train, "lite, unless the run, --init or --anchors names another")
    _training(train)

    inference_arguments.add_commands(add)

    convert = add("convert", "training", "turn an SSD-TensorFlow checkpoint into a .keras model")
    convert.add_argument(
        "checkpoint", metavar="CHECKPOINT", help="its prefix, a file or its folder"
    )
    convert.add_argument(
        "--preset", required=True, type=_preset, choices=SSD_PRESETS, help=PRESET_ADVICE
    )
    convert.add_argument("--class-names", metavar="FILE", help="one name a line, or the word voc")
    add_out(convert, "a .keras file")

    demo = add("demo", "demo", "check the anchors on a generated scene")
    demo.add_argument("--train", metavar="RUN", help="also train a thin net in this folder")
    return root
