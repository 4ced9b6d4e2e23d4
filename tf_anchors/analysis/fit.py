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

from tf_anchors.analysis.analyze import GOOD_IOU, best_anchors, coverage, objects_of
from tf_anchors.anchors.grid import AnchorGrid, Lattice
from tf_anchors.anchors.levels import AnchorLevel
from tf_anchors.data.records import Dataset
from tf_anchors.data.windows import WHOLE, random_window, seen_through
from tf_anchors.graph import run_as_graph
from tf_anchors.matching.windows import fit_shapes

FEW_BOXES = 200

_HELD_OUT = 0.15
_SAMPLES, _TABLE_SAMPLES = 12_000, 5_000
_TABLE_SIDE = 18
_NUDGE = 0.013  # of the image: half a cell of SSD300's first level
_BLUR = 0.4  # of a step: a shape that is this near an object's best IoU is drawn to it too
_ROUNDS, _STEPS = 300, 150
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
        reframed: The share of images to zoom and crop first, as training does.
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
    coarse = _swap_search(samples[:_TABLE_SAMPLES], grid, rng)
    sizes = _in_pyramid_order(_refine(samples, grid, _in_pyramid_order(coarse, grid)), grid)
    ends = np.cumsum([len(level.sizes) for level in grid.levels])
    by_level = np.split(sizes.astype(float) * grid.img_shape, ends[:-1])
    fitted = _with_sizes(
        grid, [sorted(x.round(1).clip(min=1).tolist(), key=np.prod) for x in by_level]
    )
    before, after = (best_anchors(unseen, x)[0] for x in (grid, fitted))
    if after.mean() <= before.mean() or np.mean(_worth(after)) <= np.mean(_worth(before)):
        _log.warning("The fit did not help the held-out boxes, so the anchors are unchanged.")
        fitted, after = grid, before
    return Fit(fitted, before, after, int((~held).sum()))


def _worth(iou: Any) -> tf.Tensor:
    """What an object's best IoU adds to the goal: itself, and a smooth step at 0.5."""
    return iou + _RECALL_WEIGHT * tf.sigmoid((iou - GOOD_IOU) / _RECALL_SOFTNESS)


def _in_pyramid_order(sizes: np.ndarray, grid: AnchorGrid) -> np.ndarray:
    """With one anchor per cell, hands out `[S, 2]` sizes so that coarser maps get larger ones.

    There the size alone says which level learns an object. Coverage would as soon put a large
    object on the finest map, whose cells see the least of it.
    """
    if len(sizes) > len(grid.levels):
        return sizes
    coarseness = np.argsort(-np.array(grid.level_counts), kind="stable").argsort()
    return sizes[np.argsort(sizes.prod(axis=1))][coarseness]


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
        window = tf.where(moved, random_window(own, seed), WHOLE)
        return tf.boolean_mask(*seen_through(window, own))

    views = tf.data.Dataset.from_tensor_slices((tf.gather(images, draws), seeds, moved)).map(view)
    return views.ragged_batch(len(draws)).get_single_element().flat_values.numpy()


def _varied(boxes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A fixed number of boxes, each nudged, so that no size is fitted to one box's exact place."""
    chosen = boxes[np.resize(rng.permutation(len(boxes)), _SAMPLES)]
    room = np.minimum(chosen[:, :2], 1 - chosen[:, 2:]).clip(max=_NUDGE)
    return (chosen + np.tile(room * rng.uniform(-1, 1, room.shape), 2)).astype(np.float32)


def _worth_table(boxes: tf.Tensor, lattice: Lattice) -> tf.Tensor:
    """`[S, P]` in eight bits, which are enough to choose by, and four times as fast to add up."""
    worth = _worth(fit_shapes(boxes, lattice).iou) * (255 / (1 + _RECALL_WEIGHT))
    return tf.transpose(tf.cast(tf.round(worth), tf.uint8))


def _swap_search(boxes: np.ndarray, grid: AnchorGrid, rng: np.random.Generator) -> np.ndarray:
    """Picks each shape's size from a table. Returns them normalised, `[S, 2]`.

    Each round takes a few shapes out, and puts back in turn the size that adds most. Taking out
    several at once lets two levels trade their objects, which no single change would do.
    """
    sides = boxes[:, 2:] - boxes[:, :2]
    low, high = np.quantile(sides, [0.005, 0.999], axis=0)
    heights, widths = np.geomspace(low, high, _TABLE_SIDE).T
    even = [(height, width) for height in heights for width in widths]
    options = np.vstack([even, sides[: len(even)]]).astype(np.float32)  # finer where boxes crowd
    tables: list[np.ndarray] = []  # for each shape, what each option is worth to each box: [G, P]
    for level in grid.levels:
        like = tf.fill([len(options)], len(tables))
        fields = (tf.gather(field, like, axis=-1) for field in grid.lattice[1:])
        table = run_as_graph(
            _worth_table, tf.constant(boxes), Lattice(tf.constant(options.T), *fields)
        )
        tables += [table.numpy()] * len(level.sizes)

    def refill(choice: np.ndarray, shapes: np.ndarray) -> tuple[float, np.ndarray]:
        choice = choice.copy()
        worth = np.stack([table[k] for table, k in zip(tables, choice, strict=True)])  # [S, P]
        worth[shapes] = 0
        for shape in np.tile(shapes, 2):
            worth[shape] = 0
            choice[shape] = np.maximum(tables[shape], worth.max(axis=0)).sum(1, np.uint32).argmax()
            worth[shape] = tables[shape][choice[shape]]
        return worth.max(axis=0).sum(), choice

    count = len(tables)
    best = refill(np.zeros(count, int), np.arange(count)[::-1])
    for _ in range(_ROUNDS):
        trial = refill(best[1], rng.permutation(count)[: rng.integers(2, 6)])
        best = trial if trial[0] >= best[0] else best
    return options[best[1]]


def _slope(boxes: tf.Tensor, lattice: Lattice, blur: tf.Tensor) -> tf.Tensor:
    """The gradient `[2, S]` of the goal by the logarithms of the sizes."""
    with tf.GradientTape() as tape:
        tape.watch(lattice.size)
        iou = fit_shapes(boxes, lattice).iou
        share = tf.stop_gradient(tf.nn.softmax(iou / blur))
        goal = tf.reduce_sum(share * _worth(iou))
    return tape.gradient(goal, lattice.size) * lattice.size


def _refine(boxes: np.ndarray, grid: AnchorGrid, sizes: np.ndarray) -> np.ndarray:
    """Climbs from normalised `[S, 2]` sizes, and returns where it ends.

    Steps follow the gradient's sign and shrink, so a shape with few objects moves as freely as
    one with many.
    """
    samples, size = tf.constant(boxes), sizes.T
    for step in np.geomspace(0.05, 0.002, _STEPS, dtype=np.float32):
        lattice = grid.lattice._replace(size=tf.constant(size))
        slope = run_as_graph(_slope, samples, lattice, tf.constant(step * _BLUR, tf.float32))
        size = size * np.exp(step * np.sign(slope))
    return size.T
