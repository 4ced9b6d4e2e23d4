"""The command `demo`."""

import tempfile
from argparse import Namespace
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from ssd_vgg_300 import SSD300, SSDNet
from tf_anchors import reference
from tf_anchors.analysis import plot
from tf_anchors.analysis.analyze import analyze
from tf_anchors.cli.coverage import print_analysis
from tf_anchors.cli.evaluate import print_evaluation
from tf_anchors.data.shapes import generate_shapes
from tf_anchors.evaluation.evaluate import evaluate
from tf_anchors.models.ssd.params import checked_levels
from tf_anchors.serving.export import export
from tf_anchors.serving.runners import load_detector
from tf_anchors.training.settings import TrainSettings
from tf_anchors.training.train import train

_SMALL, _PICTURES = (160, 160), 800


def run_demo(args: Namespace) -> None:
    net = SSDNet(SSD300._replace(width=0.05))
    print_analysis(analyze(generate_shapes(20), net.anchor_grid()).as_dict(worst=3))
    print()
    _check_saved_anchors(net)
    if args.train:
        _train_and_serve(Path(args.train))


def _check_saved_anchors(net: SSDNet) -> None:
    module = tf.Module()
    module.anchors = tf.function(lambda x: net.anchor_grid(x).boxes, [tf.TensorSpec([2], tf.int32)])
    with tempfile.TemporaryDirectory() as folder:
        tf.saved_model.save(module, folder)
        loaded = tf.saved_model.load(folder)
    recipes = zip(SSD300.anchor_sizes, SSD300.anchor_ratios, SSD300.anchor_steps, strict=True)
    levels = [reference.ssd_level(*recipe) for recipe in recipes]
    for size in ((300, 300), (320, 640)):
        maps = reference.ssd_feat_shapes_from_net(net.net(tf.zeros([1, *size, 3]))[0])
        boxes = loaded.anchors(size).numpy()
        error = np.abs(boxes - reference.AnchorGrid(levels, maps, size).boxes).max()
        if not error < 1e-6:
            raise ValueError(f"The saved anchors differ from the oracle by {error:.1e}.")
        print(
            f"A reloaded SavedModel gives {len(boxes):,} anchors at {size[0]}x{size[1]}, "
            f"within {error:.0e} of the NumPy oracle."
        )


def _train_and_serve(run: Path) -> None:
    data = generate_shapes(_PICTURES, size=_SMALL)
    unseen = generate_shapes(_PICTURES // 8, size=_SMALL, seed=1)
    params = SSD300._replace(
        img_shape=_SMALL,
        num_classes=len(data.class_names) + 1,
        class_names=data.class_names,
        feat_layers=SSD300.feat_layers[:2],
        anchor_levels=checked_levels(SSD300)[:2],
        normalizations=SSD300.normalizations[:2],
        preprocessing="imagenet",
        width=0.125,
    )
    keras.utils.set_random_seed(0)
    net = SSDNet(params)
    print(f"\nTraining {net.count_params():,} weights on {len(data.records)} generated pictures.")
    train(net, data, run, TrainSettings(epochs=8, batch_size=8, learning_rate=1e-3, freeze=0))

    # Training has accepted the folder as this demo's own.
    export(net, run / "saved_model", overwrite=True)
    served = load_detector(run / "saved_model")
    print_evaluation(evaluate(served, unseen).as_dict())
    image = max(unseen.records, key=lambda record: len(record.labels)).load()
    figure = plot.plot_detections(image, served(image), served.class_names)
    plot.save_figure(figure, run / "detections.png", overwrite=True)
    print(f"\nThose figures and {run / 'detections.png'} come from {run / 'saved_model'}.")
