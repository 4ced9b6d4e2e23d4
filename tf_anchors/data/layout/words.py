"""What the names of files and folders say.

A name is a sequence of words. Some give only a role: `labels/train` and `images/train` are one
*place*, `("train",)`, and so are `train_labels` and `TrainingSet`.
"""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from typing import TypeAlias

from tf_anchors.data.images import IMAGE_SUFFIXES

Place: TypeAlias = tuple[str, ...]

SPLITS = ("train", "trainval", "val", "test")
ANNOTATION_WORDS = {
    *("annotation", "annotations", "annot", "annots", "anno", "annos", "ann", "anns"),
    *("label", "labels", "xml", "xmls", "txt", "json", "jsons", "csv"),
}
IMAGE_WORDS = {"image", "images", "img", "imgs", "jpeg", "jpegimages", "jpg", "png", "obj"}

_OTHER_ROLES = {
    *("data", "dataset", "set", "all", "instances", "split", "autosplit", "list"),
    *("coco", "voc", "yolo"),
}
_ROLES = ANNOTATION_WORDS | IMAGE_WORDS | _OTHER_ROLES
_BACKUP_WORDS = {"old", "backup", "bak", "copy", "orig", "unused"}
_SYNONYMS = {
    **dict.fromkeys(("training", "trainset"), "train"),
    **dict.fromkeys(("valid", "validation", "valset", "dev", "eval", "evaluation"), "val"),
    **dict.fromkeys(("testing", "testset"), "test"),
}
_WORD = re.compile(r"[A-Z]+(?![^\W\dA-Z_])|[A-Z]?[^\W\dA-Z_]+|\d+")  # JPEG|Images, train|2017


@lru_cache(maxsize=4096)
def words(name: str) -> tuple[str, ...]:
    """The words in lower case, with one spelling for each split.

    >>> words("instances_Validation2017"), words("TrainVal"), words("test-dev")
    (('instances', 'val', '2017'), ('trainval',), ('test',))
    """
    found = [x.lower() for x in _WORD.findall(unicodedata.normalize("NFC", name))]
    text = " ".join(_SYNONYMS.get(word, word) for word in found)
    text = re.sub(r"\btest val\b", "test", text) if "dev" in found else text  # COCO's test-dev
    return tuple(re.sub(r"\btrain val\b", "trainval", text).split())


def own_words(name: str) -> list[str]:
    """The words that give more than a role."""
    return [word for word in words(name) if word not in _ROLES]


def place(names: Iterable[str]) -> Place:
    """The place that a path's parts lead to.

    >>> place(["VOC2007", "JPEGImages"]), place(["labels", "valid"])
    (('2007',), ('val',))
    """
    return tuple(filter(None, (" ".join(own_words(name)) for name in names)))


def plain_split(name: str) -> str | None:
    """The split that a name stands for by itself, with at most a role and a number.

    >>> plain_split("instances_train2017"), plain_split("not_for_training")
    ('train', None)
    """
    rest = [word for word in own_words(name) if not word.isdecimal()]
    return rest[0] if len(rest) == 1 and rest[0] in SPLITS else None


def has_role(name: str, role: set[str]) -> bool:
    """Whether a name is that of a folder of annotations or of images, such as `label_2`."""
    rest = [word for word in own_words(name) if not word.isdecimal() and word not in SPLITS]
    return not rest and not role.isdisjoint(words(name))


def is_backup(names: Iterable[str]) -> bool:
    """Whether a part of a path is named like `old` or `train (copy)`."""
    return any(not _BACKUP_WORDS.isdisjoint(words(name)) for name in names)


def split_path(text: str) -> tuple[tuple[str, ...], str]:
    """The folders and the file name in a path that any system wrote."""
    *folders, name = text.replace("\\", "/").split("/")
    return tuple(x for x in folders if x not in ("", ".")), name


def stem(name: str) -> str:
    """An annotation file's name without its suffix, which may be `.json.gz` or `.record-0-of-9`."""
    return name.removesuffix(".gz").rpartition(".")[0]


def image_key(name: str) -> str:
    """A file's name without an image suffix, and with one form of each accent."""
    name = unicodedata.normalize("NFC", name)
    stem, dot, suffix = name.rpartition(".")
    return stem if dot + suffix.lower() in IMAGE_SUFFIXES else name
