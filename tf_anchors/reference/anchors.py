"""Anchor recipes and tiling."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


class Level(NamedTuple):
    """Raw parameters. Any `(sizes, stride, offset)` tuple serves as well."""

    sizes: np.ndarray
    stride: Any
    offset: Any = 0.5


def ssd_level(
    sizes: Sequence[float], ratios: Sequence[float], stride: Any, offset: float = 0.5
) -> Level:
    """The `[A, 2]` sizes of an SSD level, with its stride and offset."""
    shapes = [[sizes[0], sizes[0]]]
    if len(sizes) > 1:
        shapes.append([(sizes[0] * sizes[1]) ** 0.5] * 2)
    shapes += [[sizes[0] * ratio**-0.5, sizes[0] * ratio**0.5] for ratio in ratios]
    return Level(np.array(shapes, float), stride, offset)


def generate_anchors(
    base_size: float = 16,
    ratios: Sequence[float] = (0.5, 1, 2),
    scales: Sequence[float] = (8, 16, 32),
) -> np.ndarray:
    """`[A, 4]` inclusive pixel boxes, x first."""
    widths = np.round(np.sqrt(base_size**2 / np.array(ratios, float)))
    heights = np.round(widths * ratios)
    sides = np.stack([np.outer(widths, scales).ravel(), np.outer(heights, scales).ravel()], 1)
    return np.hstack([base_size - sides, base_size + sides - 2]) / 2


def faster_rcnn_level(
    base_size: float = 16,
    ratios: Sequence[float] = (0.5, 1, 2),
    scales: Sequence[float] = (8, 16, 32),
    stride: float = 16,
) -> Level:
    """`generate_anchors` as continuous `[A, 2]` sizes."""
    xmin, ymin, xmax, ymax = generate_anchors(base_size, ratios, scales).T
    centre = (xmin[0] + xmax[0] + 1) / 2
    return Level(np.stack([ymax + 1 - ymin, xmax + 1 - xmin], 1), stride, centre / stride)


def fpn_levels(
    strides: Sequence[float] = (8, 16, 32, 64, 128),
    scale: float = 4,
    octaves: int = 3,
    ratios: Sequence[float] = (0.5, 1, 2),
) -> list[Level]:
    """One level of `[octaves * ratios, 2]` sizes per stride."""
    sides = scale * np.exp2(np.arange(octaves) / octaves)
    unit = np.stack([np.outer(sides, np.power(ratios, p)).ravel() for p in (-0.5, 0.5)], 1)
    return [Level(unit * stride, stride) for stride in strides]


def _centres(level: Level, feat_shape: Sequence[int], img_shape: Sequence[int]) -> np.ndarray:
    """`[H, W, 2]` in pixels."""
    stride = np.divide(img_shape, feat_shape[:2]) if level.stride is None else level.stride
    return (np.moveaxis(np.indices(feat_shape[:2]), 0, -1) + np.asarray(level.offset)) * stride


class AnchorGrid:
    """Has `boxes [N, 4]`, `pixel_boxes [N, 4]` and `inside [N]`."""

    def __init__(
        self, levels: Sequence[Any], feat_shapes: Sequence[Sequence[int]], img_shape: Sequence[int]
    ) -> None:
        self.img_shape = tuple(img_shape)
        parts = []
        for raw, shape in zip(levels, feat_shapes, strict=True):
            level = Level(*raw)
            shape = np.shape(shape) if np.ndim(shape) > 1 else shape  # a layer's output
            shape = shape[1:] if len(shape) > 3 else shape
            centres = _centres(level, shape, img_shape)[:, :, None]
            half = np.asarray(level.sizes) / 2
            parts.append(np.concatenate([centres - half, centres + half], -1).reshape(-1, 4))
        self.level_counts = list(map(len, parts))
        self.pixel_boxes = np.concatenate(parts)
        self.boxes = self.pixel_boxes / np.tile(img_shape, 2)
        margins = np.hstack([self.pixel_boxes[:, :2], img_shape - self.pixel_boxes[:, 2:]])
        self.inside = (margins >= -1e-3).all(axis=1)


def ssd_size_bounds_to_values(
    size_bounds: Sequence[float], n_feat_layers: int, img_shape: Sequence[int] = (300, 300)
) -> np.ndarray:
    """`[n_feat_layers, 2]` sizes in pixels."""
    low, high = np.rint(np.multiply(size_bounds, 100))
    step = np.floor((high - low) / (n_feat_layers - 2))
    starts = low + step * np.arange(n_feat_layers - 1)
    return np.vstack([[low / 2, low], np.stack([starts, starts + step], 1)]) * img_shape[0] / 100


def ssd_feat_shapes_from_net(predictions: Sequence[Any], default_shapes: Any = None) -> Any:
    """`[H, W, A]` of each layer. An array's shape is always known, so no default is needed."""
    return [list(np.shape(layer)[1:4]) for layer in predictions]


def ssd_anchor_one_layer(
    img_shape: Sequence[int],
    feat_shape: Sequence[int],
    sizes: Sequence[float],
    ratios: Sequence[float],
    step: Any,
    offset: float = 0.5,
    dtype: Any = np.float32,
) -> tuple[np.ndarray, ...]:
    """Normalised `y [H, W, 1]`, `x [H, W, 1]`, `h [A]` and `w [A]`."""
    level = ssd_level(sizes, ratios, step, offset)
    y, x = np.split(_centres(level, feat_shape, img_shape) / img_shape, 2, axis=-1)
    return tuple(part.astype(dtype) for part in (y, x, *(level.sizes / img_shape).T))


def ssd_anchors_all_layers(
    img_shape: Sequence[int],
    layers_shape: Sequence[Sequence[int]],
    anchor_sizes: Sequence[Sequence[float]],
    anchor_ratios: Sequence[Sequence[float]],
    anchor_steps: Sequence[Any],
    offset: float = 0.5,
    dtype: Any = np.float32,
) -> list[tuple[np.ndarray, ...]]:
    """One `(y, x, h, w)` per level."""
    layers = zip(layers_shape, anchor_sizes, anchor_ratios, anchor_steps, strict=True)
    return [ssd_anchor_one_layer(img_shape, *layer, offset, dtype) for layer in layers]
