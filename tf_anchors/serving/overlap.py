"""Overlaps of `[..., 4]` boxes that broadcast, in NumPy, for work that must not load TensorFlow."""

import numpy as np

_TINY = 1e-30


def area(boxes: np.ndarray) -> np.ndarray:
    """Height times width."""
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Intersection over union. A box with no area gives 0."""
    shared = _intersection(a, b)
    return shared / np.maximum(area(a) + area(b) - shared, _TINY)


def covered(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The share of `a` that lies in `b`."""
    return _intersection(a, b) / np.maximum(area(a), _TINY)


def _intersection(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    height = np.minimum(a[..., 2], b[..., 2]) - np.maximum(a[..., 0], b[..., 0])
    width = np.minimum(a[..., 3], b[..., 3]) - np.maximum(a[..., 1], b[..., 1])
    return np.maximum(height, 0) * np.maximum(width, 0)
