"""Pictures. Each `plot_` function returns a matplotlib `Figure`, and opens no window."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tf_anchors.analysis.analyze import GOOD_IOU, Analysis, coverage
from tf_anchors.analysis.curves import plot_precision_recall
from tf_anchors.analysis.draw import draw_detections
from tf_anchors.analysis.figures import add_box, add_legend, image_axes, new_axes, save_figure
from tf_anchors.anchors.grid import AnchorGrid
from tf_anchors.data.records import Record
from tf_anchors.extras import optional
from tf_anchors.matching.assignment import IGNORED
from tf_anchors.ops.detection import Detections
from tf_anchors.ops.targets import assign_targets
from tf_anchors.serving.runners import Found

__all__ = [
    "draw_detections",
    "plot_cell",
    "plot_coverage",
    "plot_detections",
    "plot_matches",
    "plot_precision_recall",
    "plot_sizes",
    "save_figure",
]

_MOST_POINTS = 5000


def plot_cell(
    grid: AnchorGrid,
    level: int = 0,
    cell: tuple[int, int] | None = None,
    image: np.ndarray | None = None,
) -> Any:
    """A level's centres and the anchors of one `(row, column)`, by default the middle one.

    `level` counts from 0, and `image` is `[H, W, 3]` of any size.
    """
    if not 0 <= level < len(grid.levels):
        raise ValueError(f"The grid has {len(grid.levels)} levels, and that is not one of them.")
    (rows, columns), sizes = grid.feat_shapes[level], grid.levels[level].sizes
    row, column = cell or (rows // 2, columns // 2)
    if not (0 <= row < rows and 0 <= column < columns):
        raise ValueError(f"Cell {(row, column)} is not in the {rows} x {columns} map.")
    title = f"Level {level + 1}: {rows} x {columns} cells, {len(sizes)} anchors each"
    axes = image_axes(grid.img_shape, image, title)
    y, x = (
        centres.numpy() * side
        for centres, side in zip(grid.centres[level], grid.img_shape, strict=True)
    )
    axes.scatter(x, y, s=min(16, 3000 / y.size), c="0.6", linewidths=0)
    start = sum(grid.level_counts[:level]) + (row * columns + column) * len(sizes)
    boxes = grid.pixel_boxes[start : start + len(sizes)].numpy()
    handles = [add_box(axes, box, f"C{k}") for k, box in enumerate(boxes)]
    add_legend(axes, handles, [f"{h:.0f} x {w:.0f}" for h, w in sizes], "height x width")
    axes.autoscale_view()
    return axes.figure


def plot_matches(grid: AnchorGrid, record: Record, class_names: Sequence[str]) -> Any:
    """Each object of a record, with thin boxes for the anchors that train on it."""
    numbers = np.where(record.crowd, IGNORED, np.arange(1, len(record.labels) + 1))
    owner = assign_targets(grid, record.boxes, numbers).labels.numpy()
    image = None if record.image is None else record.load()
    title = f"{(numbers > 0).sum()} objects and their {(owner > 0).sum()} anchors"
    axes, anchors = image_axes(grid.img_shape, image, title), grid.pixel_boxes.numpy()
    for k in np.flatnonzero(numbers > 0):
        own = anchors[owner == k + 1]
        for box in own:
            add_box(axes, box, f"C{k}", linewidth=0.6, alpha=0.7)
        name = f"{class_names[record.labels[k] - 1]}: {len(own)}"
        add_box(axes, record.boxes[k] * np.tile(grid.img_shape, 2), f"C{k}", name)
    axes.autoscale_view()
    return axes.figure


def plot_sizes(analysis: Analysis) -> Any:
    """The objects' sizes, coloured by best IoU, against each level's anchor sizes."""
    axes = new_axes("Objects and anchors", xlabel="width (px)", ylabel="height (px)")
    shown = np.random.default_rng(0).permutation(len(analysis.boxes))[:_MOST_POINTS]
    height, width = analysis.sizes[shown].T
    dots = axes.scatter(width, height, s=7, c=analysis.best_iou[shown], vmin=0, vmax=1, lw=0)
    axes.figure.colorbar(dots, label="best IoU of the object", location="bottom", aspect=40)
    handles = []
    for k, level in enumerate(analysis.grid.levels):
        height, width = np.transpose(level.sizes)
        handles.append(axes.scatter(width, height, 55, "w", marker="osD^v<>P"[k % 8], ec="k"))
    axes.set(xscale="log", yscale="log")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(optional("matplotlib.ticker", "plot").LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter("")
    add_legend(axes, handles, [f"level {k + 1}" for k in range(len(handles))], "anchors")
    return axes.figure


def plot_coverage(best_ious: Mapping[str, np.ndarray]) -> Any:
    """Histograms of `[P]` best IoUs by name, such as a `Fit`'s before and after."""
    axes = new_axes("Each object's best anchor", xlabel="IoU", ylabel="objects", xlim=(0, 1))
    handles, labels = [], []
    for name, iou in best_ious.items():
        handles.append(axes.hist(iou, np.linspace(0, 1, 51), alpha=0.6)[2][0])
        figures = coverage(iou)
        labels.append(
            f"{name}\nmean {figures['mean_best_iou']:.3f}, recall {figures['recall']:.3f}"
        )
    axes.axvline(GOOD_IOU, color="0.3", linestyle=":")
    add_legend(axes, handles, labels)
    return axes.figure


def plot_detections(
    image: np.ndarray,
    found: Detections | Found,
    class_names: Sequence[str],
    *,
    min_score: float = 0.5,
) -> Any:
    """One `[H, W, 3]` image's detections that score above `min_score`."""
    axes = image_axes(image.shape[:2], image, "")
    axes.set_axis_off()
    for box, score, label in reversed(list(zip(*map(np.asarray, found[:3]), strict=True))):
        if score > min_score:
            name = f"{class_names[label - 1]} {score:.2f}"
            add_box(axes, box * np.tile(image.shape[:2], 2), f"C{label - 1}", name)
    return axes.figure
