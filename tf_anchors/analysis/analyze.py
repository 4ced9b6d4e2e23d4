"""How well a grid of anchors covers a data set's objects."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import tensorflow as tf

from tf_anchors.anchors.grid import AnchorGrid, Lattice
from tf_anchors.data.records import Dataset
from tf_anchors.graph import run_as_graph
from tf_anchors.matching.assignment import Assignment
from tf_anchors.matching.atss import match_atss
from tf_anchors.matching.iou import match_iou
from tf_anchors.matching.windows import fit_shapes

GOOD_IOU = 0.5

_SIZE_BANDS = {"under 16 px": 16, "16 to 32 px": 32, "32 to 96 px": 96, "96 px and up": np.inf}
_BATCH_OBJECTS, _BATCH_ANCHORS = 4096, 2**21
_MATCHERS: dict[str, Callable[..., Assignment]] = {"iou": match_iou, "atss": match_atss}


def coverage(best_iou: np.ndarray) -> dict[str, Any]:
    """The count, the mean and the share that reach 0.5 of `[P]` best IoUs. None for no objects."""
    some = len(best_iou) > 0
    return {
        "objects": len(best_iou),
        "mean_best_iou": float(best_iou.mean(dtype=float)) if some else None,
        "recall": float((best_iou >= GOOD_IOU).mean()) if some else None,
    }


def objects_of(data: Dataset) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """All `[P, 4]` boxes but the crowds, their `[P]` labels, and their records' `[P]` indices."""
    if not any(len(x.crowd) and not x.crowd.all() for x in data.records):
        raise ValueError("The data has no objects.")
    boxes, labels, crowd = (
        np.concatenate([getattr(x, field) for x in data.records])
        for field in ("boxes", "labels", "crowd")
    )
    record = np.repeat(np.arange(len(data.records)), [len(x.labels) for x in data.records])
    return boxes[~crowd], labels[~crowd], record[~crowd]


def best_anchors(boxes: np.ndarray, grid: AnchorGrid) -> tuple[np.ndarray, np.ndarray]:
    """For `[P, 4]` boxes, the best IoU `[P]` on the grid, and the `[P]` shape that gives it."""
    rows = max(1, 2**18 // len(grid.lattice.first))
    parts = [
        run_as_graph(_best, tf.constant(boxes[k : k + rows]), grid.lattice)
        for k in range(0, len(boxes), rows)
    ]
    iou, shape = map(np.concatenate, zip(*parts, strict=True))
    return iou, shape


def _best(boxes: tf.Tensor, lattice: Lattice) -> tuple[tf.Tensor, tf.Tensor]:
    iou = fit_shapes(boxes, lattice).iou
    return tf.reduce_max(iou, axis=1), tf.argmax(iou, axis=1)


@dataclass(frozen=True)
class Analysis:
    """What `analyze` found for P objects and S anchor shapes."""

    data: Dataset
    grid: AnchorGrid
    boxes: np.ndarray
    """`[P, 4]`."""
    labels: np.ndarray
    """`[P]`."""
    record: np.ndarray
    """`[P]` indices into `data.records`."""
    best_iou: np.ndarray
    """`[P]`."""
    best_shape: np.ndarray
    """`[P]`."""
    positives: np.ndarray
    """`[P]`: how many anchors train on each object."""
    shape_positives: np.ndarray
    """`[S]`: how many anchors of each shape train on any object."""
    matcher: str = "iou"
    """What chose the anchors that train."""

    @property
    def sizes(self) -> np.ndarray:
        """`[P, 2]`: each object's (height, width) in pixels of the net's input."""
        return (self.boxes[:, 2:] - self.boxes[:, :2]) * self.grid.img_shape

    def as_dict(self, worst: int = 10) -> dict[str, Any]:
        """The report as plain values, with the `worst` worst-covered objects."""

        def summary(chosen: Any) -> dict[str, Any]:
            positives = self.positives[chosen]
            mean = float(positives.mean()) if len(positives) else None
            return coverage(self.best_iou[chosen]) | {"positives_per_object": mean}

        levels, sizes, names = self.grid.levels, self.sizes, self.data.class_names
        level_of = np.repeat(np.arange(len(levels)), [len(level.sizes) for level in levels])
        best_level = level_of[self.best_shape]
        band = np.searchsorted(list(_SIZE_BANDS.values()), np.sqrt(sizes.prod(1)), side="right")
        shapes = [size for level in levels for size in level.sizes]
        maps = zip(self.grid.feat_shapes, self.grid.level_counts, strict=True)
        return {
            "images": len(self.data.records),
            "img_shape": list(self.grid.img_shape),
            "anchors": sum(self.grid.level_counts),
            "matcher": self.matcher,
            **summary(slice(None)),
            "crowds": sum(len(x.labels) for x in self.data.records) - len(self.labels),
            "dropped": self.data.dropped,
            "classes": {name: summary(self.labels == k) for k, name in enumerate(names, 1)},
            "sizes": {name: summary(band == k) for k, name in enumerate(_SIZE_BANDS)},
            "levels": [
                {"map": list(shape), "anchors": count, **summary(best_level == k)}
                for k, (shape, count) in enumerate(maps)
            ],
            "worst": [
                {
                    "file": self.data.records[self.record[k]].name,
                    "class": names[self.labels[k] - 1],
                    "size": sizes[k].round(1).tolist(),
                    "best_iou": float(self.best_iou[k]),
                }
                for k in np.argsort(self.best_iou, kind="stable")[:worst]
            ],
            "unused_shapes": [
                {"level": int(level_of[k]) + 1, "size": list(shapes[k])}
                for k in np.flatnonzero(self.shape_positives == 0)
            ],
        }


def analyze(
    data: Dataset, grid: AnchorGrid, *, matcher: Literal["iou", "atss"] = "iou"
) -> Analysis:
    """Matches every object as training would, with each image resized to the grid's size.

    Args:
        data: The objects.
        grid: The anchors, with static shapes.
        matcher: `"iou"` for `match_iou` or `"atss"` for `match_atss`, with their defaults. It
            decides which anchors are positive. The best IoUs do not depend on it.
    """
    if matcher not in _MATCHERS:
        raise ValueError(f"matcher must be one of {', '.join(_MATCHERS)}, not {matcher!r}.")
    boxes, labels, record = objects_of(data)
    shape_of_anchor = _shapes_of_anchors(grid)
    positives, by_shape = np.zeros(len(boxes), int), np.zeros(len(grid.lattice.first), int)
    for table in _batches(record, max(1, _BATCH_ANCHORS // len(shape_of_anchor))):
        batch = np.where(table[..., None] < 0, 0, boxes[table])
        objects = _MATCHERS[matcher](grid, batch, np.ones(table.shape, np.int32)).objects.numpy()
        image, anchor = np.nonzero(objects >= 0)
        np.add.at(positives, table[image, objects[image, anchor]], 1)
        np.add.at(by_shape, shape_of_anchor[anchor], 1)
    best = best_anchors(boxes, grid)
    return Analysis(data, grid, boxes, labels, record, *best, positives, by_shape, matcher)


def _shapes_of_anchors(grid: AnchorGrid) -> np.ndarray:
    """`[N]`: which of the grid's S shapes each anchor has."""
    ends = np.cumsum([len(level.sizes) for level in grid.levels])
    by_level = np.split(np.arange(ends[-1]), ends[:-1])
    return np.concatenate(list(map(np.tile, by_level, np.prod(grid.feat_shapes, axis=1))))


def _batches(record: np.ndarray, most_images: int) -> Iterator[np.ndarray]:
    """`[B, M]` tables of object indices, padded with -1. Like images go together, to pad little."""
    _, starts, counts = np.unique(record, return_index=True, return_counts=True)
    order = np.argsort(-counts, kind="stable")
    while len(order):
        places = np.arange(counts[order[0]])
        size = min(most_images, max(1, _BATCH_OBJECTS // len(places)))
        chosen, order = order[:size, None], order[size:]
        yield np.where(places < counts[chosen], starts[chosen] + places, -1)
