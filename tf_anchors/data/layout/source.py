"""A data set's annotations in one format, paired with their images."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

from tf_anchors.data.cleaning import RawImage
from tf_anchors.data.formats import coco, csv_table, cvat, kitti, labelme, tfrecord, voc, yolo
from tf_anchors.data.formats.parsing import Contents, Entry
from tf_anchors.data.images import image_size
from tf_anchors.data.layout.class_lists import ClassLists
from tf_anchors.data.layout.pairing import FolderPairing, Images, TablePairing, choose_image
from tf_anchors.data.layout.tree import Tree
from tf_anchors.data.layout.words import image_key, is_backup, split_path, stem

_READERS = {
    **{"voc": voc.read_voc, "labelme": labelme.read_labelme, "kitti": kitti.read_kitti},
    **{"coco": coco.read_coco, "cvat": cvat.read_cvat, "csv": csv_table.read_csv},
}
_SAMPLE_FILES = 200


class Item(NamedTuple):
    """What goes into a split as one: an annotation file, one of its images, or a bare image."""

    file: Path | None
    name: str
    """Its `image_key`, by which lists call it."""
    folders: tuple[Path, ...]
    """Where it lies: the folders of its annotation and of its image, as far as it has them."""
    entry: int | None = None
    """Which of the file's images it is. None is all of them."""
    bare_image: Path | None = None


class PerImageSource:
    """Annotations with a file per image.

    Attributes:
        items: The files and, for YOLO, the images beside theirs that have no objects and no file.
        strangers: For YOLO, all other images, which count only if a list or a config names them.
    """

    is_table = False

    def __init__(
        self, tree: Tree, images: Images, lists: ClassLists, format: str, files: Sequence[Path]
    ) -> None:
        self.format, self._tree, self._lists = format, tree, lists
        by_folder = defaultdict(list)
        for file in files:
            by_folder[file.parent].append(file)
        self._pairing = FolderPairing(tree, images, by_folder)
        self._found: dict[Path, list[Path]] = {}
        self.items: list[Item] = []
        for folder, paths in by_folder.items():
            away = folder not in self._pairing.at_home
            if away and self._pairing.at_home and is_backup(tree.parts(folder)):
                continue
            for file in paths:
                key = image_key(file.stem)
                self._found[file] = found = self._pairing.find(folder, key)
                self.items.append(Item(file, key, (folder, *(x.parent for x in found))))
        self.strangers: list[Item] = []
        if format == "yolo" and tree.given.is_dir():
            self._add_bare_images(images)

    def _add_bare_images(self, images: Images) -> None:
        paired = {image for found in self._found.values() for image in found}
        homes = {folder for item in self.items for folder in item.folders[1:]}
        # A folder of labels may draw on a wider pool of images, whose others it does not speak for.
        places = {self._tree.place(folder) for folder in {x.folders[0] for x in self.items}}
        whole = self._tree.scope == self._tree.root
        for folder, paths in images.by_folder.items():
            own = folder in homes and (whole or self._tree.place(folder) in places)
            bare = [
                Item(None, image_key(x.name), (folder,), None, x) for x in paths if x not in paired
            ]
            (self.items if own else self.strangers).extend(bare)

    @property
    def coverage(self) -> float:
        """How many images it annotates. Those that it found far from home count half."""
        at_home = self._pairing.at_home
        return sum(1 if x.parent in at_home else 0.5 for x, found in self._found.items() if found)

    def read(self, items: Sequence[Item]) -> tuple[list[RawImage], list[str]]:
        """The items' images, and the classes that are declared for them."""
        config = self._tree.config if self.format == "yolo" else None
        keypoints = config.keypoint_values if config else None
        if self.format == "yolo" and keypoints is None:
            yolo.check_polygons([x.file for x in items[:_SAMPLE_FILES] if x.file])
        images, lists = [], {}
        for item in items:
            if item.file is None:
                images.append(RawImage(str(item.bare_image), item.bare_image, None, []))
                continue
            if self.format == "yolo":
                names = self._lists.for_labels(item.folders[0], item.folders[-1])
                lists[item.folders[0]] = names
                contents = yolo.read_yolo(item.file, names, keypoints)
            else:
                contents = _READERS[self.format](item.file)
            images.append(self._with_image(item.file, contents.entries[0]))
        declared = [config.names] if config else []
        if self.format == "yolo" and not any((*declared, *lists.values())):
            declared = [{0: "0"}]  # which says that the numbers count from 0, should none occur
        return images, [name for names in (*declared, *lists.values()) for name in names.values()]

    def _with_image(self, file: Path, entry: Entry) -> RawImage:
        # Renaming a pair of files leaves the name inside stale, so the file's own comes first.
        found = self._found[file] or self._pairing.by_stated_name(file, entry.file_name)
        folders, name = split_path(entry.file_name)
        if folders and (not found or image_key(name) == image_key(file.stem)):
            # A path, as LabelMe writes, is a declaration. An absolute one may be of an old copy.
            written = file.parent / entry.file_name.replace("\\", "/")
            if not (found and entry.file_name.startswith("/")) and written.is_file():
                found = [written.resolve()]
        return _raw_image(entry, choose_image(found, file, entry.file_name))


class TableSource:
    """Annotations in files that each hold many images.

    Attributes:
        items: The files.
    """

    is_table = True

    def __init__(
        self, tree: Tree, images: Images, lists: ClassLists, format: str, files: Sequence[Path]
    ) -> None:
        self.format, self._tree, self._lists = format, tree, lists
        self.items = [Item(x, stem(x.name), (x.parent,)) for x in files]
        self.strangers: list[Item] = []
        self._files = files
        self._contents = cache(self._parse)
        self._pairing = TablePairing(tree, images, files, self._file_names)
        self._found = cache(self._find)

    def _parse(self, file: Path) -> Contents:
        if self.format == "tfrecord":
            return tfrecord.read_tfrecord(file, self._lists.label_map(file.parent))
        return _READERS[self.format](file)

    def _file_names(self, file: Path) -> list[str]:
        """CVAT keeps each subset's images in a folder of that name."""
        entries = self._contents(file).entries
        return [x.file_name if not x.subset else f"{x.subset}/{x.file_name}" for x in entries]

    def _find(self, file: Path) -> list[Path | None]:
        entries = self._contents(file).entries
        if all(entry.embedded for entry in entries):
            return [None] * len(entries)
        pairs = zip(self._pairing.find(file), entries, strict=True)
        images = [choose_image(found, file, entry.file_name) for found, entry in pairs]
        # Where a.png and a.jpg, or cam1/a.jpg and cam2/a.jpg, lead to one image, one is missing.
        names = defaultdict(set)
        for image, name in zip(images, self._file_names(file), strict=True):
            names[image].add(name)
        return [
            image if image and (len(names[image]) == 1 or _ends_with(image, x.file_name)) else None
            for image, x in zip(images, entries, strict=True)
        ]

    @cached_property
    def entries(self) -> list[Item]:
        """An item for each image, for splits that go through a file."""
        items = []
        for file in self._files:
            pairs = zip(self._contents(file).entries, self._found(file), strict=True)
            for index, (entry, image) in enumerate(pairs):
                folders, name = split_path(entry.file_name)
                folder = file.parent.joinpath(*([entry.subset] if entry.subset else folders))
                if image and not entry.subset and image.is_relative_to(self._tree.root):
                    folder = image.parent
                items.append(Item(file, image_key(name), (folder, file.parent), index))
        return items

    @property
    def coverage(self) -> float:
        """How many images it annotates."""
        found: set[object] = set()
        for file in self._files:
            pairs = zip(self._found(file), self._contents(file).entries, strict=True)
            found.update(entry.embedded or image for image, entry in pairs)
        return len(found - {None})

    def read(self, items: Sequence[Item]) -> tuple[list[RawImage], list[str]]:
        """The items' images, and the classes that their files declare."""
        images, names = [], {}
        for file, index in ((x.file, x.entry) for x in items if x.file):
            (entries, names[file]), found = self._contents(file), self._found(file)
            indices = range(len(entries)) if index is None else [index]
            images += [
                _raw_image(entries[k], None if entries[k].embedded else found[k]) for k in indices
            ]
        return images, [name for listed in names.values() for name in listed]


def _ends_with(image: Path, file_name: str) -> bool:
    folders, name = split_path(file_name)
    return image.parts[-len(folders) - 1 :] == (*folders, name)


def _raw_image(entry: Entry, found: Path | None) -> RawImage:
    image, size = found or entry.embedded, entry.size
    if entry.normalised:
        return RawImage(entry.source, image, size, entry.objects)
    if size is None:
        if image is None:
            raise ValueError(f"{entry.source}: it states no image size, and its image is missing.")
        size = image_size(image)
    return RawImage(entry.source, image, size, entry.objects, unit=size)


Source = PerImageSource | TableSource
