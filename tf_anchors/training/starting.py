"""Makes the net that `tf-anchors train` starts from."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tf_anchors.analysis.fit import fit_anchors
from tf_anchors.anchors.levels import AnchorLevel
from tf_anchors.anchors.storage import load_anchors
from tf_anchors.data.names import labels_in
from tf_anchors.data.records import Dataset
from tf_anchors.files import local_path
from tf_anchors.models.detector import Detector
from tf_anchors.models.initial import implied_preset, initial_net
from tf_anchors.models.loader import load_model
from tf_anchors.models.transfer import transferred
from tf_anchors.training.run_file import RunFile
from tf_anchors.training.settings import TrainSettings

Levels = Sequence[AnchorLevel] | None


@dataclass(frozen=True)
class Start:
    """The options that choose a net. What is None follows the run being resumed, or a default."""

    init: str | None = None
    """`"imagenet"`, `"scratch"`, a `.safetensors` file, a `.keras` model or a TF1 checkpoint."""
    preset: str | None = None
    size: tuple[int, int] | None = None
    width: float | None = None
    anchors: str | None = None
    """An anchor file."""
    fit_anchors: bool = False


def starting_net(
    start: Start, data: Dataset, settings: TrainSettings, resumed: RunFile | None
) -> tuple[Detector, dict[str, Any]]:
    """The net for the data's classes, and the `start` to give `train`."""
    levels: Levels = None
    if start.anchors:
        grid = load_anchors(start.anchors)
        start, levels = replace(start, size=start.size or grid.img_shape), grid.levels
    if resumed:
        start, levels = _as_before(start, levels, resumed)

    init, preset = start.init or "imagenet", None
    if Path(init).suffix.lower() == ".keras":
        net = _from_model(init, start, data, levels)
    else:
        preset = start.preset or implied_preset(init, levels)
        options = {"img_shape": start.size, "levels": levels}
        width = 1.0 if start.width is None else start.width
        net = initial_net(init, preset, data.class_names, width=width, **options)
    record = {
        "init": init if init in ("imagenet", "scratch") else str(local_path(init).resolve()),
        "preset": preset,
        "width": start.width or 1.0,
        "fit_anchors": start.fit_anchors,
        "starting_weights": _checksum(net),
    }
    if start.fit_anchors and not resumed:
        grid, seed = net.anchor_grid(), settings.seed or 0
        fit = fit_anchors(data, grid, reframed=settings.reframed, seed=seed)
        net = transferred(net, net.class_names, net.img_shape, fit.grid.levels)
    return net, record


def _as_before(start: Start, levels: Levels, run: RunFile) -> tuple[Start, Levels]:
    """Fills in what the run was started with. Its anchors are not fitted again."""
    before = run.start
    init = start.init or before.get("init")
    from_model = Path(init or "").suffix.lower() == ".keras"
    preset = None if from_model else before.get("preset") or run.net.get("topology")
    if start.preset and before and start.preset != preset:
        return start, levels  # `train` refuses it by name
    fitted = start.fit_anchors or before.get("fit_anchors", False)
    stored = run.net.get("anchor_levels", run.net.get("levels"))
    if stored and (fitted or not levels):
        levels = tuple(AnchorLevel(**level) for level in stored)
    size = start.size or tuple(run.net["img_shape"])
    width = start.width if start.width is not None or from_model else before.get("width")
    return Start(init, start.preset or preset, size, width, fit_anchors=fitted), levels


def _from_model(path: str, start: Start, data: Dataset, levels: Levels) -> Detector:
    if start.preset:
        raise ValueError(f"{path} has its own anchors and layers. Leave out --preset.")
    source = load_model(path)
    if start.width not in (None, source.identity.get("width")):
        raise ValueError(f"{path} has its own layers. Leave out --width.")
    labels = labels_in(source.class_names, data.class_names)
    same = sorted(labels) == list(range(1, len(source.class_names) + 1))
    names = source.class_names if same else data.class_names
    return transferred(source, names, start.size or source.img_shape, levels)


def _checksum(net: Detector) -> str:
    """Of the biases and norms that have been trained. Random kernels do not count."""
    vectors = (weight.numpy() for weight in net.weights if weight.ndim == 1)
    trained = b"".join(vector.tobytes() for vector in vectors if vector.min() < vector.max())
    return f"checksum {zlib.crc32(trained):08x}" if trained else "random"
