"""Finds a data set's files: its annotations, its splits and the image for each annotation."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

from tf_anchors.data.images import IMAGE_SUFFIXES, image_size
from tf_anchors.files import local_path, read_lines

_SAME_SPLIT = {"valid": "val", "validation": "val", "training": "train", "testing": "test"}
_ANNOTATION_FOLDERS = {"annotations", "annotation", "labels", "xml", "xmls", "annots"}


class NoSuchSplit(ValueError):
    """The data set has no split of that name."""


def walk(root: Path) -> Iterator[Path]:
    """Every file under `root` in order of name, but for hidden files and macOS's shadow copies."""
    seen = set()
    for folder, folders, names in os.walk(root, followlinks=True):
        place = Path(folder)
        if (real := place.resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(x for x in folders if not x.startswith((".", "__MACOSX")))
        yield from (place / name for name in sorted(names) if not name.startswith("."))


def find_images(paths: Sequence[str]) -> list[Path]:
    """The given files, whatever their names, and the images under the given folders."""
    found = []
    for path in map(local_path, paths):
        inside = [x for x in walk(path) if x.suffix.lower() in IMAGE_SUFFIXES]
        if path.is_dir() and not inside:
            raise ValueError(f"{path} holds no images.")
        found += inside or [path]
    return list(dict.fromkeys(found))


def key(name: str) -> str:
    """A file's name without its folders or image suffix, as any system would spell it."""
    name = unicodedata.normalize("NFC", name.replace("\\", "/").rpartition("/")[2])
    stem, dot, suffix = name.rpartition(".")
    return stem if dot + suffix.lower() in IMAGE_SUFFIXES else name


class Folder:
    """The files of a data set, given its folder or one annotation file."""

    def __init__(self, path: Path) -> None:
        if not path.exists():
            raise FileNotFoundError(f"{path} does not exist.")
        self.path = path
        self.files = list(walk(path)) if path.is_dir() else [path]
        self.root = path if path.is_dir() else path.parent
        # Images and split lists lie beside a folder of annotations, not inside it.
        for steps, folder in enumerate([self.root.absolute(), self.root.absolute().parent], 1):
            if folder.name.lower() in _ANNOTATION_FOLDERS:
                self.root = Path(os.path.normpath(self.root.joinpath(*[".."] * steps)))
                break

    def ending(self, *suffixes: str) -> list[Path]:
        """The given files whose names end so, in any case."""
        return [path for path in self.files if path.name.lower().endswith(suffixes)]

    @cached_property
    def nearby(self) -> list[Path]:
        """All files of the data set, whether given or not."""
        return self.files if self.root == self.path else list(walk(self.root))

    @cached_property
    def images(self) -> dict[str, list[Path]]:
        """The images by `key`."""
        found = defaultdict(list)
        for path in self.nearby:
            if path.suffix.lower() in IMAGE_SUFFIXES:
                found[key(path.name)].append(path)
        return found

    def image_for(self, annotation: Path, *names: str) -> Path | None:
        """The image that goes by the first of `names` that any does."""
        found = next(filter(None, (self.images.get(key(name)) for name in names)), [])
        if len(found) < 2:
            return found[0] if found else None
        spelt = [name.replace("\\", "/") for name in names]

        def closeness(image: Path) -> tuple[int, ...]:
            return (
                any("/" in name and image.as_posix().endswith(f"/{name}") for name in spelt),
                len(set(image.parent.parts) & {*annotation.parts, *annotation.stem.split("_")}),
                image.name in spelt,
                "image" in image.parent.name.lower(),
            )

        *_, second, first = sorted(found, key=closeness)
        if closeness(first) == closeness(second):
            raise ValueError(f"{annotation}: its image could be {first} or {second}. Remove one.")
        return first

    def in_split(self, paths: Sequence[Path], split: str | None, *, by_name: bool) -> list[Path]:
        """The paths that are listed in `SPLIT.txt`, or lie in a folder named for the split.

        Args:
            paths: One file per image or, with `by_name`, files of many images.
            split: None takes all.
            by_name: Whether a file's own name, such as `instances_val2017.json`, can say its split.
        """
        if split is None:
            return list(paths)
        if not by_name and (listed := self._listed(paths, split)):
            return listed
        wanted, depth = _words(split), len(self.root.parts)
        places = {path: path if by_name else path.parent for path in paths}
        named = {x for x in set(places.values()) if wanted <= _words("/".join(x.parts[depth:]))}
        if not named:
            lists = sorted({x.stem for x in self.nearby if x.parent.name == "Main"})
            hint = f"It has {', '.join(lists[:12])}." if lists else "Leave --split out to use all."
            raise NoSuchSplit(f"{self.path} has no split named {split!r}. {hint}")
        return [path for path in paths if places[path] in named]

    def _listed(self, paths: Sequence[Path], split: str) -> list[Path]:
        lists = [x for x in self.nearby if x.name == f"{split}.txt"]
        chosen = []
        for file in [x for x in lists if x.parent.name == "Main"] or lists:
            # A list in VOC2007/ImageSets/Main speaks for VOC2007 alone.
            homes = [x.parent for x in file.parents if x.name == "ImageSets"]
            home = homes[0].parts if homes else ()
            by_key = defaultdict(list)
            for path in paths:
                if path.parts[: len(home)] == home:
                    by_key[key(path.stem)].append(path)
            for line in filter(None, read_lines(file)):
                found = by_key.get(key(line), [])
                if len(found) > 1:
                    found = [x for x in found if x.parent.name in re.split(r"[/\\]", line)]
                if len(found) != 1:
                    raise ValueError(f"{file} lists {line!r}, which has no single annotation.")
                chosen += found
        return list(dict.fromkeys(chosen))


def _words(text: str) -> set[str]:
    return {_SAME_SPLIT.get(word, word) for word in re.findall(r"[^\W\d_]+|\d+", text.lower())}


def stated_size(
    height: float, width: float, image: Path | None, source: object
) -> tuple[float, float]:
    """The size that annotations state or, if that is 0, the size of their image."""
    if 0 < height < 1e9 and 0 < width < 1e9:
        return height, width
    if image is None:
        raise ValueError(f"{source}: it states no image size, and its image is missing.")
    return image_size(image)
