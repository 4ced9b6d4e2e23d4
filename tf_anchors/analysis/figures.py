"""What the matplotlib pictures share. It imports no TensorFlow."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tf_anchors.extras import optional
from tf_anchors.files import PathLike, staged

_CJK_FONTS = ("Noto Sans CJK SC", "Noto Sans CJK JP", "PingFang SC", "Microsoft YaHei")


def save_figure(figure: Any, path: PathLike, *, overwrite: bool = False) -> None:
    """Writes a figure in the format that the suffix names, or as PNG."""
    with staged(path, overwrite=overwrite) as draft:
        figure.savefig(draft, format=draft.suffix[1:] or "png", dpi=130, bbox_inches="tight")


def new_axes(title: str, **settings: Any) -> Any:
    """The axes of a new figure."""
    figure = optional("matplotlib.figure", "plot").Figure(figsize=(7, 5), layout="constrained")
    return figure.add_subplot(title=title, **settings)


def image_axes(shape: Sequence[int], image: np.ndarray | None, title: str) -> Any:
    """Axes in the pixels of a (height, width), over the image if there is one."""
    axes = new_axes(title)
    pixels = np.full((1, 1, 3), 0.95) if image is None else image
    step = max(1, max(pixels.shape) // 1500)  # more than a figure can show
    axes.imshow(pixels[::step, ::step], extent=(0, shape[1], shape[0], 0))
    axes.set_autoscale_on(True)
    axes.margins(0.02)
    return axes


def font_families() -> list[str]:
    """The usual font, and then those that are installed for Chinese, Japanese and Korean."""
    installed = optional("matplotlib.font_manager", "plot").get_font_names()
    return ["DejaVu Sans", *(name for name in _CJK_FONTS if name in installed)]


def _as_typed() -> dict[str, Any]:
    """Text settings under which a class name is not read as a formula."""
    return {"parse_math": False, "usetex": False, "fontfamily": font_families()}


def add_box(axes: Any, box: np.ndarray, colour: str, name: str = "", **style: Any) -> Any:
    """Outlines a box in pixels, with its name if it has one."""
    ymin, xmin, ymax, xmax = box
    rectangle = optional("matplotlib.patches", "plot").Rectangle
    style = {"fill": False, "edgecolor": colour, "linewidth": 2} | style
    if name:
        tag = {"facecolor": "white", "edgecolor": colour, "pad": 1.5, "alpha": 0.85}
        axes.text(xmin, ymin, name, fontsize=8, va="bottom", bbox=tag, **_as_typed())
    return axes.add_patch(rectangle((xmin, ymin), xmax - xmin, ymax - ymin, **style))


def add_legend(axes: Any, handles: list[Any], labels: list[str], title: str | None = None) -> None:
    """Puts a legend beside the axes, with its labels as typed."""
    # Labels are set afterwards, since a legend skips those that start with an underscore.
    place = {"loc": "upper left", "bbox_to_anchor": (1.01, 1), "fontsize": 9}
    legend = axes.legend(handles, ["-"] * len(handles), title=title, **place)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, **_as_typed())
