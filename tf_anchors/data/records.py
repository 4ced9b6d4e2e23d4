"""The one record type, and a data set of them."""

import hashlib
import logging
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tf_anchors.data.images import Embedded, check_image, load_image, same_shape
from tf_anchors.data.names import labels_in

_log = logging.getLogger(__name__)

IGNORED = -1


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
    """`[M]` int32, from 1. A region in which no class counts is -1, and a `crowd`."""
    difficult: np.ndarray
    """`[M]` bool: VOC's flag. Such objects are trained on, and do not count in VOC AP."""
    crowd: np.ndarray
    """`[M]` bool: COCO's `iscrowd`. Such regions are ignored in training and evaluation."""
    areas: np.ndarray | None = None
    """`[M]` in square pixels of `size`, where the file states them. COCO's are those of masks."""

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
        if isinstance(self.image, np.ndarray):
            return self.image
        pixels = load_image(self._stored_image(), self.size)
        self._check_shape(pixels.shape)
        return pixels

    def check(self) -> None:
        """Raises whatever `load` would, in less time."""
        if not isinstance(self.image, np.ndarray):
            self._check_shape(check_image(self._stored_image(), self.size))

    def _stored_image(self) -> Path | Embedded:
        if self.image is None or isinstance(self.image, np.ndarray):
            raise ValueError(
                f"{self.name}: its image is missing. Add it, or remove the annotation."
            )
        return self.image

    def _check_shape(self, shape: tuple[int, ...]) -> None:
        if self.size and not same_shape(self.size, shape):
            raise ValueError(
                f"{self.name}: states a size of {self.size[1]:g} x {self.size[0]:g}, but "
                f"{self.image} is {shape[1]} x {shape[0]}. Fix the size or the image."
            )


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
            labels = np.where(record.labels == IGNORED, record.labels, table[record.labels])
            kept = labels != 0
            fields = record.boxes, labels, record.difficult, record.crowd
            areas = None if record.areas is None else record.areas[kept]
            return Record(*record[:3], *(field[kept] for field in fields))._replace(areas=areas)

        return replace(self, records=list(map(renumber, self.records)), class_names=list(names))

    def check_images(self) -> None:
        """Decodes every image, and raises a ValueError that names the broken ones."""

        def fault(record: Record) -> str:
            try:
                record.check()
            except ValueError as error:
                return str(error)
            return ""

        with ThreadPoolExecutor(4) as pool:
            faults = [message for message in pool.map(fault, self.records) if message]
        if faults:
            more = [f"... and {len(faults) - 10} more."] if len(faults) > 10 else []
            raise ValueError("\n".join(faults[:10] + more))
