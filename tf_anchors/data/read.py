"""Reads a data set in whichever format it is."""

from pathlib import Path

from tf_anchors.data import coco, tfrecord, voc, yolo
from tf_anchors.data.folders import Folder, NoSuchSplit
from tf_anchors.data.records import Dataset
from tf_anchors.files import PathLike


def read_dataset(path: PathLike, split: str | None = None) -> Dataset:
    """Reads TFRecords, Pascal VOC, COCO or YOLO annotations: the first of those that it finds.

    Args:
        path: The data set's folder, or one annotation file.
        split: Such as `"train"`: a list in `ImageSets`, or a word in a folder's or file's name.
            None takes everything.

    Raises:
        ValueError: Names a broken file, and the cause.
    """
    folder = Folder(Path(path))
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
                return dataset
        except NoSuchSplit as error:
            if read is not coco.read_coco:  # any kind of data set may hold a stray JSON file
                raise
            failure = error
    raise failure
