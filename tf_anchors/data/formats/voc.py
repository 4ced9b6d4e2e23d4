"""Pascal VOC: one XML file per image."""

from pathlib import Path
from xml.etree.ElementTree import Element

from tf_anchors.data.cleaning import RawObject
from tf_anchors.data.formats.parsing import Contents, Entry, number, parse_xml, stated_size

VOC_CLASSES = [
    *("aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow"),
    *("diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa"),
    *("train", "tvmonitor"),
]


def read_voc(path: Path) -> Contents:
    """Reads one image's objects, without their parts."""
    root = parse_xml(path, "annotation")
    size = stated_size(_text(root.find("size"), "height"), _text(root.find("size"), "width"), path)
    objects = [_object(x, f"{path}, object {k}") for k, x in enumerate(root.findall("object"), 1)]
    return Contents([Entry(str(path), _text(root, "filename"), size, objects)])


def _object(element: Element, source: str) -> RawObject:
    name, box = _text(element, "name"), element.find("bndbox")
    if not name or box is None:
        raise ValueError(f"{source}: it needs a <name> and a <bndbox>.")
    ymin, xmin, ymax, xmax = (
        number(_text(box, tag), f"<{tag}>", source) for tag in ("ymin", "xmin", "ymax", "xmax")
    )
    difficult = _text(element, "difficult").lower() in ("1", "1.0", "true")
    return RawObject(name, (ymin, xmin, ymax, xmax), difficult)


def _text(parent: Element | None, tag: str) -> str:
    return "" if parent is None else parent.findtext(tag, "").strip()
