"""COCO: one JSON file for many images."""

from pathlib import Path
from typing import Any

from tf_anchors.data.cleaning import RawObject
from tf_anchors.data.formats.parsing import (
    MAX_TABLE_BYTES,
    Contents,
    Entry,
    parse_json,
    stated_size,
)
from tf_anchors.files import read_bytes


def read_coco(path: Path) -> Contents:
    """Reads the boxes. A file that only lists images, as a test set's does, gives none."""
    content = parse_json(read_bytes(path, MAX_TABLE_BYTES), path, _without_masks)
    if not isinstance(content, dict) or "annotations" not in content:
        return Contents([])
    item: Any = "the file"
    try:
        categories, images = content["categories"], content["images"]
        names, parents = {}, set()
        for item in categories:
            names[_id(item["id"])] = str(item["name"]).strip()
            parents.add(item.get("supercategory"))
        entries: dict[Any, Entry] = {}
        for item in images:
            if _id(item["id"]) in entries:
                raise ValueError("its id is used twice")
            file_name = str(item.get("file_name") or item.get("coco_url") or item["id"])
            size = stated_size(item.get("height"), item.get("width"), file_name)
            entries[_id(item["id"])] = Entry(f"{path}: {file_name}", file_name, size, [])
        used = set()
        for item in content["annotations"]:
            x, y, width, height = map(float, item["bbox"])
            name = names[_id(item["category_id"])]
            difficult, crowd = (item.get(flag) in (1, "1") for flag in ("difficult", "iscrowd"))
            area = float(item.get("area") or 0) or None
            found = RawObject(name, (y, x, y + height, x + width), difficult, crowd, area)
            entries[_id(item["image_id"])].objects.append(found)
            used.add(name)
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        cause = f"{error} is missing or not listed" if isinstance(error, KeyError) else error
        raise ValueError(f"{path}: in {str(item)[:200]}, {cause}.") from None
    # Roboflow lists a parent of all categories, which no object has.
    classes = [name for name in names.values() if name in used or parents - {"none"} != {name}]
    return Contents(list(entries.values()), classes)


def _without_masks(item: dict[str, Any]) -> dict[str, Any]:
    item.pop("segmentation", None)  # most of a file's memory
    return item


def _id(value: Any) -> Any:
    """Converters write an id as 7 in one list and "7" in another."""
    return int(value) if isinstance(value, str) and value.isdecimal() else value
