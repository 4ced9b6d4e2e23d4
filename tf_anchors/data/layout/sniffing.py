"""Tells annotation files from everything else in a data set, by their first bytes."""

import gzip
import re
import zlib
from collections import defaultdict
from collections.abc import Collection
from functools import cache
from pathlib import Path

from tf_anchors.data.folders import without_aliases
from tf_anchors.data.formats import csv_table, kitti
from tf_anchors.data.layout.tree import Tree
from tf_anchors.data.layout.words import ANNOTATION_WORDS, has_role, image_key, plain_split, stem

FORMATS = {
    **{"tfrecord": "TFRecord", "voc": "Pascal VOC", "coco": "COCO", "yolo": "YOLO"},
    **{"cvat": "CVAT", "labelme": "LabelMe", "kitti": "KITTI", "csv": "CSV"},
}
"""The names that `format` takes. Of two formats that say the same, the first is read."""
FILE_PER_IMAGE = ("voc", "yolo", "labelme", "kitti")

_BY_SUFFIX = {".xml": "voc", ".json": "coco", ".txt": "yolo", ".csv": "csv", ".tsv": "csv"}
_TFRECORD = re.compile(r"\.(tf)?rec(ords?)?(-\d+(-of-\d+)?)?$", re.IGNORECASE)
_XML_ROOT = re.compile(r"<([A-Za-z][\w:.-]*)")
_ROW_OF_NUMBERS = re.compile(r"\d[\d.e+]*([\s,;]+[-\d.][-+\d.eE]*){3}")
_GOOD_ROW = re.compile(r"\d+(\.0*)?(\s+(-?0?\.\d+|[01]\.?0*|\d\.?\d*e-\d+)){4}(\s|$)")
_HEAD_BYTES = 2**16
_BLANK = "blank"
# COCO ships these beside its instances files, for the same images.
_NOT_INSTANCES = ("captions_", "person_keypoints_", "panoptic_", "stuff_")


def annotation_files(tree: Tree, image_keys: Collection[str]) -> dict[str, list[Path]]:
    """The given annotation files by format. `image_keys` are those of the data set's images."""
    if tree.given.is_file():
        kind = _sniff(tree.given, strict=False)
        kind = kind if kind in FORMATS else suffix_format(tree.given)
        return {kind: [tree.given]} if kind else {}
    found: dict[str, list[Path]] = defaultdict(list)
    for folder, names in tree.files.items():
        # Ultralytics writes its predictions, as labels, under runs/.
        predicted = folder.name == "labels" and "runs" in tree.parts(folder)[:-2]
        if folder.is_relative_to(tree.given) and not predicted:
            by_suffix = defaultdict(list)
            for name in names:
                by_suffix[_suffix(name)].append(name)
            for suffix in by_suffix.keys() - {""}:
                for kind, paths in _sort_out(folder, by_suffix[suffix], image_keys).items():
                    found[kind] += paths
    # A folder of empty files is one of images without objects.
    for kind in found.keys() & {"yolo", "kitti"}:
        found[kind] += found.get(_BLANK, [])
    coco = found.get("coco", [])
    found["coco"] = [x for x in coco if not x.name.startswith(_NOT_INSTANCES)] or coco
    return {kind: _each_once(tree, found[kind]) for kind in FORMATS if found.get(kind)}


def suffix_format(path: Path) -> str:
    """The format that files of this suffix usually have, if any."""
    return "tfrecord" if _TFRECORD.search(path.name) else _BY_SUFFIX.get(_suffix(path.name), "")


def _suffix(name: str) -> str:
    """Empty unless it is an annotation file's."""
    name = name.lower().removesuffix(".gz")
    suffix = name[name.rfind(".") :]
    return suffix if suffix in _BY_SUFFIX or _TFRECORD.search(name) else ""


def _sort_out(folder: Path, names: list[str], image_keys: Collection[str]) -> dict[str, list[Path]]:
    """Gives the formats of one folder's files of one suffix.

    Files that are named for an image share a format, so a broken one is reported and not skipped.
    """
    pictured, found = [], defaultdict(list)
    strict = bool(image_keys) and not has_role(folder.name, ANNOTATION_WORDS)
    for name in names:
        if image_key(stem(name)) in image_keys:
            pictured.append(folder / name)
        elif (kind := _sniff(folder / name, strict)) in FORMATS:
            found[kind].append(folder / name)
    blank = bool(pictured) and pictured[0].suffix.lower() == ".txt"
    for path in pictured:
        if (kind := _sniff(path, strict=False)) in FORMATS:
            found[kind] += pictured
            return found
        blank &= kind == _BLANK
    if blank:
        found[_BLANK] = pictured
    elif not strict and pictured and (kind := suffix_format(pictured[0])) in FILE_PER_IMAGE:
        found[kind] += pictured
    return found


def _sniff(path: Path, strict: bool) -> str:
    """The file's format. With `strict`, a text file must hold a good row, and not just numbers."""
    if _TFRECORD.search(path.name):
        return "tfrecord"
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
            head = file.read(_HEAD_BYTES)
    except (OSError, EOFError, zlib.error):
        return suffix_format(path)  # whose reader will say what is wrong
    # Any encoding will do here, so that its reader can name the file and say which to use.
    text = head.replace(b"\0", b"").decode(errors="ignore").lstrip("\ufeff").lstrip()
    if not text:
        return _BLANK
    match _suffix(path.name):
        case ".xml":
            root = _XML_ROOT.search(re.sub(r"<!--.*?(-->|$)", "", text, flags=re.DOTALL))
            return {"annotation": "voc", "annotations": "cvat"}.get(root[1], "") if root else ""
        case ".json":
            if re.search(r'"(shapes"\s*:\s*\[|imagePath"|imageData")', text):
                return "labelme"
            lists = r'"(images|annotations)"\s*:\s*\[\s*([{\]]|$)'
            long_categories = len(head) == _HEAD_BYTES and '"categories"' in text
            return "coco" if text[0] == "{" and (re.search(lists, text) or long_categories) else ""
        case ".txt":
            row = text.splitlines()[0]
            if (_GOOD_ROW if strict else _ROW_OF_NUMBERS).match(row):
                return "yolo"
            return "kitti" if kitti.parse_row(row) else ""
        case _:
            return "csv" if csv_table.find_header(text + "\n") else ""


def _each_once(tree: Tree, paths: list[Path]) -> list[Path]:
    """Of the paths to one file, `train` wins over `latest`, and then the one that is no link."""

    @cache
    def in_split(folder: Path) -> bool:
        return any(map(plain_split, tree.parts(folder)))

    def rank(path: Path) -> tuple[bool, bool]:
        is_link = path.is_symlink()
        return not (in_split(path.parent) or plain_split(stem(path.name))), is_link

    return sorted(without_aliases(sorted(paths, key=rank)), key=lambda path: path.parts)
