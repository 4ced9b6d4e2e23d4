"""The checks and the cleaning that every reader's boxes go through."""

import logging
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tf_anchors.data.images import Embedded
from tf_anchors.data.names import class_key, merge_spellings
from tf_anchors.data.records import IGNORED, Dataset, Record

_log = logging.getLogger(__name__)

IGNORE_REGION = "__ignore__"
"""The name of a region in which no class counts. LabelMe spells it so."""
_BACKGROUND = ("_background_", "__background__")


class RawObject(NamedTuple):
    """An object as a file gives it."""

    class_name: str
    box: tuple[float, float, float, float]  # ymin, xmin, ymax, xmax
    difficult: bool = False
    crowd: bool = False
    area: float | None = None


class RawImage(NamedTuple):
    """An image with its objects, unchecked. The first three fields are those of `Record`."""

    name: str
    image: Path | Embedded | np.ndarray | None
    size: tuple[float, float] | None
    objects: list[RawObject]
    unit: tuple[float, float] = (1, 1)  # what the boxes must be divided by


def collect(
    images: Iterable[RawImage], class_names: Iterable[str] = (), distinct: Collection[str] = ()
) -> Dataset:
    """Checks, normalises and clips all boxes, and numbers their classes.

    Args:
        images: They become the records, in order.
        class_names: The declared classes. Any others follow, sorted.
        distinct: More names that are classes of their own, should they occur.
    """
    images = list(images)
    counts = Counter(x.class_name for image in images for x in image.objects)
    names, label_of = _classes(list(class_names), counts, distinct)
    objects = [x for image in images for x in image.objects]
    owner = np.repeat(np.arange(len(images)), [len(image.objects) for image in images])
    boxes = _normalised(images, objects, owner)
    has_area = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    dropped = len(objects) - int(has_area.sum())
    if dropped:
        example = images[owner[has_area.argmin()]].name
        noun = "box" if dropped == 1 else "boxes"
        _log.warning("Dropped %d %s with no area, the first in %s.", dropped, noun, example)

    labels = np.array([label_of.get(x.class_name, 0) for x in objects], np.int32)
    difficult = np.array([x.difficult for x in objects], bool)
    crowd = np.array([x.crowd for x in objects], bool) | (labels == IGNORED)
    kept = has_area & (labels != 0)
    columns = [column[kept] for column in (boxes, labels, difficult, crowd)]
    if any(x.area is not None for x in objects):
        of_boxes = [(x.box[2] - x.box[0]) * (x.box[3] - x.box[1]) for x in objects]
        stated = np.array([x.area for x in objects], float)  # NaN for None
        columns.append(np.where(stated > 0, stated, of_boxes)[kept])
    ends = owner[kept].searchsorted(np.arange(len(images) + 1)).tolist()
    records = [
        Record(*image[:3], *(column[start:end] for column in columns))
        for image, start, end in zip(images, ends, ends[1:], strict=False)
    ]
    return Dataset(records, names, dropped)


def _classes(
    declared: list[str], counts: Counter[str], distinct: Collection[str]
) -> tuple[list[str], dict[str, int]]:
    """The class names, and the label for each spelling. Background has none."""

    def is_class(name: str) -> bool:
        unused_background = name.lower() == "background" and not counts[name]
        return name.lower() not in (IGNORE_REGION, *_BACKGROUND) and not unused_background

    listed = [class_key(name) for name in declared if is_class(name)]
    used = {name: count for name, count in counts.items() if is_class(name)}
    meant = merge_spellings(used, {*listed, *map(class_key, distinct)})
    names = list(dict.fromkeys([*listed, *sorted(meant.values(), key=_numbers_in_order)]))
    label_of = {name: label for label, name in enumerate(names, 1)}
    labels = {spelling: label_of[name] for spelling, name in meant.items()}
    return names, labels | {IGNORE_REGION: IGNORED}


def _numbers_in_order(name: str) -> tuple[int, str]:
    """Sorts "2" before "10", and other names after them."""
    return len(name) if name.isdecimal() else 2**31, name


def _normalised(images: list[RawImage], objects: list[RawObject], owner: np.ndarray) -> np.ndarray:
    """`[M, 4]` float32, clipped. Raises at the first box that cannot be what was meant."""
    given = np.array([x.box for x in objects], float).reshape(-1, 4)
    units = np.tile(np.reshape([image.unit for image in images], (-1, 2)), 2)[owner]
    with np.errstate(all="ignore"):
        boxes = given / units
        sound = (boxes[:, 2:] >= boxes[:, :2]).all(axis=1) & (abs(boxes - 0.5) <= 1.5).all(axis=1)
        # Nobody draws a box within an image's first pixel, so such corners are fractions.
        tiny = (given < 1.5).all(axis=1) & (given[:, 2:] > given[:, :2].clip(0)).all(axis=1)
        sound &= ~(tiny & (given % 1 != 0).any(axis=1) & (units > 4).all(axis=1))
    if not sound.all():
        first = int(sound.argmin())
        image, index = images[owner[first]], first - int(owner.searchsorted(owner[first]))
        raise ValueError(f"{image.name}, object {index + 1}: {_fault(image, index)}.")
    return boxes.clip(0, 1).astype(np.float32)


def _fault(image: RawImage, index: int) -> str:
    ymin, xmin, ymax, xmax = box = image.objects[index].box
    extent = f"x {xmin:g} to {xmax:g}, y {ymin:g} to {ymax:g}"
    measures = f"{image.unit[1]:g} x {image.unit[0]:g}"
    if xmax < xmin:
        cause = f"xmax ({xmax:g}) is less than xmin ({xmin:g})"
    elif ymax < ymin:
        cause = f"ymax ({ymax:g}) is less than ymin ({ymin:g})"
    elif min(image.unit) > 1 and all(abs(side) < 1.5 for side in box):
        return f"{extent} is normalised, but this format counts pixels. Multiply by {measures}"
    else:
        cause = f"{extent} is far outside an image that measures {measures} in these units"
    return f"{cause}. Fix the box or remove it"
