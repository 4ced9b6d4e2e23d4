"""Lists of a split's images, such as `ImageSets/Main/val.txt` and Darknet's `train.txt`."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

from tf_anchors.data.folders import is_image
from tf_anchors.data.layout.source import Item
from tf_anchors.data.layout.tree import Tree
from tf_anchors.data.layout.words import image_key, place, plain_split, split_path
from tf_anchors.files import read_lines


class Split(NamedTuple):
    """The items of one split."""

    items: list[Item]
    origin: str
    """What declares it, for messages."""
    fault: str = ""
    """Why it cannot be read. That is an error only for whoever asks for this split."""


class ListReader:
    """Finds the items that list files name."""

    def __init__(self, tree: Tree, items: Sequence[Item]) -> None:
        self._tree, self._items = tree, items
        self._index = cache(self._index_under)

    def read(self, file: Path) -> Split:
        """The listed items. A line that leads to none, or to several, is the split's fault."""
        try:
            lines = list(filter(None, read_lines(file)))
        except ValueError as error:
            return Split([], str(file), str(error))
        home = self.home(file)
        items, fault = [], ""
        for line in lines:
            # Some lists give the annotation, or a number, after the image.
            found = self._find(home, line) or self._find(home, line.split()[0])
            if plain_split(file.stem) == "test":
                found = [x for x in found if not self._is_namesake_of_test_image(x)]
            if len(found) == 1:
                items += found
            elif not fault:
                where = " and ".join(str(x.folders[0]) for x in found[:2])
                cause = f"is in both {where}" if found else "has no annotation"
                fault = f"{file} lists {line!r}, which {cause}."
        return Split(list(dict.fromkeys(items)), str(file), fault)

    def home(self, file: Path) -> Path:
        """The folder that a list speaks for: VOC2007 alone, for one in VOC2007/ImageSets/Main."""
        return next((x for x in file.parents if x in self._under), self._tree.root)

    def _find(self, home: Path, line: str) -> list[Item]:
        """The items whose place ends as the line's does, or at whose place the line ends."""
        folders, name = split_path(line.strip("\"'"))
        where, index = place(folders), self._index(home)
        annotation = name.lower().endswith((".xml", ".txt", ".json"))
        key = image_key(name.rpartition(".")[0] if annotation else name)
        tags = [("ends", where), *(("at", where[k:]) for k in range(1, len(where) + 1))]
        found = next(filter(None, (index.get((tag, key)) for tag in tags)), [])
        if len(found) > 1 and where:
            found = index.get((("at", where), key), found)
        if len(found) > 1:
            # An annotation beats a namesake without one, and one with an image beats one without.
            best = max(map(_completeness, found))
            found = [item for item in found if _completeness(item) == best]
        return found

    @cached_property
    def _under(self) -> dict[Path, list[Item]]:
        """The items under each folder."""
        by_folder = defaultdict(list)
        under: dict[Path, list[Item]] = defaultdict(list)
        for item in self._items:
            by_folder[item.folders[0]].append(item)
        for folder, items in by_folder.items():
            for above in (folder, *folder.parents[: len(self._tree.parts(folder))]):
                under[above] += items
        return dict(under)

    def _index_under(self, home: Path) -> dict[tuple[object, str], list[Item]]:
        @cache
        def tags(folders: tuple[Path, ...]) -> set[object]:
            places = {place(x.parts[len(home.parts) :]) for x in folders}
            ends = {("ends", where[k:]) for where in places for k in range(len(where) + 1)}
            return {*ends, *(("at", where) for where in places)}

        index = defaultdict(list)
        for item in self._under.get(home, []):
            for tag in tags(item.folders):
                index[tag, item.name].append(item)
        return index

    def _is_namesake_of_test_image(self, item: Item) -> bool:
        """KITTI numbers its unlabelled `testing` images as it does its `training` ones."""
        return item.name in self._test_images and "train" in self._tree.place(item.folders[0])

    @cached_property
    def _test_images(self) -> set[str]:
        folders = (x for x in self._tree.files if "test" in self._tree.place(x))
        return {image_key(x) for folder in folders for x in self._tree.files[folder] if is_image(x)}


def is_stray(file: Path, split: Split) -> bool:
    """Whether a file that is named like a list holds something else, such as notes."""
    if split.items or not split.fault or "ImageSets" in file.parts:
        return False
    return not any(map(is_image, read_lines(file)))


def _completeness(item: Item) -> tuple[bool, bool]:
    return item.file is not None, len(item.folders) > 1


def joined(splits: Sequence[Split]) -> Split:
    """The items of several, with the first fault."""
    items = list(dict.fromkeys(item for split in splits for item in split.items))
    origins = [split.origin for split in splits]
    origin = " and ".join(origins) if len(origins) < 3 else f"{origins[0]} and others"
    return Split(items, origin, next((x.fault for x in splits if x.fault), ""))
