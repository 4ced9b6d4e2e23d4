"""The one record type, and the cleaning that every reader's boxes go through."""

import hashlib
import logging
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tf_anchors.data.images import Embedded, load_image, same_shape
from tf_anchors.data.names import class_key, labels_in

_log = logging.getLogger(__name__)


class Record(NamedTuple):
    """One image and its objects."""

    name: str
    """Where the annotations came from, for messages and reports."""
    image: Path | Embedded | np.ndarray | None
    """Where the image is, or its pixels. None if it was not found."""
    size: tuple[float, float] | None
    """The (height, width) that the annotations state, if they do."""
    boxes: np.ndarray
    """`[M, 4]` float32, normalised, inside the image, and each with an area."""
    labels: np.ndarray
    """`[M]` int32, from 1."""
    difficult: np.ndarray
    """`[M]` bool: VOC's flag. Such objects are trained on, and do not count in VOC AP."""
    crowd: np.ndarray
    """`[M]` bool: COCO's `iscrowd`. Such regions are ignored in training and evaluation."""

    @property
    def key(self) -> str:
        """Which image this is: the same for every path and every annotation that leads to it."""
        if isinstance(self.image, Embedded):
            return f"{os.path.realpath(self.image.path)}@{self.image.start}"
        if self.image is None or isinstance(self.image, np.ndarray):
            return self.name
        return os.path.realpath(self.image)

    def checksum(self) -> str:
        """A digest of the image as it is stored, without decoding it. Empty if it is missing."""
        if self.image is None:
            return ""
        if isinstance(self.image, np.ndarray):
            return hashlib.sha256(self.image.tobytes()).hexdigest()
        source = self.image if isinstance(self.image, Embedded) else Path(self.image)
        return hashlib.sha256(source.read_bytes()).hexdigest()

    def pixel_boxes(self, size: tuple[float, ...]) -> np.ndarray:
        """`[M, 4]` float64, rounded to a thousandth of a pixel, which undoes float32's error."""
        return (self.boxes * np.tile(np.array(size, float), 2)).round(3)

    def load(self) -> np.ndarray:
        """The uint8 `[H, W, 3]` pixels that the boxes refer to."""
        if self.image is None:
            raise ValueError(f"{self.name}: its image is missing. Put it beside the annotations.")
        if isinstance(self.image, np.ndarray):
            return self.image
        pixels = load_image(self.image, self.size)
        if self.size and not same_shape(self.size, pixels.shape):
            raise ValueError(
                f"{self.name}: states a size of {self.size[1]:g} x {self.size[0]:g}, but "
                f"{self.image} is {pixels.shape[1]} x {pixels.shape[0]}. Fix the size or the image."
            )
        return pixels


@dataclass(frozen=True)
class Dataset:
    """Labelled images. Pixels stay on disk until `Record.load`."""

    records: Sequence[Record]
    class_names: Sequence[str]
    """The names of labels 1, 2, and so on."""
    dropped: int = 0
    """How many boxes were left out for having no area."""
    split: str | None = None
    """The split that was read. None for data without splits, or for all of them together."""

    def with_classes(self, names: Sequence[str]) -> "Dataset":
        """Renumbers the labels to follow `names`, and leaves out objects of other classes."""
        if list(names) == list(self.class_names):
            return self
        table = np.array([0, *labels_in(names, self.class_names)], np.int32)
        unknown = [name for label, name in enumerate(self.class_names, 1) if not table[label]]
        if len(unknown) == len(self.class_names) > 0:
            raise ValueError(
                f"The data's classes {unknown} and the model's {list(names)} have no name in "
                "common. Rename them in the data, or convert the model with --class-names."
            )
        if unknown:
            _log.warning("Leaving out classes that the model does not have: %s", unknown)

        def renumber(record: Record) -> Record:
            labels = table[record.labels]
            fields = record.boxes, labels, record.difficult, record.crowd
            return Record(*record[:3], *(field[labels > 0] for field in fields))

        return replace(self, records=list(map(renumber, self.records)), class_names=list(names))

    def check_images(self) -> None:
        """Decodes every image, and raises a ValueError that names the broken ones."""

        def fault(record: Record) -> str:
            try:
                record.load()
            except ValueError as error:
                return str(error)
            return ""

        with ThreadPoolExecutor(4) as pool:
            faults = [message for message in pool.map(fault, self.records) if message]
        if faults:
            more = [f"... and {len(faults) - 10} more."] if len(faults) > 10 else []
            raise ValueError("\n".join(faults[:10] + more))


class RawObject(NamedTuple):
    """An object as a file gives it."""

    class_name: str
    box: tuple[float, float, float, float]  # ymin, xmin, ymax, xmax
    difficult: bool = False
    crowd: bool = False


class RawImage(NamedTuple):
    """An image as a reader yields it. The first three fields are those of `Record`."""

    name: str
    image: Path | Embedded | np.ndarray | None
    size: tuple[float, float] | None
    objects: list[RawObject]
    unit: tuple[float, float] = (1, 1)  # what the boxes must be divided by


def collect(images: Iterable[RawImage], class_names: Iterable[str] = ()) -> Dataset:
    """Checks, normalises and clips all boxes. Classes not in `class_names` follow, sorted."""
    images = list(images)
    objects = [x for image in images for x in image.objects]
    spelled = [*class_names, *sorted({x.class_name for x in objects}, key=class_key)]
    names = list(dict.fromkeys(map(class_key, spelled)))
    label_of = {name: label for label, name in enumerate(names, 1)}
    number = {name: label_of[class_key(name)] for name in spelled}
    owner = np.repeat(np.arange(len(images)), [len(image.objects) for image in images])
    units = np.tile(np.reshape([image.unit for image in images], (-1, 2)), 2)
    with np.errstate(all="ignore"):
        boxes = np.array([x.box for x in objects], float).reshape(-1, 4) / units[owner]

    sound = (boxes[:, 2:] >= boxes[:, :2]).all(axis=1) & (abs(boxes - 0.5) <= 1.5).all(axis=1)
    if not sound.all():
        first = int(sound.argmin())
        raise ValueError(
            _fault(images[owner[first]], first - int(owner.searchsorted(owner[first])))
        )
    boxes = boxes.clip(0, 1).astype(np.float32)
    kept = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    dropped = len(kept) - int(kept.sum())
    if dropped:
        example = images[owner[kept.argmin()]].name
        noun = "box" if dropped == 1 else "boxes"
        _log.warning("Dropped %d %s with no area, the first in %s.", dropped, noun, example)

    columns = (
        boxes[kept],
        np.array([number[x.class_name] for x in objects], np.int32)[kept],
        np.array([x.difficult for x in objects], bool)[kept],
        np.array([x.crowd for x in objects], bool)[kept],
    )
    ends = owner[kept].searchsorted(np.arange(len(images) + 1)).tolist()
    records = [
        Record(*image[:3], *(column[start:end] for column in columns))
        for image, start, end in zip(images, ends, ends[1:], strict=False)
    ]
    return Dataset(records, names, dropped)


def _fault(image: RawImage, index: int) -> str:
    ymin, xmin, ymax, xmax = image.objects[index].box
    if xmax < xmin:
        cause = f"xmax ({xmax:g}) is less than xmin ({xmin:g})"
    elif ymax < ymin:
        cause = f"ymax ({ymax:g}) is less than ymin ({ymin:g})"
    else:
        cause = (
            f"x {xmin:g} to {xmax:g}, y {ymin:g} to {ymax:g} is far outside an image that "
            f"measures {image.unit[1]:g} x {image.unit[0]:g} in these units"
        )
    return f"{image.name}, object {index + 1}: {cause}. Fix the box or remove it."
