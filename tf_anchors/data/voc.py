"""Pascal VOC: one XML file per image."""

from pathlib import Path
from xml.etree import ElementTree

from tf_anchors.data.folders import Folder, stated_size
from tf_anchors.data.records import Dataset, RawImage, RawObject, collect
from tf_anchors.files import read_bytes

VOC_CLASSES = [
    *("aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow"),
    *("diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa"),
    *("train", "tvmonitor"),
]


class _NoDoctype(ElementTree.TreeBuilder):
    """Entities, with which a small file can expand without end, are declared in a DOCTYPE."""

    def doctype(self, *_: object) -> None:
        raise ValueError("a DOCTYPE is not allowed")


def read_voc(folder: Folder, split: str | None) -> Dataset:
    """Reads every XML file of the split."""
    paths = folder.in_split(folder.ending(".xml"), split, by_name=False)
    return collect(_image(folder, path) for path in paths)


def _image(folder: Folder, path: Path) -> RawImage:
    data = read_bytes(path).lstrip()
    try:
        root = ElementTree.fromstring(data, ElementTree.XMLParser(target=_NoDoctype()))
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise ValueError(f"{path}: not well-formed UTF-8 XML ({error}).") from None
    if root.tag != "annotation":
        raise ValueError(f"{path}: its root is <{root.tag}>, not Pascal VOC's <annotation>.")
    # Renaming a pair of files leaves <filename> stale, so the XML file's own name comes first.
    image = folder.image_for(path, path.stem, root.findtext("filename", "").strip())
    sides = (_number(root.find("size"), tag, path, default="0") for tag in ("height", "width"))
    size = stated_size(next(sides), next(sides), image, path)
    objects = [_object(x, f"{path}, object {k}") for k, x in enumerate(root.findall("object"), 1)]
    return RawImage(str(path), image, size, objects, unit=size)


def _object(element: ElementTree.Element, source: str) -> RawObject:
    name, box = element.findtext("name", "").strip(), element.find("bndbox")
    if not name or box is None:
        raise ValueError(f"{source}: it needs a <name> and a <bndbox>.")
    ymin, xmin, ymax, xmax = (_number(box, x, source) for x in ("ymin", "xmin", "ymax", "xmax"))
    difficult = element.findtext("difficult", "").strip().lower() in ("1", "1.0", "true")
    return RawObject(name, (ymin, xmin, ymax, xmax), difficult)


def _number(
    parent: ElementTree.Element | None, tag: str, source: object, default: str = ""
) -> float:
    text = "" if parent is None else parent.findtext(tag, "").strip()
    try:
        return float(text or default)
    except ValueError:
        raise ValueError(f"{source}: <{tag}> must be a number, not {text[:40]!r}.") from None
