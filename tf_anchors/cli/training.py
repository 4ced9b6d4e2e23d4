"""The commands `train` and `convert`."""

from argparse import Namespace
from dataclasses import replace
from pathlib import Path

import keras

from tf_anchors.data.formats.voc import VOC_CLASSES
from tf_anchors.data.read import read_splits
from tf_anchors.files import check_free, local_path, read_lines, staged
from tf_anchors.models.initial import converted
from tf_anchors.serving.runners import RUN_MODEL
from tf_anchors.training.replicas import default_strategy
from tf_anchors.training.runs import started_run
from tf_anchors.training.settings import TrainSettings
from tf_anchors.training.starting import Start, starting_net
from tf_anchors.training.train import train


def run_train(args: Namespace) -> None:
    settings = TrainSettings(**{name: getattr(args, name) for name in vars(TrainSettings())})
    if args.init == "scratch" and settings.freeze is None:
        settings = replace(settings, freeze=0)
    start = Start(**{name: getattr(args, name) for name in vars(Start())})
    resumed, strategy = started_run(local_path(args.out)), default_strategy()
    data, validation = read_splits(args.data, args.split, args.val_split, format=args.data_format)
    if not data.class_names:
        raise ValueError(f"{args.data} has no objects to train on.")
    keras.utils.set_random_seed(settings.seed or 0)
    net, record = starting_net(start, data, settings, resumed)
    train(net, data, args.out, settings, validation=validation, strategy=strategy, start=record)
    print(f"The model is {Path(args.out) / RUN_MODEL}.")


def run_convert(args: Namespace) -> None:
    if Path(args.out).suffix != ".keras":
        raise ValueError(f"--out must end in .keras, not {args.out}.")
    check_free(args.out, args.overwrite)
    names = VOC_CLASSES if args.class_names == "voc" else None
    if args.class_names and not names:
        names = list(filter(None, read_lines(Path(args.class_names))))
    net = converted(args.checkpoint, args.preset, names)
    with staged(args.out, overwrite=args.overwrite) as draft:
        net.save(draft)
    print(f"Wrote {args.out}: {args.preset} with {len(net.class_names)} classes.")
