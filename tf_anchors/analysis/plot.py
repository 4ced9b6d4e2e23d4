"""Pictures. Each function returns a matplotlib `Figure`, and opens no window."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tf_anchors.analysis.analyze import GOOD_IOU, Analysis, coverage
from tf_anchors.anchors.grid import AnchorGrid
from tf_anchors.data.records import Record
from tf_anchors.evaluation.evaluate import Evaluation
from tf_anchors.extras import optional
from tf_anchors.files import PathLike, staged
from tf_anchors.ops.detection import Detections
from tf_anchors.ops.targets import IGNORED, assign_targets

_MOST_POINTS, _MOST_CURVES = 5000, 20
_CJK_FONTS = ("Noto Sans CJK SC", "Noto Sans CJK JP", "PingFang SC", "Microsoft YaHei")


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
    axes = _canvas(grid.img_shape, image, title)
    y, x = (
        centres.numpy() * side
        for centres, side in zip(grid.centres[level], grid.img_shape, strict=True)
    )
    axes.scatter(x, y, s=min(16, 3000 / y.size), c="0.6", linewidths=0)
    start = sum(grid.level_counts[:level]) + (row * columns + column) * len(sizes)
    boxes = grid.pixel_boxes[start : start + len(sizes)].numpy()
    handles = [_box(axes, box, f"C{k}") for k, box in enumerate(boxes)]
    _legend(axes, handles, [f"{h:.0f} x {w:.0f}" for h, w in sizes], "height x width")
    axes.autoscale_view()
    return axes.figure


def plot_matches(grid: AnchorGrid, record: Record, class_names: Sequence[str]) -> Any:
    """Each object of a record, with thin boxes for the anchors that train on it."""
    numbers = np.where(record.crowd, IGNORED, np.arange(1, len(record.labels) + 1))
    owner = assign_targets(grid, record.boxes, numbers).labels.numpy()
    image = None if record.image is None else record.load()
    title = f"{(numbers > 0).sum()} objects and their {(owner > 0).sum()} anchors"
    axes, anchors = _canvas(grid.img_shape, image, title), grid.pixel_boxes.numpy()
    for k in np.flatnonzero(numbers > 0):
        own = anchors[owner == k + 1]
        for box in own:
            _box(axes, box, f"C{k}", linewidth=0.6, alpha=0.7)
        name = f"{class_names[record.labels[k] - 1]}: {len(own)}"
        _box(axes, record.boxes[k] * np.tile(grid.img_shape, 2), f"C{k}", name)
    axes.autoscale_view()
    return axes.figure


def plot_sizes(analysis: Analysis) -> Any:
    """The objects' sizes, coloured by best IoU, against each level's anchor sizes."""
    axes = _axes("Objects and anchors", xlabel="width (px)", ylabel="height (px)")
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
    _legend(axes, handles, [f"level {k + 1}" for k in range(len(handles))], "anchors")
    return axes.figure


def plot_coverage(best_ious: Mapping[str, np.ndarray]) -> Any:
    """Histograms of `[P]` best IoUs by name, such as a `Fit`'s before and after."""
    axes = _axes("Each object's best anchor", xlabel="IoU", ylabel="objects", xlim=(0, 1))
    handles, labels = [], []
    for name, iou in best_ious.items():
        handles.append(axes.hist(iou, np.linspace(0, 1, 51), alpha=0.6)[2][0])
        figures = coverage(iou)
        labels.append(
            f"{name}\nmean {figures['mean_best_iou']:.3f}, recall {figures['recall']:.3f}"
        )
    axes.axvline(GOOD_IOU, color="0.3", linestyle=":")
    _legend(axes, handles, labels)
    return axes.figure


def plot_detections(
    image: np.ndarray, found: Detections, class_names: Sequence[str], *, min_score: float = 0.5
) -> Any:
    """One `[H, W, 3]` image's detections that score above `min_score`."""
    axes = _canvas(image.shape[:2], image, "")
    axes.set_axis_off()
    for box, score, label in reversed(list(zip(*map(np.asarray, found[:3]), strict=True))):
        if score > min_score:
            name = f"{class_names[label - 1]} {score:.2f}"
            _box(axes, box * np.tile(image.shape[:2], 2), f"C{label - 1}", name)
    return axes.figure


def plot_precision_recall(evaluation: Evaluation) -> Any:
    """VOC's curves at IoU 0.5, for the 20 classes with most objects."""
    limits = {"xlim": (0, 1.02), "ylim": (0, 1.02)}
    axes = _axes("Precision and recall at IoU 0.5", xlabel="recall", ylabel="precision", **limits)
    curves = sorted(evaluation.curves.items(), key=lambda x: -x[1].objects)[:_MOST_CURVES]
    handles = [
        axes.plot(curve.recall, curve.precision, "-" if k < 10 else "--")[0]
        for k, (_, curve) in enumerate(curves)
    ]
    _legend(axes, handles, [f"{name}  {x.ap_all_points:.3f}" for name, x in curves], "class, AP")
    return axes.figure


def save_figure(figure: Any, path: PathLike, *, overwrite: bool = False) -> None:
    """Writes a figure in the format that the suffix names, or as PNG."""
    with staged(path, overwrite=overwrite) as draft:
        figure.savefig(draft, format=draft.suffix[1:] or "png", dpi=130, bbox_inches="tight")


def _axes(title: str, **settings: Any) -> Any:
    figure = optional("matplotlib.figure", "plot").Figure(figsize=(7, 5), layout="constrained")
    return figure.add_subplot(title=title, **settings)


def _canvas(shape: Sequence[int], image: np.ndarray | None, title: str) -> Any:
    axes = _axes(title)
    pixels = np.full((1, 1, 3), 0.95) if image is None else image
    step = max(1, max(pixels.shape) // 1500)  # more than a figure can show
    axes.imshow(pixels[::step, ::step], extent=(0, shape[1], shape[0], 0))
    axes.set_autoscale_on(True)
    axes.margins(0.02)
    return axes


def _as_typed() -> dict[str, Any]:
    """Text settings under which a class name is not read as a formula."""
    installed = optional("matplotlib.font_manager", "plot").get_font_names()
    fonts = ["DejaVu Sans", *(name for name in _CJK_FONTS if name in installed)]
    return {"parse_math": False, "usetex": False, "fontfamily": fonts}


def _box(axes: Any, box: np.ndarray, colour: str, name: str = "", **style: Any) -> Any:
    ymin, xmin, ymax, xmax = box
    rectangle = optional("matplotlib.patches", "plot").Rectangle
    style = {"fill": False, "edgecolor": colour, "linewidth": 2} | style
    if name:
        tag = {"facecolor": "white", "edgecolor": colour, "pad": 1.5, "alpha": 0.85}
        axes.text(xmin, ymin, name, fontsize=8, va="bottom", bbox=tag, **_as_typed())
    return axes.add_patch(rectangle((xmin, ymin), xmax - xmin, ymax - ymin, **style))


def _legend(axes: Any, handles: list[Any], labels: list[str], title: str | None = None) -> None:
    # Labels are set afterwards, since a legend skips those that start with an underscore.
    place = {"loc": "upper left", "bbox_to_anchor": (1.01, 1), "fontsize": 9}
    legend = axes.legend(handles, ["-"] * len(handles), title=title, **place)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, **_as_typed())
