"""TFRecords in the schemas of SSD-TensorFlow and of the Object Detection API."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tf_anchors.data.cleaning import RawObject
from tf_anchors.data.formats.parsing import Contents, Entry, stated_size
from tf_anchors.data.images import Embedded

_HEADER, _FOOTER = 12, 4  # bytes around each record


def read_tfrecord(path: Path, label_map: Mapping[int, str]) -> Contents:
    """Reads the annotations, and notes where in the file each image lies."""
    # The other formats are read without TensorFlow, which takes seconds to import.
    import tensorflow as tf
    from google.protobuf.message import DecodeError

    entries: list[Entry] = []
    names, start = dict(label_map), _HEADER
    try:
        for data in tf.data.TFRecordDataset(str(path)).as_numpy_iterator():
            features = tf.train.Example.FromString(data).features.feature
            encoded = b"".join(_values(features, "image/encoded"))
            image = Embedded(path, start + data.find(encoded), len(encoded)) if encoded else None
            file_name = b"".join(_values(features, "image/filename")).decode(errors="replace")
            height, width = (sum(_values(features, f"image/{x}")) for x in ("height", "width"))
            source = f"{path}, record {len(entries) + 1}"
            size, objects = stated_size(height, width, source), _objects(features, names)
            entries.append(Entry(source, file_name, size, objects, normalised=True, embedded=image))
            start += len(data) + _FOOTER + _HEADER
    except (tf.errors.OpError, DecodeError, TypeError, ValueError, AttributeError) as error:
        broken = isinstance(error, tf.errors.OpError)
        cause = "damaged, cut short or compressed" if broken else error
        raise ValueError(f"{path}, record {len(entries) + 1}: {cause}.") from None
    return Contents(entries, [names[label] for label in sorted(names)])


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
