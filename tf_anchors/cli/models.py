"""Turns arguments into nets and grids."""

import json
import zipfile
from argparse import Namespace
from pathlib import Path

import numpy as np

from ssd_vgg_300 import SSD300, SSD300_VOC, SSD512, SSDNet
from tf_anchors.anchors.grid import AnchorGrid
from tf_anchors.anchors.levels import faster_rcnn_level, fpn_levels
from tf_anchors.anchors.storage import load_anchors
from tf_anchors.files import MAX_FILE_BYTES
from tf_anchors.models.ssd.geometry import Geometry

PRESETS = {"ssd300": SSD300, "ssd300_voc": SSD300_VOC, "ssd512": SSD512}
_PYRAMIDS = {
    "faster_rcnn": ((faster_rcnn_level(),), (600, 1000)),
    "fpn": (fpn_levels(), (800, 1344)),
}


def grid_from(args: Namespace) -> AnchorGrid:
    """The grid that `--preset`, `--anchors` and `--size` ask for."""
    if args.anchors:
        grid = load_anchors(args.anchors)
        if args.size in (None, grid.img_shape):
            return grid
        levels = grid.levels
        if any(level.stride is None for level in levels):  # only a net can say how its maps grow
            preset = args.preset or ("ssd512" if len(levels) == 7 else "ssd300")
            return Geometry(PRESETS.get(preset, SSD300).with_anchors(args.anchors)).grid(args.size)
        size = args.size
    elif args.preset in _PYRAMIDS:
        levels, size = _PYRAMIDS[args.preset]
    else:
        return Geometry(PRESETS[args.preset or "ssd300"]).grid(args.size)
    size = args.size or size
    return AnchorGrid(levels, [np.ceil(size / np.array(x.stride)) for x in levels], size)


def load_net(path: str) -> SSDNet:
    """Loads a `.keras` file. Keras's own loader would build any class that the file names."""
    if Path(path).suffix != ".keras":
        raise ValueError(f"{path}: expected a .keras model, such as from train or convert.")
    try:
        with zipfile.ZipFile(path) as archive, archive.open("config.json") as file:
            config = json.loads(file.read(MAX_FILE_BYTES))
        if config["class_name"] != "SSDNet":
            raise ValueError(f"It holds a {config['class_name']}.")
        net = SSDNet.from_config(config["config"])
        net.load_weights(path)
    except (zipfile.BadZipFile, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path}: not a whole SSDNet model. {error}") from None
    return net
