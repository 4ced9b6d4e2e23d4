"""LabelMe: one JSON file per image, of shapes in pixels."""

import math
import re
from pathlib import Path
from typing import Any

from tf_anchors.data.cleaning import RawObject
from tf_anchors.data.formats.parsing import (
    MAX_TABLE_BYTES,
    Contents,
    Entry,
    bounds,
    parse_json,
    stated_size,
)
from tf_anchors.data.images import Embedded
from tf_anchors.files import read_bytes

_IMAGE_DATA = re.compile(rb'"imageData"\s*:\s*"([^"]+)"')
_WITHOUT_AREA = ("point", "points", "line", "linestrip")


def read_labelme(path: Path) -> Contents:
    """Reads the box around each shape that has an area. A group's polygons are one object."""
    data = read_bytes(path, MAX_TABLE_BYTES)  # it may hold the whole image
    content = parse_json(data, path)
    shape: Any = "the file"
    try:
        points: dict[tuple[str, Any], list[tuple[float, float]]] = {}
        for index, shape in enumerate(content["shapes"]):
            kind = str(shape.get("shape_type") or "polygon").strip().lower()
            if kind in _WITHOUT_AREA:
                continue
            name, group = str(shape["label"] or "").strip(), shape.get("group_id")
            if not name:
                raise ValueError("the label is empty")
            owner = ("group", group) if kind == "polygon" and group is not None else index
            points.setdefault((name, owner), []).extend(_outline(kind, shape["points"]))
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ValueError(f"{path}: in {str(shape)[:200]}, {cause}.") from None

    objects = [RawObject(name, bounds(*zip(*x, strict=True))) for (name, _), x in points.items()]
    size = stated_size(content.get("imageHeight"), content.get("imageWidth"), path)
    found = _IMAGE_DATA.search(data)
    embedded = Embedded(path, found.start(1), len(found[1]), base64=True) if found else None
    file_name = str(content.get("imagePath") or "").strip()
    return Contents([Entry(str(path), file_name, size, objects, embedded=embedded)])


def _outline(kind: str, listed: Any) -> list[tuple[float, float]]:
    points = [(float(x), float(y)) for x, y in listed]
    if len(points) < 2 or not all(math.isfinite(x + y) for x, y in points):
        raise ValueError("it needs two or more points")
    if kind != "circle":
        return points
    (x, y), radius = points[0], math.dist(*points[:2])  # its centre, and a point on its rim
    return [(x - radius, y - radius), (x + radius, y + radius)]
