"""Reads a data set as it is declared, in whichever format it is."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tf_anchors.data.cleaning import RawImage, collect
from tf_anchors.data.layout.resolve import Layout, resolve
from tf_anchors.data.layout.sniffing import FORMATS
from tf_anchors.data.layout.source import Item
from tf_anchors.data.layout.split_lists import Split
from tf_anchors.data.layout.words import is_backup
from tf_anchors.data.names import loose_key
from tf_anchors.data.overlap import apart_from
from tf_anchors.data.records import Dataset
from tf_anchors.files import PathLike

_log = logging.getLogger(__name__)
_HELD_OUT = ("val", "test")


class _Part(NamedTuple):
    """A split that has been read, and not yet cleaned."""

    split: str | None
    images: list[RawImage]
    class_names: list[str]


def read_dataset(path: PathLike, split: str | None = None, *, format: str | None = None) -> Dataset:
    """Reads Pascal VOC, COCO, YOLO, TFRecord, CSV, LabelMe, KITTI or CVAT annotations.

    Args:
        path: The data set's folder, its `data.yaml` or `.data` file, or one annotation file.
        split: Such as `"train"`, or the name of a list, a folder or a file. None takes everything.
        format: Such as `"voc"`, for a folder with two formats that disagree.

    Raises:
        ValueError: Names a broken file and the cause, or two readings and how to choose.
    """
    layout = resolve(path, format)
    return _only(layout, _asked_for(layout, split) if split else _everything(layout))


def read_splits(
    path: PathLike,
    split: str | None = None,
    val_split: str | None = None,
    *,
    format: str | None = None,
) -> tuple[Dataset, Dataset | None]:
    """Reads the training and the validation images, which share their classes and no image.

    Args:
        path: See `read_dataset`.
        split: By default train, else trainval, else all that is not held out as val or test.
        val_split: By default val, if there is one.
        format: See `read_dataset`.
    """
    layout = resolve(path, format)
    standard = {} if split and val_split else layout.splits.standard
    if val_split:
        held_out = [_asked_for(layout, val_split)]
    else:
        declared = "val" in standard and (standard["val"].items or standard["val"].fault)
        held_out = [_standard(layout, "val")] if declared else []
    if split:
        training = _asked_for(layout, split)
    elif usual := [name for name in ("train", "trainval") if name in standard]:
        training = _standard(layout, usual[0])
    else:
        training = _not_held_out(layout, val_split)
    train, *held = _cleaned(layout, [training, *held_out])
    if not held:
        _report(layout, train)
        return train, None
    val = replace(held[0], records=apart_from(held[0].records, train.records))
    _report(layout, train, *[val] * bool(val.records))
    if shared := len(held[0].records) - len(val.records):
        _log.warning(
            "Leaving %d of the %d %s images out of validation: they are in the training split too.",
            *(shared, len(held[0].records), val.split),
        )
    return train, val if val.records else None


def read_for_evaluation(
    path: PathLike, split: str | None = None, *, format: str | None = None
) -> Dataset:
    """As `read_dataset`, but by default test, else val, else what there is."""
    layout = resolve(path, format)
    if split:
        return _only(layout, _asked_for(layout, split))
    standard = layout.splits.standard
    if standard.keys().isdisjoint(_HELD_OUT):
        only = next(iter(standard), None)
        return _only(layout, _standard(layout, only) if only else _everything(layout))
    for name in ("test", "val"):
        if name in standard and (standard[name].items or name == "val"):
            part = _read(layout, name, standard[name])
            if any(image.objects for image in part.images):  # test sets often come without
                return _only(layout, part)
    raise ValueError(
        f"{path} has no test or val split with objects. Choose one with --split. {_hint(layout)}"
    )


def _everything(layout: Layout) -> _Part:
    items = layout.source.items
    # train_old.json beside train.json annotates the same images.
    current = [x for x in items if not is_backup([x.name])] if layout.source.is_table else items
    return _filled(layout, _read(layout, None, Split(current or items, "")))


def _asked_for(layout: Layout, name: str) -> _Part:
    split = layout.splits.find(name)
    if split is None:
        raise ValueError(f"{layout.tree.path} has no split named {name!r}. {_hint(layout)}")
    return _filled(layout, _read(layout, name, split), split.origin)


def _standard(layout: Layout, name: str) -> _Part:
    split = layout.splits.standard[name]
    return _filled(layout, _read(layout, name, split), split.origin)


def _not_held_out(layout: Layout, val_split: str | None) -> _Part:
    """What to train on where no split is named for that."""
    names = {x for x in _HELD_OUT if x in layout.splits.standard} | ({val_split} - {None})
    held = {name: layout.splits.find(name) for name in sorted(map(str, names))}
    items: set[Item] = {item for split in held.values() if split for item in split.items}
    if not items:
        return _everything(layout)
    rest = _read(layout, None, Split([x for x in layout.splits.items if x not in items], ""))
    # all.csv beside test.csv holds the test images too.
    held_images = layout.source.read(list(items))[0] if layout.source.is_table else []
    paths = {x.image for x in held_images if isinstance(x.image, Path)}
    images = [x for x in rest.images if not isinstance(x.image, Path) or x.image not in paths]
    if not images:
        raise ValueError(
            f"{layout.tree.path} has no training images: all are in {' or '.join(held)}. "
            "To train on those, name them with --split."
        )
    return rest._replace(split=f"all but {' and '.join(held)}", images=images)


def _read(layout: Layout, name: str | None, split: Split) -> _Part:
    if split.fault:
        raise ValueError(split.fault)
    images, class_names = layout.source.read(split.items)
    return _Part(name, _each_image_once(images), class_names)


def _filled(layout: Layout, part: _Part, origin: str = "") -> _Part:
    if not part.images:
        which = f"its {part.split} split" if part.split else "it"
        raise ValueError(f"{origin or layout.tree.path}: {which} is empty.")
    return part


def _each_image_once(images: Sequence[RawImage]) -> list[RawImage]:
    """Where files overlap, as trainval.json and train.json do, they must agree."""
    first: dict[object, RawImage] = {}
    for index, image in enumerate(images):
        # One file may list an image twice, under two ids. That is as declared.
        other = first.setdefault(image.image if isinstance(image.image, Path) else index, image)
        if other is image:
            continue
        if other.name == image.name:
            first[index] = image
        elif sorted(x[:2] for x in other.objects) != sorted(x[:2] for x in image.objects):
            raise ValueError(
                f"{other.name} and {image.name} give different objects for {image.image}. "
                "Remove one, or pass the file or folder to use."
            )
    return list(first.values())


def _cleaned(layout: Layout, parts: Sequence[_Part]) -> list[Dataset]:
    """Cleans the parts together, so that they share their classes and each warning comes once."""
    images = [image for part in parts for image in part.images]
    names = {x.class_name for image in images for x in image.objects}
    # A list that has both "Cat" and "cat" keeps them apart, also in a format that needs no list.
    alike = set(map(loose_key, names))
    distinct = layout.class_lists.all_names() if len(alike) < len(names) else ()
    whole = collect(images, [name for part in parts for name in part.class_names], distinct)
    found, start = [], 0
    for part in parts:
        records = whole.records[start : start + len(part.images)]
        dropped = sum(len(x.objects) for x in part.images) - sum(len(x.labels) for x in records)
        found.append(Dataset(records, whole.class_names, min(dropped, whole.dropped), part.split))
        start += len(records)
    return found


def _only(layout: Layout, part: _Part) -> Dataset:
    (data,) = _cleaned(layout, [part])
    _report(layout, data)
    return data


def _report(layout: Layout, *splits: Dataset) -> None:
    counts = [
        f"{data.split or 'all'}, {_count(len(data.records), 'image')} with "
        f"{_count(sum(len(x.labels) for x in data.records), 'object')}"
        for data in splits
    ]
    names = splits[0].class_names
    shown = ", ".join([*names[:6], *["..."] * (len(names) > 6)])
    classes = f"{_count(len(names), 'class')}{f' ({shown})' if names else ''}"
    format = FORMATS[layout.source.format]
    _log.info("Read %s as %s: %s; %s.", layout.tree.path, format, "; ".join(counts), classes)


def _count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"


def _hint(layout: Layout) -> str:
    names = ", ".join(layout.splits.standard)
    return f"It has {names}." if names else "Leave --split out to use all."
