"""CVAT's XML: one file for many images, or for the frames of a video."""

import math
from pathlib import Path
from xml.etree.ElementTree import Element

from tf_anchors.data.cleaning import RawObject
from tf_anchors.data.formats.parsing import (
    MAX_TABLE_BYTES,
    Contents,
    Entry,
    bounds,
    number,
    parse_xml,
    stated_size,
)

_WITH_AREA = ("box", "polygon", "ellipse", "mask")


def read_cvat(path: Path) -> Contents:
    """Reads the box around each shape that has an area."""
    root = parse_xml(path, "annotations", MAX_TABLE_BYTES)
    entries = [_image(element, path) for element in root.findall("image")] + _frames(root, path)
    labels = root.findall("meta/*/labels/label")
    # A label may be meant for tags or points alone, and a skeleton's joints are labels too.
    names = [
        label.findtext("name", "").strip()
        for label in labels
        if label.findtext("type", "any").strip() in ("any", "rectangle", "bbox", *_WITH_AREA)
    ]
    return Contents(entries, list(filter(None, names)))


def _image(image: Element, path: Path) -> Entry:
    file_name = image.get("name", "").strip()
    source = f"{path}: {file_name}"
    size = stated_size(image.get("height"), image.get("width"), source)
    objects = [_object(x, x.get("label", ""), source) for x in image if x.tag in _WITH_AREA]
    return Entry(source, file_name, size, objects, subset=image.get("subset", "").strip())


def _frames(root: Element, path: Path) -> list[Entry]:
    """The frames in which a track is visible. CVAT saves them as `frame_000000` and so on."""
    tracks = root.findall("track")
    if len({track.get("task_id") for track in tracks}) > 1:
        raise ValueError(f"{path}: it holds several videos. Export it as 'CVAT for images'.")
    height, width = (root.findtext(f"meta//original_size/{x}") for x in ("height", "width"))
    size = stated_size(height, width, path)
    frames: dict[str, Entry] = {}
    for track in tracks:
        for shape in track:
            if shape.tag in _WITH_AREA and shape.get("outside") != "1":
                name = f"frame_{shape.get('frame', '').zfill(6)}"
                empty = Entry(f"{path}: {name}", name, size, [], subset=track.get("subset", ""))
                entry = frames.setdefault(name, empty)
                entry.objects.append(_object(shape, track.get("label", ""), entry.source))
    return [frames[name] for name in sorted(frames)]


def _object(shape: Element, label: str, source: str) -> RawObject:
    def values(*names: str) -> list[float]:
        return [number(shape.get(name), f"{name} of a <{shape.tag}>", source) for name in names]

    if not label.strip():
        raise ValueError(f"{source}: a <{shape.tag}> has no label.")
    degrees = number(shape.get("rotation") or 0, "rotation", source)
    cos, sin = (abs(f(math.radians(degrees % 360))) for f in (math.cos, math.sin))
    if shape.tag == "polygon":
        pairs = [point.partition(",") for point in shape.get("points", "").split(";")]
        xs, ys = ([number(pair[k], "a point", source) for pair in pairs] for k in (0, 2))
        box = bounds(xs, ys)
    elif shape.tag == "mask":
        top, left, height, width = values("top", "left", "height", "width")
        box = top, left, top + height, left + width
    elif shape.tag == "ellipse":
        x, y, rx, ry = values("cx", "cy", "rx", "ry")
        dx, dy = math.hypot(rx * cos, ry * sin), math.hypot(rx * sin, ry * cos)
        box = y - dy, x - dx, y + dy, x + dx
    else:
        top, left, bottom, right = values("ytl", "xtl", "ybr", "xbr")
        width, height = right - left, bottom - top
        # The corners are given as before the box was turned about its centre.
        dx = (width * cos + height * sin - width) / 2
        dy = (width * sin + height * cos - height) / 2
        box = top - dy, left - dx, bottom + dy, right + dx
    return RawObject(label.strip(), box)
