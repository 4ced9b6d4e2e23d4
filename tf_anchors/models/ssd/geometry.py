"""The anchor grid of a net, worked out from its parameters without building it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tf_anchors.anchors.grid import AnchorGrid, image_sides
from tf_anchors.graph import Size, TensorLike, op
from tf_anchors.models.ssd import vgg
from tf_anchors.models.ssd.params import SSDParams, checked_levels


class Geometry:
    """Checked `params`, and the `levels` and `blocks` that they describe."""

    def __init__(self, params: SSDParams) -> None:
        self.params, self.levels = params, checked_levels(params)
        self.blocks = vgg.blocks_for(params.topology, params.feat_layers)
        self._names = list(params.feat_layers)
        self._own = self._derive(image_sides(params.img_shape))

    @op
    def grid(self, img_shape: TensorLike = None) -> AnchorGrid:
        """The anchors for inputs of this (height, width). The default is the net's own size."""
        return self._own if img_shape is None else self._derive(image_sides(img_shape))

    def _derive(self, sides: Sequence[Size]) -> AnchorGrid:
        sides = image_sides(vgg.large_enough(self.blocks, sides, sides))
        rows, columns = (vgg.output_sides(self.blocks, side) for side in sides)
        return self.grid_on([(rows[name], columns[name]) for name in self._names], sides)

    def grid_on(self, feat_shapes: Sequence[Any], sides: Sequence[Size]) -> AnchorGrid:
        """The anchors on given feature maps."""
        for name, level, shape in zip(self._names, self.levels, feat_shapes, strict=True):
            strides = np.broadcast_to(level.stride or 0, 2)
            for stride, cells, side in zip(strides, shape, sides, strict=False):
                if isinstance(cells, int) and isinstance(side, int) and (cells - 1) * stride > side:
                    raise ValueError(
                        f"A step of {stride:g} puts the last of {name}'s {cells} cells outside a "
                        f"side of {side} px. Use None in anchor_steps to spread them evenly."
                    )
        return AnchorGrid(self.levels, feat_shapes, sides)
