"""A data set's splits. For each, a config wins over a list, and a list over a folder's name."""

import os
from collections import defaultdict
from functools import cache, cached_property
from pathlib import Path

from tf_anchors.data.layout.config import Config, Declared
from tf_anchors.data.layout.conventions import path_splits, sibling_splits
from tf_anchors.data.layout.source import Item, Source, TableSource
from tf_anchors.data.layout.split_lists import ListReader, Split, is_stray, joined
from tf_anchors.data.layout.tree import Tree
from tf_anchors.data.layout.words import (
    SPLITS,
    Place,
    is_backup,
    own_words,
    plain_split,
    stem,
    words,
)
from tf_anchors.data.names import loose_key

_ASKED = 20  # annotations that are read, to see whether a folder is named for their class


class Splits:
    """Divides one source's items."""

    def __init__(self, tree: Tree, source: Source) -> None:
        self._tree, self._source = tree, source
        self._whole_files = source.is_table and (tree.given.is_file() or self._files_are_splits())
        self.items = source.items
        if isinstance(source, TableSource) and not self._whole_files:
            self.items = source.entries
        self._lists = ListReader(tree, [*self.items, *source.strangers])

    def _files_are_splits(self) -> bool:
        """Whether files of many images go into splits whole. If not, each image goes by itself."""
        files = self._source.items
        folders = {x for item in files for x in self._below_scope(item.folders[0])}
        in_names = [x for item in files for x in words(item.name) if x in SPLITS]
        in_folders = [x for name in folders for x in words(name) if x in SPLITS]
        return any(plain_split(x.name) for x in files) or len({*in_names, *in_folders}) > 1

    @cached_property
    def standard(self) -> dict[str, Split]:
        """Those of train, trainval, val and test that the data has."""
        config = self._tree.config if self._source.format == "yolo" else None
        declared = self._declared(config) if config and self._in_scope(config.path) else {}
        named = self._by_name()
        listed = {
            name: split
            for name, split in self._by_list().items()
            if split.items or name not in named
        }
        splits = named | listed | declared
        if "train" in named and splits["train"] is named["train"]:
            # A list may hold out some of the images in a folder named train.
            held = {x for name in ("val", "test") if name in splits for x in splits[name].items}
            kept = [item for item in named["train"].items if item not in held]
            splits["train"] = named["train"]._replace(items=kept)
        return splits

    def find(self, name: str) -> Split | None:
        """The split that a user names: a standard one, or a list, a folder or a file."""
        wanted = words(name)
        ending = f"/{name.lower()}.txt"
        exact = _main_ones([x for x in self._list_files if x.as_posix().lower().endswith(ending)])
        if len(wanted) == 1 and wanted[0] in SPLITS:
            split = self.standard.get(wanted[0])
            # Of val.txt and valid.txt, which are at fault together, the name picks one.
            if split and not (split.fault and len(exact) == 1 and str(exact[0]) in split.origin):
                return split
            if not split and wanted == ("trainval",) and self.standard.keys() >= {"train", "val"}:
                return joined([self.standard["train"], self.standard["val"]])
        if exact:
            return joined([self._lists.read(x) for x in exact])
        for matches in (_is_called, _ends_in):
            fits = cache(lambda part, matches=matches: matches(part, name))
            if items := [x for x in self.items if any(map(fits, self._names(x)))]:
                return Split(items, "")
        return None

    def _names(self, item: Item) -> list[str]:
        """All names that lead to an item, also those in the path that was given."""
        names = [name for folder in item.folders for name in self._tree.parts(folder)]
        return [*names, stem(item.file.name)] if item.file and self._source.is_table else names

    def _in_scope(self, path: Path) -> bool:
        return self._tree.scope == self._tree.root or path.is_relative_to(self._tree.scope)

    def _below_scope(self, folder: Path) -> tuple[str, ...]:
        return folder.parts[len(self._tree.scope.parts) :]

    def _ways(self, item: Item) -> list[tuple[str, ...]]:
        """The names on the way to an item's annotation, and to its image."""
        if self._whole_files:
            return [self._below_scope(item.folders[0] / item.name)]
        return list(map(self._below_scope, item.folders))

    def _by_name(self) -> dict[str, Split]:
        ways = [self._ways(item) for item in self.items]
        reading = path_splits((way for both in ways for way in both), self._tree.scope)
        found = defaultdict(list)
        for item, both in zip(self.items, ways, strict=True):
            if readings := [reading[way] for way in both if way in reading]:
                found[max(readings, key=lambda x: x.beside_another_split).split].append(item)
        if list(found) == ["train"] and self._is_a_class_folder(found["train"]):
            found.clear()
        return {name: Split(items, "") for name, items in found.items()}

    def _is_a_class_folder(self, in_train: list[Item]) -> bool:
        """Whether `train` holds the vehicle, as it does beside the folders `bus` and `car`."""
        inside = set(in_train)
        rest = [item for item in self.items if item not in inside]

        def named_for_a_class(items: list[Item]) -> bool:
            folders = {loose_key(name) for x in items for way in self._ways(x) for name in way}
            images, _ = self._source.read(items)
            return any(loose_key(x.class_name) in folders for raw in images for x in raw.objects)

        return bool(rest) and all(named_for_a_class(x[:_ASKED]) for x in (in_train, rest))

    @cached_property
    def _list_files(self) -> list[Path]:
        if self._whole_files:
            return []
        # Beside an image train_01.jpg, train_01.txt is a label or a caption.
        images = {item.name for item in self.items}
        files = [
            x for x in self._tree.named(".txt") if x.stem not in images or "ImageSets" in x.parts
        ]
        return list(filter(self._in_scope, files))

    def _named_lists(self) -> dict[tuple[Path, str], dict[Path, Split]]:
        """The lists that are named for a split, by their home and that split."""
        by_folder = defaultdict(list)
        for file in _main_ones([x for x in self._list_files if set(SPLITS) & set(words(x.stem))]):
            if not is_backup(self._tree.parts(file.parent)):
                by_folder[file.parent].append(file)
        found: dict[tuple[Path, str], dict[Path, Split]] = defaultdict(dict)
        for folder, files in by_folder.items():
            split_of = sibling_splits([file.stem for file in files], folder)
            for file in (x for x in files if x.stem in split_of):
                if not is_stray(file, split := self._lists.read(file)):
                    found[self._lists.home(file), split_of[file.stem]][file] = split
        return found

    def _by_list(self) -> dict[str, Split]:
        found = defaultdict(list)
        for (_, name), read in self._named_lists().items():
            depth = min(len(file.parts) for file in read)
            files = [file for file in read if len(file.parts) == depth]
            split = joined([read[file] for file in files])
            # 2007_train.txt and 2012_train.txt add up. val.txt and valid.txt, or folds, are rivals.
            parts = {tuple(own_words(file.stem)) for file in files}
            if len(parts) < len(files) and len({frozenset(read[x].items) for x in files}) > 1:
                choice = files[0].relative_to(os.path.commonpath(files)).with_suffix("")
                split = split._replace(
                    fault=f"{files[0]} and {files[1]} both list a {name} split. Remove one, or "
                    f"name one, such as {choice}, with --split or --val-split."
                )
            found[name].append(split)
        # Test sets are often published without annotations.
        found["test"] = [x for x in found["test"] if x.items] or found["test"]
        return {name: joined(splits) for name, splits in found.items() if splits}

    def _declared(self, config: Config) -> dict[str, Split]:
        return {
            name: joined([self._declared_part(config, name, part) for part in parts])
            for name, parts in config.splits.items()
        }

    def _declared_part(self, config: Config, name: str, part: Declared) -> Split:
        cause = "does not exist"
        if part.path and part.path.is_file():
            return self._lists.read(part.path)
        if part.path:
            keys = part.path.resolve(), self._tree.place(part.path)
            items = [item for key in keys for item in self._under.get(key, [])]
            if any(item.file for item in items):
                return Split(items, str(config.path))
            cause = "has no label files"
        fault = f"{config.path}: {name} is {part.written}, which {cause}. Fix or remove that line."
        return Split([], str(config.path), fault)

    @cached_property
    def _under(self) -> dict[Path | Place, list[Item]]:
        """The items under each real folder. Labels whose images are missing go by their place."""
        groups = defaultdict(list)
        for item in (*self.items, *self._source.strangers):
            groups[item.folders].append(item)
        under: dict[Path | Place, list[Item]] = defaultdict(list)
        for folders, items in groups.items():
            real = [folder.resolve() for folder in folders]
            keys: set[Path | Place] = {above for x in real for above in (x, *x.parents)}
            if items[0].file and len(folders) == 1:
                where = self._tree.place(folders[0])
                keys.update(where[:k] for k in range(len(where) + 1))
            for key in keys:
                under[key] += items
        return under


def _main_ones(files: list[Path]) -> list[Path]:
    """VOC's other tasks, such as segmentation, have lists of their own beside `Main`."""
    return [x for x in files if x.parent.name == "Main"] or files


def _is_called(name: str, wanted: str) -> bool:
    return name == wanted or (bool(own_words(name)) and own_words(name) == own_words(wanted))


def _ends_in(name: str, wanted: str) -> bool:
    """Whether `voc_2007_train_001` is `train`: numbers aside, its last word."""
    found, last = own_words(name), own_words(wanted)
    while found and found[-1].isdecimal() and found[-len(last) :] != last:
        found.pop()
    return bool(last) and found[-len(last) :] == last
