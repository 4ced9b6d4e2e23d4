"""Runs `tf-anchors train` and `evaluate` on the labelled sets, and prints COCO's AP.

Options that this script does not know go to `train`, such as `--preset ssd300`.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.racing import print_header, print_row
from benchmarks.sets import DATA, TRAINING_SPLITS
from tf_anchors.data.read import read_dataset


def command(*arguments):
    line = [sys.executable, "-m", "tf_anchors", *map(str, arguments)]
    return subprocess.run(line, check=True, stdout=subprocess.PIPE, text=True).stdout


def scores(model, data):
    report = json.loads(command("evaluate", model, data, "--split", "test", "--json"))
    return [f"{report[name]:.3f}" for name in ("ap", "ap50", "ap75")]


def measure(name, run, flags, int8):
    data, start = DATA / name, time.perf_counter()
    command("train", data, "--split", TRAINING_SPLITS[name], "--out", run, *flags)
    seconds = time.perf_counter() - start
    print_row(name, *scores(run / "model.keras", data), f"{seconds:.0f}")
    if int8:
        images = [record.image for record in read_dataset(data, TRAINING_SPLITS[name]).records]
        command("export", run, "--int8", "--out", run / "int8.tflite", "--images", *images)
        megabytes = (run / "int8.tflite").stat().st_size / 1e6
        print_row(f"{name}, int8 of {megabytes:.1f} MB", *scores(run / "int8.tflite", data), "")


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    sets = list(TRAINING_SPLITS)
    parser.add_argument("--sets", nargs="+", choices=sets, default=sets)
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the runs there")
    parser.add_argument("--int8", action="store_true", help="also score an int8 export")
    args, flags = parser.parse_known_args()
    if not DATA.is_dir():
        parser.error(f"This needs the folders {args.sets} in {DATA}. Set TF_ANCHORS_DATA.")
    if args.keep and any((args.keep / name).exists() for name in args.sets):
        parser.error(f"{args.keep} holds a run that would resume, and so seem fast. Name another.")
    print_header("Test split", "AP", "AP50", "AP75", "Seconds of `train`")
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.sets:
            measure(name, (args.keep or Path(scratch)) / name, flags, args.int8)


if __name__ == "__main__":
    main()
