"""The anchors of a preset or an anchor file, worked out without building a net."""

import numpy as np

from tf_anchors.anchors.grid import AnchorGrid
from tf_anchors.anchors.levels import faster_rcnn_level, fpn_levels
from tf_anchors.anchors.storage import load_anchors
from tf_anchors.models.preset_names import SSD_PRESETS
from tf_anchors.models.presets import LITE_LEVELS, LITE_SHAPE, ssd_preset
from tf_anchors.models.ssd.geometry import Geometry

_PYRAMIDS = {
    "lite": (LITE_LEVELS, LITE_SHAPE),
    "faster_rcnn": ((faster_rcnn_level(),), (600, 1000)),
    "fpn": (fpn_levels(), (800, 1344)),
}


def grid_of(preset: str | None, anchors: str | None, size: tuple[int, int] | None) -> AnchorGrid:
    """The grid of an anchor file or else of a preset, by default SSD300, at its size or another."""
    if anchors:
        grid = load_anchors(anchors)
        if size in (None, grid.img_shape):
            return grid
        levels = grid.levels
        if any(level.stride is None for level in levels):  # only a net can say how its maps grow
            if preset not in SSD_PRESETS:
                preset = "ssd512" if len(levels) == 7 else "ssd300"
            return Geometry(ssd_preset(preset).with_anchors(anchors)).grid(size)
    elif preset in _PYRAMIDS:
        levels, own_size = _PYRAMIDS[preset]
        size = size or own_size
    else:
        return Geometry(ssd_preset(preset or "ssd300")).grid(size)
    return AnchorGrid(levels, [np.ceil(size / np.array(x.stride)) for x in levels], size)
