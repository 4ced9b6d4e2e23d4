"""What describes a detector besides its layers: classes, input size, preprocessing and anchors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tf_anchors.anchors.grid import AnchorGrid, image_sides
from tf_anchors.anchors.levels import AnchorLevel
from tf_anchors.models.preprocessing import Preprocessing, preprocessing_named

MAX_SIDE = 8192
MAX_WIDTH = 4
_STRIDES_PER_ANCHOR = 5


@dataclass(frozen=True)
class Design:
    """One record, since Keras would wrap a model's own lists and tuples in its types."""

    class_names: tuple[str, ...]
    img_shape: tuple[int, int]
    preprocessing: Preprocessing
    levels: tuple[AnchorLevel, ...] = ()


def checked_design(
    class_names: Sequence[str], img_shape: Sequence[int], preprocessing: str
) -> Design:
    """A design that has no levels yet."""
    names = () if isinstance(class_names, str | int) else tuple(map(str, class_names))
    if not names or len(set(names)) != len(names):
        raise ValueError(f"class_names must be a list of distinct names, not {class_names!r}.")
    height, width = map(int, image_sides(img_shape))
    if max(height, width) > MAX_SIDE:
        raise ValueError(f"The input is {height} x {width}, and the limit is {MAX_SIDE} px a side.")
    return Design(names, (height, width), preprocessing_named(preprocessing))


def check_width(width: float) -> None:
    """Refuses a multiplier of a net's filters that is past any use."""
    if not 0 < width <= MAX_WIDTH:
        raise ValueError(f"width must be above 0 and at most {MAX_WIDTH}, not {width}.")


def check_strides(grid: AnchorGrid) -> None:
    """Refuses a level whose stride is plainly not that of its feature map."""
    image = np.array(grid.img_shape)
    for k, (level, cells) in enumerate(
        zip(grid.levels, np.array(grid.feat_shapes), strict=True), 1
    ):
        if level.stride is None:
            continue
        # An unpadded net loses a few cells at the border, but never half of them.
        too_long = (cells - 1) * level.stride > image
        too_short = (cells + 2) * level.stride < 0.6 * image
        if (too_long | too_short).any():
            raise ValueError(
                f"Level {k} has a stride of {level.stride}, but its feature map has "
                f"{cells[0]} x {cells[1]} cells for an image of {image[0]} x {image[1]}. "
                "Give the levels in the order of the maps, or a stride of None."
            )


def default_levels(maps: Sequence[Sequence[int]], img_shape: Sequence[int]) -> list[AnchorLevel]:
    """One square anchor a cell, for maps of these (height, width).

    A level's stride is the power of two that gives its map. Where none does, as in a net that
    does not pad, its cells are spread evenly.

    >>> [level.stride for level in default_levels([(13, 20), (5, 8)], (100, 160))]
    [8.0, None]
    """
    levels = []
    for cells in maps:
        spacing = max(side / count for side, count in zip(img_shape, cells, strict=True))
        stride = 2 ** math.ceil(math.log2(spacing))
        exact = [math.ceil(side / stride) for side in img_shape] == list(cells)
        levels.append(square_level(stride, stride) if exact else square_level(spacing, None))
    return levels


def square_level(spacing: float, stride: float | None) -> AnchorLevel:
    """A level of one square anchor, for cells that are `spacing` pixels apart."""
    side = _STRIDES_PER_ANCHOR * spacing
    return AnchorLevel([(side, side)], stride)
