"""The files in which a YOLO data set declares itself: `data.yaml`, and Darknet's `.data`."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from tf_anchors.data.layout.words import SPLITS, plain_split, words
from tf_anchors.extras import optional
from tf_anchors.files import read_lines, read_text

CONFIG_SUFFIXES = (".yaml", ".yml", ".data")
USUAL_NAMES = ("data.yaml", "data.yml", "dataset.yaml", "dataset.yml", "obj.data")


class Declared(NamedTuple):
    """A split's folder or list file."""

    written: str
    path: Path | None
    """Where that is, if it exists."""


class Config(NamedTuple):
    """What one such file declares."""

    path: Path
    splits: dict[str, list[Declared]]
    names: dict[int, str]
    keypoint_values: int | None
    """How many values follow a box. 0 if long rows are declared to be polygons."""
    missing_names: str
    """The file of names that it refers to, if that does not exist."""

    @property
    def located(self) -> list[Path]:
        """The folders and lists of all its splits, as far as they exist."""
        return [x.path for declared in self.splits.values() for x in declared if x.path]


def read_config(path: Path, within: Path | None = None) -> Config:
    """Reads either kind of file.

    Args:
        path: The file.
        within: The folder that the user gave, if that is how the file was found. A path in there
            wins over one elsewhere, which may be the original of a data set that was copied.
    """
    settings = _darknet(path) if path.suffix.lower() == ".data" else _yaml(path)
    try:
        base, splits = (settings.get("path") or "").strip(), {}
        for split in SPLITS:
            value: Any = next((x for key, x in settings.items() if words(key) == (split,)), [])
            paths = [x.strip() for x in (value if isinstance(value, list) else [value])]
            if paths := [x for x in paths if x.lower() not in ("", "null", "none", "~")]:
                splits[split] = [Declared(x, _locate(path, base, x, within)) for x in paths]
        names, missing = _names(path, settings.get("names") or [])
        return Config(path, splits, names, _keypoints(settings), missing)
    except (TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"{path}: cannot read its splits and names ({error}).") from None


def _locate(config: Path, base: str, written: str, within: Path | None) -> Path | None:
    joined = Path(base.replace("\\", "/"), written.replace("\\", "/"))
    # Darknet's cfg/x.data counts from the folder above it.
    starts = config.parents[: 2 if config.suffix.lower() == ".data" or base else 1]
    exact = [Path(os.path.normpath(start / joined)) for start in starts]
    exact = [path for path in exact if path.exists()]
    meant = within is None and (base or joined.is_absolute())
    if found := [x for x in exact if meant or x.is_relative_to(within or config.parent)]:
        return found[0]
    # These paths are often another machine's, or count from where the trainer ran, as Roboflow's
    # ../train/images does. What matters is their end, from the split's own folder on.
    parts = joined.parts[bool(joined.anchor) :]
    for first, part in enumerate(parts):
        if ".." not in parts[first:] and (end := config.parent.joinpath(*parts[first:])).exists():
            return end
        if plain_split(part) and first >= len(parts) - 2:
            break
    return exact[0] if exact else None


def _darknet(path: Path) -> dict[str, Any]:
    pairs = (line.partition("#")[0].partition("=") for line in read_lines(path))
    settings = {key.strip().lower(): value.strip() for key, equals, value in pairs if equals}
    settings.pop("eval", None)  # the name of a metric, and no synonym of valid
    return settings


def _yaml(path: Path) -> dict[str, Any]:
    yaml = optional("yaml", "images")
    try:
        # This loader builds only strings, lists and dicts, so a class "no" stays a name.
        content = yaml.load(read_text(path), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        cause = " ".join(str(error).split())
        raise ValueError(f"{path}: not valid YAML ({cause}).") from None
    return {str(k).lower(): x for k, x in content.items()} if isinstance(content, dict) else {}


def _names(path: Path, names: Any) -> tuple[dict[int, str], str]:
    """The names by class number, or the missing file that should hold them."""
    if isinstance(names, str):
        if path.suffix.lower() == ".data" or names.endswith((".names", ".txt", ".list")):
            file = _locate(path, "", names, path.parent)
            return (read_name_list(file), "") if file else ({}, names)
        names = names.split(",")  # a list without its brackets
    pairs = names.items() if isinstance(names, dict) else enumerate(names)
    return dict(sorted((int(label), name.strip()) for label, name in pairs)), ""


def _keypoints(settings: dict[str, Any]) -> int | None:
    if "kpt_shape" in settings:
        count, values = settings["kpt_shape"]
        return int(count) * int(values)
    return 0 if settings.get("task") in ("segment", "obb") else None


def read_name_list(path: Path) -> dict[int, str]:
    """A class name a line, from class 0."""
    return {label: name for label, name in enumerate(read_lines(path)) if name}


def choose_config(paths: list[Path], root: Path) -> Config | None:
    """The one that describes this data. Trainers' settings and other data sets' files do not."""
    ranked = []
    for path in paths:
        usual = path.name.lower() in USUAL_NAMES
        try:
            config = read_config(path, root)
        except ValueError:
            if usual:
                raise
            continue
        leads_here = any(x.is_relative_to(root) for x in config.located)
        darknet_names = config.names and path.suffix.lower() == ".data"
        only_describes = not config.splits and (
            config.keypoint_values is not None or darknet_names or (usual and config.names)
        )
        if leads_here or only_describes or (usual and config.splits):
            fits = bool(leads_here or only_describes)
            rank = fits, usual, -len(path.parts), leads_here, path.name.lower() == USUAL_NAMES[0]
            ranked.append((rank, config))
    if not ranked:
        return None
    best = max(rank for rank, _ in ranked)
    first, *others = (config for rank, config in ranked if rank == best)
    for other in others:
        if (other.located, other.names) != (first.located, first.names):
            raise ValueError(
                f"{first.path} and {other.path} declare different splits or classes. "
                "Pass the one to use as the data."
            )
    return first
