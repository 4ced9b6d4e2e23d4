"""Chooses anchor sizes that cover a data set's objects on the real grid.

Clustering box sizes assumes that an anchor can sit right on each object, but it can only sit on
a cell. Here each size is judged where it would be: a swap search over a coarse table of sizes
decides which level takes which objects, and gradient ascent then refines all sizes together.
"""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from tf_anchors.anchors.grid import AnchorGrid, Lattice
from tf_anchors.anchors.levels import AnchorLevel
from tf_anchors.data.augment import random_window, seen_through
from tf_anchors.data.records import Dataset
from tf_anchors.graph import run_as_graph
from tf_anchors.ops.windows import fit_shapes
from tf_anchors.workflows.analyze import GOOD_IOU, best_anchors, coverage, objects_of

FEW_BOXES = 200

_HELD_OUT = 0.15
_SAMPLES, _TABLE_SAMPLES = 12_000, 5_000
_TABLE_SIDE = 20
_SWEEPS, _STEPS = 4, 150
_RECALL_WEIGHT, _RECALL_SOFTNESS = 0.5, 0.02
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Fit:
    """The fitted grid, and the best IoU `[P]` of each held-out box before and after."""

    grid: AnchorGrid
    before: np.ndarray
    after: np.ndarray
    fitted_on: int
    """How many boxes the search saw."""

    def as_dict(self) -> dict[str, Any]:
        """The figures as plain values."""
        figures = {"before": coverage(self.before), "after": coverage(self.after)}
        return {"fitted_on": self.fitted_on, "held_out": len(self.before), **figures}


def fit_anchors(data: Dataset, grid: AnchorGrid, *, reframed: float = 0.0, seed: int = 0) -> Fit:
    """Fits each level's sizes. Strides, offsets and the anchors per cell stay as they are.

    It raises the mean best IoU and the share of objects that reach 0.5. The boxes of 15% of the
    images are held out, and if those do not gain, `grid` is returned as it is.

    Args:
        data: The objects.
        grid: Where to start, with static shapes.
        reframed: The share of images to zoom out and crop first, as training does.
        seed: The same seed gives the same anchors.
    """
    boxes, _, record = objects_of(data)
    if len(boxes) < 2:
        raise ValueError("There is only 1 box, and a fit needs some to hold out.")
    if len(boxes) < FEW_BOXES:
        _log.warning("There are only %d boxes, too few to trust a fit or its figures.", len(boxes))
    rng = np.random.default_rng(seed)
    # Objects of one image are alike, so whole images are held out, if there are several.
    group = record if record[0] != record[-1] else np.arange(len(boxes))
    groups = rng.permutation(np.unique(group))
    held = np.isin(group, groups[: max(1, round(_HELD_OUT * len(groups)))])
    seen, unseen = (_as_trained(boxes[x], record[x], reframed, rng) for x in (~held, held))

    samples = _varied(seen, rng)
    sizes = _refine(samples, grid, _swap_search(samples[:_TABLE_SAMPLES], grid))
    fitted = _with_sizes(
        grid, [sorted(x.round(1).clip(min=1).tolist(), key=np.prod) for x in sizes]
    )
    before, after = (best_anchors(unseen, x)[0] for x in (grid, fitted))
    if after.mean() <= before.mean() or np.mean(_worth(after)) <= np.mean(_worth(before)):
        _log.warning("The fit did not help the held-out boxes, so the anchors are unchanged.")
        fitted, after = grid, before
    return Fit(fitted, before, after, int((~held).sum()))


def _worth(iou: Any) -> tf.Tensor:
    """What an object's best IoU adds to the goal: itself, and a smooth step at 0.5."""
    return iou + _RECALL_WEIGHT * tf.sigmoid((iou - GOOD_IOU) / _RECALL_SOFTNESS)


def _with_sizes(grid: AnchorGrid, sizes: list[Any]) -> AnchorGrid:
    pairs = zip(sizes, grid.levels, strict=True)
    levels = [AnchorLevel(new, old.stride, old.offset) for new, old in pairs]
    return AnchorGrid(levels, grid.feat_shapes, grid.img_shape)


def _as_trained(
    boxes: np.ndarray, record: np.ndarray, share: float, rng: np.random.Generator
) -> np.ndarray:
    """The boxes of randomly drawn images, of which `share` are seen through a random window."""
    if not share:
        return boxes
    images = tf.RaggedTensor.from_value_rowids(boxes, np.unique(record, return_inverse=True)[1])
    draws = rng.integers(images.shape[0], size=_SAMPLES * images.shape[0] // len(boxes) + 1)
    seeds, moved = rng.integers(2**31, size=(len(draws), 2)), rng.random(len(draws)) < share

    def view(own: tf.Tensor, seed: tf.Tensor, moved: tf.Tensor) -> tf.Tensor:
        window = tf.where(moved, random_window(own, seed), [0.0, 0.0, 1.0, 1.0])
        return tf.boolean_mask(*seen_through(window, own))

    views = tf.data.Dataset.from_tensor_slices((tf.gather(images, draws), seeds, moved)).map(view)
    return views.ragged_batch(len(draws)).get_single_element().flat_values.numpy()


def _varied(boxes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A fixed number of boxes, each nudged, so that no size is fitted to one box's exact place."""
    chosen = boxes[np.resize(rng.permutation(len(boxes)), _SAMPLES)]
    size = chosen[:, 2:] - chosen[:, :2]
    half = size * np.exp(rng.normal(0, 0.03, size.shape)) / 2
    room = np.minimum(chosen[:, :2], 1 - chosen[:, 2:]).clip(max=0.05)
    centre = chosen[:, :2] + size / 2 + room * rng.uniform(-1, 1, size.shape)
    return np.hstack([centre - half, centre + half]).astype(np.float32)


def _worth_table(boxes: tf.Tensor, lattice: Lattice) -> tf.Tensor:
    return tf.transpose(_worth(fit_shapes(boxes, lattice).iou))  # [S, P]


def _swap_search(boxes: np.ndarray, grid: AnchorGrid) -> np.ndarray:
    """Replaces each shape in turn by the best in a table, given the rest. Returns `[S, 2]`."""
    low, high = np.quantile(boxes[:, 2:] - boxes[:, :2], [0.005, 0.999], axis=0)
    heights, widths = np.geomspace(low, high, _TABLE_SIDE).T
    options = np.float32([(height, width) for height in heights for width in widths])  # [G, 2]
    lattice, samples = grid.lattice, tf.constant(boxes)
    sizes = lattice.size.numpy().T
    worth = run_as_graph(_worth_table, samples, lattice).numpy()  # [S, P]
    tables = []
    for level in grid.levels:
        like = tf.fill([len(options)], len(tables))
        trial = Lattice(options.T, *(tf.gather(field, like, axis=-1) for field in lattice[1:]))
        table = run_as_graph(_worth_table, samples, trial._replace(size=tf.constant(options.T)))
        tables += [table.numpy()] * len(level.sizes)

    for shape in list(range(len(sizes))) * _SWEEPS:
        others = np.delete(worth, shape, axis=0).max(axis=0, initial=0)
        totals = np.maximum(tables[shape], others).sum(axis=1)
        if totals.max() > np.maximum(worth[shape], others).sum():
            sizes[shape], worth[shape] = options[totals.argmax()], tables[shape][totals.argmax()]
    return sizes


def _slope(boxes: tf.Tensor, lattice: Lattice) -> tf.Tensor:
    """The gradient `[2, S]` of the goal by the logarithms of the sizes."""
    with tf.GradientTape() as tape:
        tape.watch(lattice.size)
        goal = tf.reduce_sum(_worth(tf.reduce_max(fit_shapes(boxes, lattice).iou, axis=1)))
    return tape.gradient(goal, lattice.size) * lattice.size


def _refine(boxes: np.ndarray, grid: AnchorGrid, sizes: np.ndarray) -> list[np.ndarray]:
    """Climbs from normalised `[S, 2]` sizes. Returns each level's `[A, 2]` in pixels.

    Steps follow the gradient's sign and shrink, so a shape with few objects moves as freely as
    one with many.
    """
    samples, size = tf.constant(boxes), sizes.T
    for step in np.geomspace(0.05, 0.002, _STEPS, dtype=np.float32):
        slope = run_as_graph(_slope, samples, grid.lattice._replace(size=tf.constant(size)))
        size = size * np.exp(step * np.sign(slope))
    ends = np.cumsum([len(level.sizes) for level in grid.levels])
    return np.split(size.T.astype(float) * grid.img_shape, ends[:-1])
