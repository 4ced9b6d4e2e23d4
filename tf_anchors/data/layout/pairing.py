"""Finds the image of each annotation.

Many data sets number their images afresh in each folder, so a name alone says nothing. An image
is looked for at its annotation's own place first. Only annotations that have none of their images
there look further, and never at images that other annotations have. Every look-up is one
dictionary access, whatever the number of namesakes.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import TypeAlias

from tf_anchors.data.folders import is_image
from tf_anchors.data.layout.tree import Tree
from tf_anchors.data.layout.words import (
    ANNOTATION_WORDS,
    IMAGE_WORDS,
    SPLITS,
    Place,
    has_role,
    image_key,
    is_backup,
    own_words,
    place,
    split_path,
    stem,
    words,
)

Index: TypeAlias = dict[tuple[object, str], list[Path]]
"""Images, by something about their folder and by `image_key`."""

_DERIVED = {"segmentation", "mask", "masks", "depth", "thumbs", "thumbnails", "runs"}


class Images:
    """A data set's images."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self.by_folder = {
            folder: [folder / name for name in names if is_image(name)]
            for folder, names in tree.files.items()
        }
        self._by_place: Index = defaultdict(list)
        self.keys = set()
        for folder, images in self.by_folder.items():
            where = tree.place(folder)
            for image in images:
                self.keys.add(key := image_key(image.name))
                self._by_place[where, key].append(image)

    def at(self, where: Place, key: str) -> list[Path]:
        """The images of that key at a place."""
        return self._by_place.get((where, key), [])

    def index(self, tags: Callable[[Path], Collection[object]], taken: Collection[Path]) -> Index:
        """Indexes the images under each tag of their folder, but for `taken` images or folders."""
        found: Index = defaultdict(list)
        for folder, images in self.by_folder.items():
            parts = self._tree.parts(folder)
            derived = any(_DERIVED.intersection(words(x)) for x in parts) or is_backup(parts)
            if images and folder not in taken and not derived:
                for tag in tags(folder):
                    for image in images:
                        if image not in taken:
                            found[tag, image_key(image.name)].append(image)
        return found


class FolderPairing:
    """For formats with a file per image. `files` are those of one format, by folder."""

    def __init__(self, tree: Tree, images: Images, files: dict[Path, list[Path]]) -> None:
        self._tree, self._images = tree, images
        self._keys = {x: {image_key(path.stem) for path in paths} for x, paths in files.items()}
        self._place = {folder: tree.place(folder) for folder in files}
        self.at_home = {
            folder
            for folder, keys in self._keys.items()
            if any(images.at(self._place[folder], key) for key in keys)
        }
        """The folders that have images at their own place."""
        self._further = cache(self._index_others)
        self._wanted = cache(self._wanted_tags)

    def find(self, folder: Path, key: str) -> list[Path]:
        """The images that an annotation of that key in `folder` could mean."""
        if (found := self._images.at(self._place[folder], key)) or folder in self.at_home:
            return found
        nearest = (self._further().get((tag, key)) for tag in self._wanted(folder))
        return next(filter(None, nearest), [])

    def by_stated_name(self, annotation: Path, file_name: str) -> list[Path]:
        """The images for the name inside a file, unless it is stale and another file's."""
        key = image_key(split_path(file_name)[1])
        return [] if key in self._keys[annotation.parent] else self.find(annotation.parent, key)

    def _index_others(self) -> Index:
        homes = {self._place[folder] for folder in self.at_home}
        taken = {x for x in self._images.by_folder if self._tree.place(x) in homes}
        return self._images.index(self._offered_tags, taken)

    def _offered_tags(self, folder: Path) -> list[object]:
        where = self._tree.place(folder)
        above = [("under", where[:k]) for k in range(len(where))]
        return [("at", where), *above, *_but_for_one_name(self._tree.parts(folder))]

    def _wanted_tags(self, folder: Path) -> list[object]:
        """A folder that differs in one name, then those below its place, then those above."""
        where = self._place[folder]
        above = [("at", where[:k]) for k in reversed(range(len(where)))]
        return [*_but_for_one_name(self._tree.parts(folder)), ("under", where), *above]


def _but_for_one_name(parts: tuple[str, ...]) -> Iterator[object]:
    """What `boxes/cam1` shares with `photos/cam1`. A split or a number is never the odd name."""
    for k, name in enumerate(parts):
        if not any(word in SPLITS or word.isdecimal() for word in words(name)):
            yield parts[:k], parts[k + 1 :]


class TablePairing:
    """For formats whose files name many images. `names` gives the names in one of `files`."""

    def __init__(
        self, tree: Tree, images: Images, files: Sequence[Path], names: Callable[[Path], list[str]]
    ) -> None:
        self._tree, self._images, self._files, self._names = tree, images, files, names
        self.at_home = cache(self._at_home)
        self._further = cache(self._index_others)

    def find(self, file: Path) -> list[list[Path]]:
        """For each name in the file, the images that it could mean."""
        found = self.at_home(file)
        if any(found):
            return found
        # Tools write the folders of the machine that they ran on, so only the last need match.
        further, home = self._further(), self._tree.place(file.parent)
        stated = [
            (place(x)[-1:], image_key(name)) for x, name in map(split_path, self._names(file))
        ]
        found = [further.get((("in", last), key), []) if last else [] for last, key in stated]
        if any(found):
            return found
        # Or none does. Then the images are where the file's own name leads, and not in a namesake
        # of theirs: cam1/1.jpg is not cam2/1.jpg.
        for where in [*self._own_places(file), home, ()]:
            found = [self._images.at(where, key) if last else [] for last, key in stated]
            if any(found):
                return found
        for where in dict.fromkeys((home, ())):
            tag = "under", where
            found = [[] if last else further.get((tag, key), []) for last, key in stated]
            if any(found):
                break
        return found

    def _at_home(self, file: Path) -> list[list[Path]]:
        """All of a file's names count from one folder: that under which most of them exist."""
        best: list[list[Path]] = []
        for found in self._readings(file):
            if not best or sum(map(bool, found)) > sum(map(bool, best)):
                best = found
            if all(best):
                break
        return best

    def _readings(self, file: Path) -> Iterator[list[list[Path]]]:
        names = [name.replace("\\", "/") for name in self._names(file)]
        as_written = [os.path.normpath(file.parent / name) for name in names]
        exact = [[Path(x)] if os.path.isfile(x) else [] for x in as_written]  # noqa: PTH113
        # Absolute paths may lead to the original of a data set that was copied, so they come last.
        absolute = any(name.startswith("/") for name in names)
        stated = [(place(x), image_key(name)) for x, name in map(split_path, names)]
        for base in self._own_places(file):
            yield [self._images.at(base + where, key) for where, key in stated]
        if not absolute:
            yield exact
        for base in dict.fromkeys((self._tree.place(file.parent), ())):
            yield [self._images.at(base + where, key) for where, key in stated]
        if absolute:
            yield exact

    def _own_places(self, file: Path) -> list[Place]:
        """The places that a file's name leads to: `pets_train2017`, `train2017`, then `train`."""
        home, own = self._tree.place(file.parent), own_words(stem(file.name))
        first = next((k for k, word in enumerate(own) if word in SPLITS), len(own))
        folders = dict.fromkeys(" ".join(x) for x in (own, own[first:], own[first : first + 1]))
        return [(*home, folder) for folder in folders if folder]

    def _index_others(self) -> Index:
        def tags(folder: Path) -> list[object]:
            where = self._tree.place(folder)
            return [("in", where[-1:]), *(("under", where[:k]) for k in range(len(where) + 1))]

        taken = {image for file in self._files for found in self.at_home(file) for image in found}
        return self._images.index(tags, taken)


def choose_image(found: Sequence[Path], annotation: Path, file_name: str) -> Path | None:
    """The one of several namesakes that an annotation means."""
    if len(found) < 2:
        return found[0] if found else None
    folders, name = split_path(file_name)

    def closeness(image: Path) -> tuple[int, ...]:
        return (
            image.name == name,
            not has_role(image.parent.name, ANNOTATION_WORDS),  # where a namesake is a mask
            image.parent.name in folders[-1:],
            len(os.path.commonpath([image.parent, annotation.parent])),
            image.parent == annotation.parent,
            has_role(image.parent.name, IMAGE_WORDS),
        )

    best = max(map(closeness, found))
    first, *others = (image for image in found if closeness(image) == best)
    for other in others:
        if not other.samefile(first):
            raise ValueError(f"{annotation}: its image could be {first} or {other}. Remove one.")
    return first
