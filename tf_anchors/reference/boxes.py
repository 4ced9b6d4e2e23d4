"""Box arithmetic."""

from collections.abc import Sequence
from typing import Any

import numpy as np

SCALING = (0.1, 0.1, 0.2, 0.2)


def as_array(boxes: Any) -> np.ndarray:
    """The `[..., 4]` boxes of a grid or of anything like an array, as float64."""
    array = np.asarray(getattr(boxes, "boxes", boxes), float)
    return array.reshape(0, 4) if array.shape == (0,) else array


def centres_and_sizes(boxes: Any) -> tuple[np.ndarray, np.ndarray]:
    """Two of `[..., 2]`, y first."""
    low, high = np.split(as_array(boxes), 2, axis=-1)
    return (low + high) / 2, high - low


def pairwise_iou(a: Any, b: Any) -> np.ndarray:
    """`[..., M, N]` from `[..., M, 4]` and `[..., N, 4]`."""
    a, b = as_array(a)[..., :, None, :], as_array(b)[..., None, :, :]
    sides = np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])
    shared = sides.clip(min=0).prod(-1)
    union = centres_and_sizes(a)[1].prod(-1) + centres_and_sizes(b)[1].prod(-1) - shared
    return np.divide(shared, union, out=np.zeros_like(shared), where=shared > 0)


def encode_boxes(boxes: Any, anchors: Any, *, scaling: Sequence[float] = SCALING) -> np.ndarray:
    """`[..., 4]` deltas, x first."""
    (centre, size), (origin, unit) = centres_and_sizes(boxes), centres_and_sizes(anchors)
    shift, growth = (centre - origin) / unit, np.log((size / unit).clip(min=1e-30))
    return np.concatenate([shift[..., ::-1], growth[..., ::-1]], -1) / scaling


def decode_boxes(deltas: Any, anchors: Any, *, scaling: Sequence[float] = SCALING) -> np.ndarray:
    """`[..., 4]` boxes."""
    shift, growth = np.split(as_array(deltas) * scaling, 2, axis=-1)
    origin, unit = centres_and_sizes(anchors)
    centre = origin + shift[..., ::-1] * unit
    half = unit * np.exp(growth[..., ::-1].clip(max=np.log(62.5))) / 2
    return np.concatenate([centre - half, centre + half], -1)


def convert_boxes(
    boxes: Any,
    source: str = "yxyx",
    target: str = "yxyx",
    *,
    source_shape: Any = None,
    target_shape: Any = None,
) -> np.ndarray:
    """`[..., 4]`. Each format is a linear map of `(ymin, xmin, ymax, xmax)`."""
    maps = {
        "yxyx": np.eye(4),
        "xyxy": np.array([[0, 1, 0, 0], [1, 0, 0, 0], [0, 0, 0, 1], [0, 0, 1, 0]]),
        "xywh": np.array([[0, 1, 0, 0], [1, 0, 0, 0], [0, -1, 0, 1], [-1, 0, 1, 0]]),
        "cxcywh": np.array([[0, 0.5, 0, 0.5], [0.5, 0, 0.5, 0], [0, -1, 0, 1], [-1, 0, 1, 0]]),
    }
    before, after = (1 if s is None else np.tile(s, 2) for s in (source_shape, target_shape))
    return (as_array(boxes) @ np.linalg.inv(maps[source]).T / before * after) @ maps[target].T
