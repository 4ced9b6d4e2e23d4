"""Reads a data set in whichever format it is."""

import logging
from contextlib import suppress
from dataclasses import replace

from tf_anchors.data import coco, tfrecord, voc, yolo
from tf_anchors.data.folders import Folder, NoSuchSplit
from tf_anchors.data.records import Dataset
from tf_anchors.files import PathLike, local_path

_log = logging.getLogger(__name__)


def read_dataset(path: PathLike, split: str | None = None) -> Dataset:
    """Reads TFRecords, Pascal VOC, COCO or YOLO annotations: the first of those that it finds.

    Args:
        path: The data set's folder, or one annotation file.
        split: Such as `"train"`: a list in `ImageSets`, or a word in a folder's or file's name.
            None takes everything.

    Raises:
        ValueError: Names a broken file, and the cause.
    """
    data = _read(path, split)
    _log.info("Read %s: %s.", path, _summary(data))
    return data


def read_splits(
    path: PathLike, split: str | None = None, val_split: str | None = None
) -> tuple[Dataset, Dataset | None]:
    """Reads the training images, and the validation images if there are any."""
    train = _read(path, split) if split else _first(path, "train", "trainval") or _read(path, None)
    val = _read(path, val_split) if val_split else _first(path, "val")
    if val:
        trained = {record.key for record in train.records}
        records = [record for record in val.records if record.key not in trained]
        val = replace(val, records=records) if records else None
    _log.info("Read %s: %s.", path, "; ".join(_summary(x) for x in (train, val) if x))
    return train, val


def read_for_evaluation(path: PathLike, split: str | None = None) -> Dataset:
    """Reads `split`. By default that is test, else val, else all of data that has no splits."""
    data = _read(path, split) if split else _first(path, "test", "val") or _read(path, None)
    _log.info("Read %s: %s.", path, _summary(data))
    return data


def _summary(data: Dataset) -> str:
    objects = sum(len(record.labels) for record in data.records)
    return f"{data.split or 'all'}, {len(data.records)} images with {objects} objects"


def _first(path: PathLike, *splits: str) -> Dataset | None:
    for split in splits:
        with suppress(NoSuchSplit):
            return _read(path, split)
    return None


def _read(path: PathLike, split: str | None) -> Dataset:
    folder = Folder(local_path(path))
    readers = (
        (tfrecord.record_files(folder), tfrecord.read_tfrecords),
        (folder.ending(".xml"), voc.read_voc),
        (folder.ending(*coco.SUFFIXES), coco.read_coco),
        (folder.ending(".txt"), yolo.read_yolo),
    )
    failure = ValueError(f"{path} holds no Pascal VOC, COCO, YOLO or TFRecord annotations.")
    for files, read in readers:
        try:
            if files and (dataset := read(folder, split)) and dataset.records:
                return replace(dataset, split=split)
        except NoSuchSplit as error:
            if read is not coco.read_coco:  # any kind of data set may hold a stray JSON file
                raise
            failure = error
    raise failure
