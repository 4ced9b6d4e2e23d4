"""The commands `train` and `convert`."""

import logging
from argparse import Namespace
from pathlib import Path

import keras

from ssd_vgg_300 import SSDNet, SSDParams
from tf_anchors.analysis.fit import fit_anchors
from tf_anchors.cli.arguments import PRESET_ADVICE
from tf_anchors.cli.models import PRESETS, load_net
from tf_anchors.data.folders import NoSuchSplit
from tf_anchors.data.read import read_dataset
from tf_anchors.data.records import Dataset
from tf_anchors.data.voc import VOC_CLASSES
from tf_anchors.files import check_free, read_lines, staged
from tf_anchors.models.ssd.geometry import Geometry
from tf_anchors.models.ssd.weights import Checkpoint, load_imagenet, transfer
from tf_anchors.training.settings import TrainSettings
from tf_anchors.training.train import default_strategy, train

_log = logging.getLogger(__name__)


def run_train(args: Namespace) -> None:
    given = {name: x for name in vars(TrainSettings()) if (x := getattr(args, name)) is not None}
    if args.init == "scratch":
        given.setdefault("freeze", 0)
    settings = TrainSettings(**given)
    strategy = default_strategy()
    data, validation = _splits(args)
    keras.utils.set_random_seed(settings.seed)
    net = _starting_net(args, data, settings)
    train(net, data, args.out, settings, validation=validation, strategy=strategy)
    print(f"The model is {Path(args.out) / 'model.keras'}.")


def _splits(args: Namespace) -> tuple[Dataset, Dataset | None]:
    def read_if_there(split: str) -> Dataset | None:
        try:
            return read_dataset(args.data, split)
        except NoSuchSplit:
            return None

    data = (not args.split and read_if_there("train")) or read_dataset(args.data, args.split)
    validation = read_dataset(args.data, args.val_split) if args.val_split else read_if_there("val")
    if validation and not args.val_split:
        trained = {record.name for record in data.records}
        validation = None if any(x.name in trained for x in validation.records) else validation
    held = len(validation.records) if validation else "none"
    _log.info("Training on %d images, and validating on %s.", len(data.records), held)
    return data, validation


def _starting_net(args: Namespace, data: Dataset, settings: TrainSettings) -> SSDNet:
    def adapted(params: SSDParams) -> SSDNet:
        if set(params.class_names or ()) != set(data.class_names):
            names = list(data.class_names)
            params = params._replace(num_classes=len(names) + 1, class_names=names)
        params = params.with_anchors(args.anchors) if args.anchors else params
        params = params._replace(
            img_shape=args.size or params.img_shape,
            width=params.width if args.width is None else args.width,
        )
        if args.fit_anchors:
            grid = Geometry(params).grid()
            fit = fit_anchors(data, grid, reframed=settings.reframed, seed=settings.seed)
            params = params._replace(anchor_levels=fit.grid.levels)
        return SSDNet(params)

    if not data.class_names:
        raise ValueError(f"{args.data} has no objects to train on.")
    preset = PRESETS[args.preset or "ssd300"]
    if args.init.endswith(".keras"):
        if args.preset:
            raise ValueError(f"{args.init} has its own anchors and layers. Leave out --preset.")
        source = load_net(args.init)
        net = adapted(source.params)
        transfer(source, net)
    elif args.init in ("scratch", "imagenet") or args.init.endswith(".safetensors"):
        net = adapted(preset._replace(preprocessing="imagenet"))
        if args.init != "scratch":
            load_imagenet(net, None if args.init == "imagenet" else args.init)
    else:
        checkpoint = Checkpoint(args.init)
        if not checkpoint.backbone_only and not args.preset:
            raise ValueError(PRESET_ADVICE)
        net = adapted(preset)
        same = checkpoint.backbone_only or checkpoint.num_classes == net.params.num_classes
        net.restore(args.init, reset_classes=not same)
    return net


def run_convert(args: Namespace) -> None:
    if Path(args.out).suffix != ".keras":
        raise ValueError(f"--out must end in .keras, not {args.out}.")
    check_free(args.out, args.overwrite)
    checkpoint = Checkpoint(args.checkpoint)
    if checkpoint.backbone_only:
        raise ValueError(f"{args.checkpoint} holds VGG16 alone. Pass it to train --init.")
    names = VOC_CLASSES if args.class_names == "voc" else None
    if args.class_names and not names:
        names = list(filter(None, read_lines(Path(args.class_names))))
    params = PRESETS[args.preset]._replace(num_classes=checkpoint.num_classes, class_names=names)
    net = SSDNet(params)
    net.restore(args.checkpoint)
    with staged(args.out, overwrite=args.overwrite) as draft:
        net.save(draft)
    print(f"Wrote {args.out}: {args.preset} with {params.num_classes - 1} classes.")
