"""The files of a data set, given its folder, a part of it, or one of its files."""

import os
from functools import cached_property
from pathlib import Path

from tf_anchors.data.folders import Listing, is_image, walk
from tf_anchors.data.layout.config import CONFIG_SUFFIXES, Config, choose_config, read_config
from tf_anchors.data.layout.words import (
    ANNOTATION_WORDS,
    IMAGE_WORDS,
    Place,
    has_role,
    place,
    plain_split,
)
from tf_anchors.files import PathLike, local_path, read_lines

_MOST_STEPS_UP = 3


class Tree:
    """Lists what was given, and what goes with it: images, class lists and split lists.

    Attributes:
        path: As the user wrote it.
        given: The file or folder whose annotations are to be read.
        root: The data set's top folder, which may lie above `given`.
        files: What goes with the data.
    """

    def __init__(self, path: PathLike) -> None:
        self.path, self.given = path, Path(os.path.abspath(local_path(path)))  # noqa: PTH100
        if not self.given.exists():
            raise FileNotFoundError(f"{path} does not exist.")
        self._given_config = _config_that_leads_away(self.given)
        if self.given.is_file() and self.given.suffix.lower() in CONFIG_SUFFIXES:
            self._given_config, self.given = read_config(self.given), self.given.parent
        elif self.given.is_dir():
            self.given = _labels_of(self.given)
        folder = self.given if self.given.is_dir() else self.given.parent
        self.root, self._searched = _surroundings(folder)
        self.files: Listing = {}
        located = self._given_config.located if self._given_config else []
        here = all(path.is_relative_to(folder) for path in located)
        if not located or (here and _has_images(folder)):
            self._list()
        else:
            self._follow(located)

    def _list(self) -> None:
        self.files = walk(self._searched)
        # Above that only the files are listed: a folder named `test` may lie in a home folder.
        for above in self._searched.parents[: len(self.parts(self._searched))]:
            self.files[above] = sorted(x.name for x in above.glob("[!.]*") if x.is_file())

    def _follow(self, located: list[Path]) -> None:
        """Lists the folders elsewhere that a config's splits lead to."""
        folders = {path if path.is_dir() else path.parent for path in located}
        for file in filter(Path.is_file, located):
            listed = {line.rpartition("/")[0] for line in read_lines(file) if line.startswith("/")}
            folders.update(filter(Path.is_dir, map(Path, filter(None, listed))))
        tops = sorted({_surroundings(_labels_of(folder))[1] for folder in folders})
        for top in tops:
            if top not in self.files:
                self.files |= walk(top)
        self.given = self.root = self._searched = Path(os.path.commonpath(tops))

    def parts(self, folder: Path) -> tuple[str, ...]:
        """The way from the root to a folder under it."""
        return folder.parts[len(self.root.parts) :]

    def place(self, folder: Path) -> Place:
        """The `place` of a folder under the root."""
        return place(self.parts(folder))

    def named(self, *suffixes: str) -> list[Path]:
        """The files whose names end so, in any case."""
        return [
            folder / name
            for folder, names in self.files.items()
            for name in names
            if name.lower().endswith(suffixes)
        ]

    @cached_property
    def config(self) -> Config | None:
        """The `data.yaml` or `.data` file that describes this data, if there is one."""
        paths = self.named(*CONFIG_SUFFIXES)
        inside = [path for path in paths if path.is_relative_to(self._searched)]
        above = [path for path in paths if not path.is_relative_to(self._searched)]
        return (
            self._given_config
            or choose_config(inside, self.root)
            or choose_config(above, self.root)
        )

    @cached_property
    def scope(self) -> Path:
        """Where splits are looked for. A path that is itself in a split has no others above it."""
        in_split = self.given.is_file() or self.place(self.given)
        return self.given if in_split else self.root


def _labels_of(folder: Path) -> Path:
    """YOLO's `labels/train` for its `images/train`. Any other folder stands for itself."""
    for images in (folder, folder.parent):
        if images.name == "images":
            labels = images.with_name("labels") / folder.relative_to(images)
            if labels.is_dir():
                return labels
    return folder


def _surroundings(folder: Path) -> tuple[Path, Path]:
    """The data set's root, and the folder to search: that which holds the annotations' folder."""
    root = searched = folder
    for _ in range(_MOST_STEPS_UP):
        if has_role(root.name, ANNOTATION_WORDS):
            if not _has_images(root) or (root.parent / "ImageSets").is_dir():
                searched = root.parent
        elif not (
            plain_split(root.name)
            or has_role(root.name, IMAGE_WORDS)
            or root.parent.name.lower() in ("labels", "annotations")
            or _declared_above(root)
        ):
            break
        root = root.parent
    return root, searched


def _has_images(folder: Path) -> bool:
    return any(is_image(name) for *_, names in os.walk(folder) for name in names)


def _data_yaml(folder: Path) -> Config | None:
    """A first look at a folder's `data.yaml`. If it is broken, `Tree.config` will say so."""
    try:
        return read_config(folder / "data.yaml", folder)
    except (OSError, ValueError, ImportError):
        return None


def _declared_above(folder: Path) -> bool:
    """Whether a `data.yaml` beside the folder has a split in it."""
    config = _data_yaml(folder.parent)
    return config is not None and any(x.is_relative_to(folder) for x in config.located)


def _config_that_leads_away(folder: Path) -> Config | None:
    """A folder's `data.yaml`, if all its splits are elsewhere."""
    config = _data_yaml(folder)
    inside = [x.is_relative_to(folder) for x in config.located] if config else []
    return config if inside and not any(inside) else None
