"""What every reader returns, and the parsing that several share."""

import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from tf_anchors.data.cleaning import RawObject
from tf_anchors.data.images import Embedded
from tf_anchors.files import MAX_FILE_BYTES, read_bytes

MAX_TABLE_BYTES = 2**30
"""For a file that annotates many images: twice the size of COCO's own training annotations."""

_XML_DECLARATION = re.compile(rb"<\?xml[^>]*encoding=[\"']([\w.-]+)[^>]*>")


class Entry(NamedTuple):
    """What a file says about one image."""

    source: str
    """The place in the file, for messages."""
    file_name: str
    """The image's name or path, if the file gives one."""
    size: tuple[float, float] | None
    objects: list[RawObject]
    normalised: bool = False
    """Whether boxes are fractions of the image, and not pixels."""
    embedded: Embedded | None = None
    subset: str = ""
    """The image's split, if the file gives one."""


class Contents(NamedTuple):
    """One file's images, and the classes that it declares."""

    entries: list[Entry]
    class_names: Sequence[str] = ()


class _NoDoctype(ElementTree.TreeBuilder):
    """Entities, with which a small file can expand without end, are declared in a DOCTYPE."""

    def doctype(self, *_: object) -> None:
        raise ValueError("a DOCTYPE is not allowed")


def parse_xml(path: Path, root_tag: str, limit: int = MAX_FILE_BYTES) -> ElementTree.Element:
    """The root of an XML file, in UTF-8 or the encoding that the file declares."""
    data = read_bytes(path, limit).lstrip()
    try:
        # The parser itself knows no multi-byte encoding, such as GB2312 or Shift JIS.
        declared = _XML_DECLARATION.match(data)
        text = data[declared.end() :].decode(declared[1].decode()) if declared else data
        root = ElementTree.fromstring(text, ElementTree.XMLParser(target=_NoDoctype()))
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise ValueError(f"{path}: not well-formed UTF-8 XML ({error}).") from None
    if root.tag != root_tag:
        raise ValueError(f"{path}: its root is <{root.tag}>, not <{root_tag}>.")
    return root


def parse_json(data: bytes, path: Path, hook: Callable[[Any], Any] | None = None) -> Any:
    """The value in the JSON file `path`, given its bytes."""
    try:
        return json.loads(data, object_hook=hook)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: not valid UTF-8 JSON ({error}).") from None


def number(value: Any, what: str, source: object) -> float:
    """`value` as a float, or an error that says `what` it is and where."""
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"{source}: {what} must be a number, not {value!r:.40}.") from None


def stated_size(height: Any, width: Any, source: object) -> tuple[float, float] | None:
    """The (height, width), or None where a tool left it out or wrote 0."""
    size = number(height or 0, "the height", source), number(width or 0, "the width", source)
    return size if all(0 < side < 1e9 for side in size) else None


def bounds(xs: Sequence[float], ys: Sequence[float]) -> tuple[float, float, float, float]:
    """The box around some points."""
    return min(ys), min(xs), max(ys), max(xs)
