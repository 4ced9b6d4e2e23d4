"""One level of anchors, and the recipes that write its sizes."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, TypeAlias

import numpy as np

Pair: TypeAlias = tuple[float, float]
Stride: TypeAlias = float | Pair | None


def positive_numbers(name: str, values: Iterable[Any]) -> tuple[float, ...]:
    """Returns `values` as floats, or raises an error that names the bad one."""
    array = _numbers(name, values)
    if array.ndim != 1:
        raise ValueError(f"{name} must be a flat list of numbers, not {values!r}.")
    if (array <= 0).any():
        raise ValueError(f"{name} must be positive, but holds {array[array <= 0][0]:g}.")
    return tuple(array.tolist())


def _numbers(name: str, values: Any) -> np.ndarray:
    try:
        array = np.asarray(values)
    except ValueError:
        raise ValueError(f"{name} has rows of unequal length: {values!r}.") from None
    if array.dtype.kind not in "iuf" or not (np.abs(array.astype(float)) < 1e9).all():
        raise ValueError(f"{name} must hold finite numbers below 1e9, not {values!r}.")
    return array.astype(float)


def _number_or_pair(name: str, value: Any) -> float | Pair:
    array = _numbers(name, value)
    if array.shape not in ((), (2,)):
        raise ValueError(f"{name} must be a number or a (y, x) pair, not {value!r}.")
    return (float(array[0]), float(array[1])) if array.ndim else float(array)


@dataclass(frozen=True, init=False)
class AnchorLevel:
    """The anchors of one feature map. Immutable and hashable.

    Cell `(i, j)` is centred on `((i + offset) * stride_y, (j + offset) * stride_x)`.

    Args:
        sizes: `[A, 2]`, the (height, width) in pixels of each anchor of a cell.
        stride: Pixels between cells, one number or (y, x). None means image size / feature size.
        offset: The centre's place in its cell, in strides, one number or (y, x).

    >>> level = AnchorLevel([(32, 16)], stride=8)
    >>> AnchorLevel.from_json(level.to_json()) == level
    True
    """

    sizes: tuple[Pair, ...]
    stride: Stride
    offset: float | Pair

    def __init__(self, sizes: Any, stride: Stride, offset: float | Pair = 0.5) -> None:
        table = _numbers("sizes", sizes)
        if table.shape[1:] != (2,) or not len(table):
            raise ValueError(f"sizes must be one or more (height, width) pairs, not {sizes!r}.")
        positive_numbers("sizes", table.ravel())
        if stride is not None:
            stride = _number_or_pair("stride", stride)
            positive_numbers("stride", np.ravel(stride))
        object.__setattr__(self, "sizes", tuple(map(tuple, table.tolist())))
        object.__setattr__(self, "stride", stride)
        object.__setattr__(self, "offset", _number_or_pair("offset", offset))

    def to_json(self) -> str:
        """The level as a JSON object with the keys `sizes`, `stride` and `offset`."""
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "AnchorLevel":
        """The inverse of `to_json`."""
        return cls(**json.loads(text))


def ssd_level(
    sizes: Sequence[float], ratios: Sequence[float], stride: Stride, offset: float = 0.5
) -> AnchorLevel:
    """A level of SSD: a square of side `s`, one of side `sqrt(s * t)`, then one box per ratio.

    Args:
        sizes: `(s, t)` in pixels, or `(s,)` to leave out the second square.
        ratios: Width / height. Each box has the area of the first square.
        stride: See `AnchorLevel`.
        offset: See `AnchorLevel`.

    >>> ssd_level((20, 45), (4,), stride=8).sizes
    ((20.0, 20.0), (30.0, 30.0), (10.0, 40.0))
    """
    sides = positive_numbers("sizes", sizes)
    if len(sides) not in (1, 2):
        raise ValueError(f"An SSD level takes one size or two, not {sizes!r}.")
    side = sides[0]
    squares = [side] + [math.sqrt(side * larger) for larger in sides[1:]]
    roots = map(math.sqrt, positive_numbers("ratios", ratios))
    shapes = [(s, s) for s in squares] + [(side / root, side * root) for root in roots]
    return AnchorLevel(shapes, stride, offset)


def ssd_size_bounds_to_values(
    size_bounds: Sequence[float], n_feat_layers: int, img_shape: Sequence[int] = (300, 300)
) -> list[Pair]:
    """Spreads SSD's sizes between two fractions of the image side, in whole percents.

    Args:
        size_bounds: `(lo, hi)`. The first level starts at `lo / 2`, and the second at `lo`.
        n_feat_layers: The number of levels, at least 3.
        img_shape: The (height, width) of a square image.

    Returns:
        One `(s, t)` in pixels per level, for `ssd_level`.

    >>> ssd_size_bounds_to_values((0.15, 0.9), 6)[:3]
    [(22.5, 45.0), (45.0, 99.0), (99.0, 153.0)]
    """
    height, width = positive_numbers("img_shape", img_shape)
    if height != width:
        raise ValueError(f"Size bounds need a square image, not {tuple(img_shape)}.")
    if n_feat_layers < 3:
        raise ValueError(f"Size bounds need at least 3 levels, not {n_feat_layers}.")
    low, high = (round(100 * bound) for bound in positive_numbers("size_bounds", size_bounds))
    step = (high - low) // (n_feat_layers - 2)
    if low < 1 or step < 1:
        raise ValueError(
            f"size_bounds {tuple(size_bounds)} must rise by at least 0.01 for each level."
        )
    percents = [low / 2] + [low + step * k for k in range(n_feat_layers)]
    chain = [height * percent / 100 for percent in percents]
    return list(zip(chain, chain[1:], strict=False))


def faster_rcnn_level(
    base_size: float = 16,
    ratios: Sequence[float] = (0.5, 1, 2),
    scales: Sequence[float] = (8, 16, 32),
    stride: float = 16,
) -> AnchorLevel:
    """The anchors of py-faster-rcnn, with its rounding, as continuous boxes.

    Args:
        base_size: The side in pixels of the square that ratios and scales start from.
        ratios: Height / width; the outer loop.
        scales: The inner loop.
        stride: Pixels between cells.

    >>> faster_rcnn_level().sizes[0]
    (96.0, 184.0)
    """
    (base,) = positive_numbers("base_size", [base_size])
    (step,) = positive_numbers("stride", [stride])
    sizes = []
    for ratio in positive_numbers("ratios", ratios):
        width = round(math.sqrt(base * base / ratio))
        height = round(width * ratio)
        sizes += [(height * scale, width * scale) for scale in positive_numbers("scales", scales)]
    return AnchorLevel(sizes, step, offset=base / 2 / step)


def fpn_levels(
    strides: Sequence[float] = (8, 16, 32, 64, 128),
    scale: float = 4,
    octaves: int = 3,
    ratios: Sequence[float] = (0.5, 1, 2),
) -> tuple[AnchorLevel, ...]:
    """The levels of a feature pyramid, as in RetinaNet.

    Args:
        strides: Pixels between cells, one per level.
        scale: The side of a level's smallest square, in strides.
        octaves: How many sizes each level has between that side and its double; the outer loop.
        ratios: Width / height; the inner loop.

    >>> fpn_levels(strides=(8,), octaves=1, ratios=(4,))[0].sizes
    ((16.0, 64.0),)
    """
    positive_numbers("scale", [scale])
    positive_numbers("octaves", [octaves])
    roots = [math.sqrt(ratio) for ratio in positive_numbers("ratios", ratios)]
    sides = [scale * 2 ** (k / octaves) for k in range(octaves)]
    return tuple(
        AnchorLevel([(side * step / r, side * step * r) for side in sides for r in roots], step)
        for step in positive_numbers("strides", strides)
    )
