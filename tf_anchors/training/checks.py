"""What training checks in the data before it starts."""

import logging
import math
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tf_anchors.data.records import Dataset, Record
from tf_anchors.models.detector import Detector

_SMALL_SIDE = 16  # px at the net's input: two cells of the usual finest level
_MANY = 0.25
_log = logging.getLogger(__name__)


def usable(data: Dataset, net: Detector) -> Dataset:
    """The data with the net's labels, once it is seen to have objects and sound images."""
    data = data.with_classes(net.class_names)
    if all(record.crowd.all() for record in data.records):
        raise ValueError("The data has no objects of the net's classes.")
    data.check_images()
    return data


def checksums(data: Dataset) -> dict[str, str]:
    """What shows whether the annotations or the images have changed."""
    boxes = 0
    for record in data.records:
        boxes = zlib.crc32(record.boxes.tobytes() + record.labels.tobytes(), boxes)
    with ThreadPoolExecutor(4) as pool:
        images = zlib.crc32("".join(pool.map(Record.checksum, data.records)).encode())
    return {
        "annotations": f"{len(data.records)} images, checksum {boxes:08x}",
        "images": f"checksum {images:08x}",
    }


def warn_of_small_objects(data: Dataset, img_shape: tuple[int, int]) -> None:
    """Suggests a larger input, if many objects shrink to a few pixels in this one."""
    boxes = np.concatenate([record.boxes[~record.crowd] for record in data.records])
    sides = np.sqrt(np.prod((boxes[:, 2:] - boxes[:, :2]) * img_shape, axis=1))
    share = np.mean(sides < _SMALL_SIDE)
    if share < _MANY:
        return
    stated = [record.size for record in data.records if record.size]
    photo = np.median(stated, axis=0) if stated else data.records[0].load().shape[:2]
    # The photos' own shape, large enough for most objects, and no larger than they are.
    area = np.prod(img_shape) * (_SMALL_SIDE / np.quantile(sides, _MANY / 2)) ** 2
    scale = min(1.0, math.sqrt(area / np.prod(photo)))
    height, width = (32 * math.ceil(side * scale / 32) for side in photo)
    if height * width > 1.2 * np.prod(img_shape):
        _log.warning(
            "%.0f%% of the objects are too small for an input of %dx%d: under %d px there. "
            "Try --size %dx%d.",
            *(100 * share, *img_shape, _SMALL_SIDE, height, width),
        )
