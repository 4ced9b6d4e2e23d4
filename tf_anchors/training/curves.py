"""The picture of a run's losses and AP."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from tf_anchors.analysis.plot import save_figure
from tf_anchors.extras import optional

_PANELS = {"loss": ("loss", "classification", "localization"), "validation": ("ap50", "ap")}


def save_curves(history: Sequence[Mapping[str, float]], kept: int | None, path: Path) -> None:
    """Draws each epoch's figures, and marks the epoch that `model.keras` holds."""
    panels = {title: names for title, names in _PANELS.items() if names[0] in history[-1]}
    figure = optional("matplotlib.figure", "train").Figure((5 * len(panels), 3.5))
    for column, (title, names) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(1, len(panels), column, title=title, xlabel="epoch")
        for name in names:
            points = [(figures["epoch"], figures[name]) for figures in history if name in figures]
            axes.plot(*zip(*points, strict=True), marker=".", label=name)
        if kept:
            axes.axvline(kept, color="grey", linestyle=":", label="kept")
        axes.set_ylim(bottom=0)
        axes.legend()
    save_figure(figure, path, overwrite=True)
