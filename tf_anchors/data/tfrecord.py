"""TFRecords in the schemas of SSD-TensorFlow and of the Object Detection API."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tf_anchors.data.folders import Folder
from tf_anchors.data.images import Embedded
from tf_anchors.data.records import Dataset, RawImage, RawObject, collect
from tf_anchors.files import read_text

_NAME = re.compile(r"\.(tf)?records?(-\d+-of-\d+)?$", re.IGNORECASE)
_HEADER, _FOOTER = 12, 4  # bytes around each record


def record_files(folder: Folder) -> list[Path]:
    """The TFRecord files, sharded or not."""
    return [path for path in folder.files if _NAME.search(path.name)]


def read_tfrecords(folder: Folder, split: str | None) -> Dataset:
    """Reads the split's annotations, and notes where in the files the images lie."""
    names = _label_map(folder)
    paths = folder.in_split(record_files(folder), split, by_name=True)
    images = [image for path in paths for image in _images(path, names)]
    return collect(images, [names[number] for number in sorted(names)])


def _label_map(folder: Folder) -> dict[int, str]:
    names = {}
    for path in folder.root.glob("*.pbtxt"):
        for item in re.findall(r"\bitem\s*:?\s*\{([^{}]*)", read_text(path)):
            number = re.search(r"\bid\s*:\s*(\d{1,18})", item)
            texts = {
                key: text for key, _, text in re.findall(r"(\w*name)\s*:\s*(['\"])(.*?)\2", item)
            }
            if number and (name := texts.get("display_name") or texts.get("name")):
                names[int(number[1])] = name
    return names


def _images(path: Path, names: dict[int, str]) -> Iterator[RawImage]:
    import tensorflow as tf
    from google.protobuf.message import DecodeError

    start, number = _HEADER, 1
    try:
        for data in tf.data.TFRecordDataset(str(path)).as_numpy_iterator():
            features = tf.train.Example.FromString(data).features.feature
            encoded = b"".join(_values(features, "image/encoded"))
            image = Embedded(path, start + data.find(encoded), len(encoded)) if encoded else None
            sides = _values(features, "image/height") + _values(features, "image/width")
            size = (sides[0], sides[1]) if len(sides) == 2 and min(sides) > 0 else None
            yield RawImage(f"{path}, record {number}", image, size, _objects(features, names))
            start, number = start + len(data) + _FOOTER + _HEADER, number + 1
    except tf.errors.OpError:
        raise ValueError(f"{path}, record {number}: damaged, cut short or compressed.") from None
    except (DecodeError, TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"{path}, record {number}: {error}.") from None


def _values(features: Any, *keys: str) -> list[Any]:
    """The first of these features that holds anything."""
    kinds = ((features[key], features[key].WhichOneof("kind")) for key in keys)
    return next(filter(None, (list(getattr(x, kind).value) for x, kind in kinds if kind)), [])


def _objects(features: Any, names: dict[int, str]) -> list[RawObject]:
    """Adds the classes that it meets to `names`."""

    def column(*keys: str) -> list[Any]:
        return _values(features, *(f"image/object/{key}" for key in keys))

    if not any(key.startswith("image/") for key in features):
        raise ValueError("it has no image/* features, so it is in neither known schema")
    sides = [column(f"bbox/{side}") for side in ("ymin", "xmin", "ymax", "xmax")]
    count = len(sides[0])
    numbers, texts = column("bbox/label", "class/label"), column("bbox/label_text", "class/text")
    flags = column("bbox/difficult", "difficult") or [0] * count, column("is_crowd") or [0] * count
    lengths = {len(x) for x in (*sides, *flags, numbers or texts, texts or numbers)}
    if len(lengths) > 1:
        raise ValueError("its lists of coordinates, labels and flags differ in length")
    classes = [text.decode().strip() for text in texts] or [""] * count
    for k, number in enumerate(numbers):
        names[number] = classes[k] = classes[k] or names.get(number, str(number))
    return [
        RawObject(name, tuple(box), bool(difficult), bool(crowd))
        for name, difficult, crowd, *box in zip(classes, *flags, *sides, strict=True)
    ]
