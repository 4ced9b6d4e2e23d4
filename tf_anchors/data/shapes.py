"""Generated pictures of shapes, for demos and tests."""

import numpy as np

from tf_anchors.data.cleaning import RawImage, RawObject, collect
from tf_anchors.data.records import Dataset

_SHAPES = {
    "box": lambda y, x: np.maximum(abs(y), abs(x)) <= 1,
    "disc": lambda y, x: y * y + x * x <= 1,
    "triangle": lambda y, x: (y <= 1) & (2 * abs(x) <= y + 1),
}


def generate_shapes(count: int, *, size: tuple[int, int] = (300, 300), seed: int = 0) -> Dataset:
    """`count` uint8 `[*size, 3]` pictures, each with up to six boxes, discs and triangles.

    >>> generate_shapes(2, size=(60, 80)).records[0].load().shape
    (60, 80, 3)
    """
    rng = np.random.default_rng(seed)
    return collect((_picture(f"shapes_{k:04}", size, rng) for k in range(count)), _SHAPES)


def _picture(name: str, size: tuple[int, int], rng: np.random.Generator) -> RawImage:
    pixels = rng.integers(0, 25, (*size, 3), np.uint8) + rng.integers(10, 60, 3, np.uint8)
    taken, objects = np.zeros(size, bool), []
    for _ in range(6):
        side = np.exp(rng.uniform(np.log(0.1), np.log(0.4)))
        height, width = (side * rng.uniform(0.8, 1.25, 2) * size).astype(int) + 1
        top, left = rng.integers(0, (size[0] - height + 1, size[1] - width + 1))
        patch = np.s_[top : top + height, left : left + width]
        if not taken[patch].any():
            kind = str(rng.choice(list(_SHAPES)))
            y, x = np.linspace(-1, 1, height)[:, None], np.linspace(-1, 1, width)
            pixels[patch][_SHAPES[kind](y, x)] = rng.integers(110, 256, 3)
            taken[patch] = True
            objects.append(RawObject(kind, (top, left, top + height, left + width)))
    return RawImage(name, pixels, size, objects, unit=size)
