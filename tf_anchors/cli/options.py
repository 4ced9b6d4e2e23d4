"""The arguments that several commands share."""

import argparse


def add_data(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "data", metavar="DATA", help="a folder of labelled images, or its data.yaml"
    )
    command.add_argument("--split", metavar="NAME", help="such as train, val or test")
    formats = ("voc", "coco", "yolo", "tfrecord", "csv", "labelme", "kitti", "cvat")
    command.add_argument("--data-format", choices=formats, help="where DATA holds several")


def add_out(command: argparse.ArgumentParser, what: str) -> None:
    command.add_argument("--out", required=True, metavar="PATH", help=what)
    add_overwrite(command)


def add_overwrite(command: argparse.ArgumentParser) -> None:
    command.add_argument("--overwrite", action="store_true", help="replace what exists")


def add_json(command: argparse.ArgumentParser) -> None:
    command.add_argument("--json", action="store_true", help="print JSON and not tables")
