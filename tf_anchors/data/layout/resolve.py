"""Settles which of a folder's formats to read."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tf_anchors.data.layout.class_lists import ClassLists
from tf_anchors.data.layout.pairing import Images
from tf_anchors.data.layout.sniffing import (
    FILE_PER_IMAGE,
    FORMATS,
    annotation_files,
    suffix_format,
)
from tf_anchors.data.layout.source import PerImageSource, Source, TableSource
from tf_anchors.data.layout.splits import Splits
from tf_anchors.data.layout.tree import Tree
from tf_anchors.files import PathLike

_SAME_BOX = 0.02  # of the image. Converters round, and some take VOC's first pixel off.


class Layout(NamedTuple):
    """A data set, resolved but not yet read."""

    tree: Tree
    source: Source
    splits: Splits
    class_lists: ClassLists


def resolve(path: PathLike, format: str | None) -> Layout:
    """Finds the data set at `path`, in `format` or in the one that it has."""
    if format is not None and format not in FORMATS:
        raise ValueError(f"The format must be one of {', '.join(FORMATS)}, not {format!r}.")
    tree = Tree(path)
    images, lists = Images(tree), ClassLists(tree)
    files = annotation_files(tree, images.keys)

    def source(kind: str, paths: list[Path]) -> Source:
        make = PerImageSource if kind in FILE_PER_IMAGE else TableSource
        return make(tree, images, lists, kind, paths)

    if not format and "yolo" in files and tree.config:
        format = "yolo"
    sources = [source(kind, paths) for kind, paths in files.items() if format in (None, kind)]
    if not sources:
        wanted = FORMATS[format] if format else ", ".join(FORMATS.values())
        message = f"{path} holds no annotations in {'' if format else 'any of '}{wanted}."
        # The likeliest cause is a broken file, and its reader can say what is wrong.
        labels = [x for x in tree.named(".txt") if not images.keys or x.stem in images.keys]
        suspects = [] if files else tree.named(".xml", ".json", ".json.gz", ".csv") + labels
        for file in suspects[:1]:
            try:
                broken = source(suffix_format(file), [file])
                broken.read(broken.items)
            except ValueError as error:
                message += f" {error}"
        raise ValueError(message)
    chosen = sources[0] if len(sources) == 1 else _choose(tree, sources)
    return Layout(tree, chosen, Splits(tree, chosen), lists)


def _choose(tree: Tree, sources: list[Source]) -> Source:
    """A format with at most half as many images as another is a leftover. The rest must agree."""
    coverage = dict.fromkeys(sources, 0.0)
    for source in sources:
        with suppress(ValueError):
            coverage[source] = source.coverage
    most = max(coverage.values())
    rivals = [x for x in sources if coverage[x] > most / 2] or sources
    # Of XML files and the CSV files made from them, the latter may be what holds the splits.
    rivals.sort(key=lambda x: (not Splits(tree, x).standard, -coverage[x]))
    first, *others = rivals
    for other in others:
        if difference := _difference(first, other):
            raise ValueError(
                f"{tree.path} holds {FORMATS[first.format]} and {FORMATS[other.format]} "
                f"annotations, which differ: {difference}. Choose with --data-format "
                f"{first.format} or --data-format {other.format}."
            )
    return first


def _difference(first: Source, other: Source) -> str:
    """Something that `other` says and `first` does not."""
    ours, theirs = _boxes(first), _boxes(other)
    if not ours or not theirs:  # images inside TFRecords, which no file can be compared with
        return ""
    for image, (name, boxes) in theirs.items():
        if image not in ours:
            if len(boxes):
                return f"only {name} annotates {image}"
        elif ours[image][1].shape != boxes.shape or (abs(ours[image][1] - boxes) > _SAME_BOX).any():
            return f"{ours[image][0]} and {name} give other boxes"
    return ""


def _boxes(source: Source) -> dict[object, tuple[str, np.ndarray]]:
    """Each image's annotation and normalised boxes, sorted so that their order does not matter."""
    found: dict[object, tuple[str, np.ndarray]] = {}
    for raw in source.read(source.items)[0]:
        if isinstance(raw.image, Path):
            boxes = np.reshape([x.box for x in raw.objects], (-1, 4)) / np.tile(raw.unit, 2)
            found[raw.image] = raw.name, np.sort(boxes.clip(0, 1), axis=0)
    return found
