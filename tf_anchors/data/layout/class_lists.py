"""Which list of class names speaks for an annotation file."""

import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path

from tf_anchors.data.layout.config import CONFIG_SUFFIXES, USUAL_NAMES, read_config, read_name_list
from tf_anchors.data.layout.tree import Tree
from tf_anchors.data.names import loose_key
from tf_anchors.files import read_text

# Labelling tools write these into the folder of labels that they number.
_OF_A_FOLDER = ("classes.txt", "_darknet.labels")
_KINDS = {
    **dict.fromkeys((*_OF_A_FOLDER, "classes.names", "obj.names"), "usual"),
    **{"labels.txt": "labels.txt", ".names": "names", ".labels": "names"},
    **{".yaml": "yaml", ".yml": "yaml", ".pbtxt": "pbtxt"},
}


class ClassLists:
    """A data set's lists of names. The nearest one counts, and two that tie must agree."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._read = cache(_read_any)
        self._nearest = cache(self._find_nearest)
        self.for_labels = cache(self._for_labels)

    def _for_labels(self, folder: Path, images: Path | None) -> dict[int, str]:
        """The names for a folder of YOLO labels, whose images are in `images`."""
        config = self._tree.config
        if config and config.missing_names:
            raise ValueError(f"{config.path}: its names, {config.missing_names}, do not exist.")
        if not (config and config.names):
            kinds = ("usual", "labels.txt", "names", "yaml")
            return next(filter(None, (self._nearest(x, folder, images) for x in kinds)), {})
        own = [x for x in self._lists["usual"].get(folder, []) if x.name.lower() in _OF_A_FOLDER]
        own = own if folder != config.path.parent else []
        if config.path.suffix != ".data" and config.path.name.lower() not in USUAL_NAMES:
            # Another data set's YAML file, with the usual folders, would fit this one too.
            own = own or self._lists["usual"].get(config.path.parent, [])
        if not own:
            return config.names
        names, declared = self._read(own[0]), {loose_key(x): x for x in config.names.values()}
        for label, name in names.items():
            if loose_key(name) not in declared and label in config.names:
                raise ValueError(
                    f"Class {label} is {name!r} in {own[0]} and {config.names[label]!r} in "
                    f"{config.path}. Make them agree, or remove one."
                )
        return config.names | {k: declared.get(loose_key(x), x) for k, x in names.items()}

    def label_map(self, folder: Path) -> dict[int, str]:
        """The names for a folder of TFRecords."""
        return self._nearest("pbtxt", folder, None)

    def all_names(self) -> set[str]:
        """Every name in any list of classes."""
        lists = (x for kind in self._lists.values() for paths in kind.values() for x in paths)
        names: set[str] = set()
        for path in lists:
            with suppress(ValueError):
                names.update(self._read(path).values())
        return names

    @cached_property
    def _lists(self) -> dict[str, dict[Path, list[Path]]]:
        """The files by kind, and then by folder."""
        found: dict[str, dict[Path, list[Path]]] = defaultdict(lambda: defaultdict(list))
        for path in self._tree.named(*_KINDS):
            if kind := _KINDS.get(path.name.lower()) or _KINDS.get(path.suffix.lower()):
                found[kind][path.parent].append(path)
        return found

    def _find_nearest(self, kind: str, folder: Path | None, images: Path | None) -> dict[int, str]:
        lists = self._lists[kind]
        if folder is None:
            return self._agreed(path for paths in lists.values() for path in paths)
        for near in filter(None, (folder, images, *folder.parents)):
            if names := self._agreed(lists.get(near, [])):
                return names
        return self._nearest(kind, None, None)

    def _agreed(self, paths: Iterable[Path]) -> dict[int, str]:
        names: dict[int, str] = {}
        source: dict[int, Path] = {}
        for path in paths:
            for label, name in self._read(path).items():
                first = source.setdefault(label, path)
                if names.setdefault(label, name) != name:
                    raise ValueError(
                        f"Class {label} is {names[label]!r} in {first} and {name!r} in {path}. "
                        "Remove one, or put the right one beside the annotations."
                    )
        return names


def _read_any(path: Path) -> dict[int, str]:
    if path.suffix.lower() == ".pbtxt":
        return _read_label_map(path)
    if path.suffix.lower() not in CONFIG_SUFFIXES:
        return read_name_list(path)
    try:
        config = read_config(path)
    except ValueError:
        return {}  # some other YAML file
    return {} if config.splits else config.names  # with splits elsewhere, it is another data set's


def _read_label_map(path: Path) -> dict[int, str]:
    names = {}
    for item in re.findall(r"\bitem\s*:?\s*\{([^{}]*)", read_text(path)):
        label = re.search(r"\bid\s*:\s*(\d{1,18})", item)
        texts = {key: text for key, _, text in re.findall(r"(\w*name)\s*:\s*(['\"])(.*?)\2", item)}
        if label and (name := texts.get("display_name") or texts.get("name")):
            names[int(label[1])] = name
    return names
