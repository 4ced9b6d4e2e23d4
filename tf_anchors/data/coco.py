"""COCO: one JSON file per split."""

import json
from pathlib import Path
from typing import Any

from tf_anchors.data.folders import Folder, stated_size
from tf_anchors.data.records import Dataset, RawImage, RawObject, collect
from tf_anchors.files import read_bytes

MAX_JSON_BYTES = 2**30
"""Twice the size of COCO's own training annotations."""

SUFFIXES = (".json", ".json.gz")


def read_coco(folder: Folder, split: str | None) -> Dataset | None:
    """Reads every COCO file of the split. Returns None if the JSON files are all something else."""
    # COCO ships these beside its instances files, for the same images.
    others = ("captions_", "person_keypoints_")
    paths = folder.ending(*SUFFIXES)
    paths = [path for path in paths if not path.name.startswith(others)] or paths
    images: list[RawImage] = []
    names: list[str] = []
    for path in folder.in_split(paths, split, by_name=True):
        data = read_bytes(path, MAX_JSON_BYTES)
        try:
            content = json.loads(data, object_hook=_without_masks)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path}: not valid UTF-8 JSON ({error}).") from None
        if isinstance(content, dict) and content.keys() & {"images", "annotations"}:
            found = _read(folder, path, content)
            images, names = images + found[0], names + found[1]
    return collect(images, names) if images else None


def _without_masks(entry: dict[str, Any]) -> dict[str, Any]:
    entry.pop("segmentation", None)  # most of a file's memory
    return entry


def _read(folder: Folder, path: Path, content: dict[str, Any]) -> tuple[list[RawImage], list[str]]:
    entry: Any = "the file"
    try:
        categories, listed, annotations = (
            content[x] for x in ("categories", "images", "annotations")
        )
        names, parents = {}, set()
        for entry in categories:
            names[_id(entry["id"])] = str(entry["name"]).strip()
            parents.add(entry.get("supercategory"))
        images: dict[Any, RawImage] = {}
        for entry in listed:
            if _id(entry["id"]) in images:
                raise ValueError("its id is used twice")
            name = str(entry.get("file_name", entry["id"]))
            image = folder.image_for(path, name)
            height, width = (float(entry.get(side) or 0) for side in ("height", "width"))
            size = stated_size(height, width, image, name)
            images[_id(entry["id"])] = RawImage(f"{path}: {name}", image, size, [], unit=size)
        used = set()
        for entry in annotations:
            x, y, width, height = map(float, entry["bbox"])
            name = names[_id(entry["category_id"])]
            flags = (entry.get(flag) in (1, "1") for flag in ("difficult", "iscrowd"))
            found = RawObject(name, (y, x, y + height, x + width), *flags)
            images[_id(entry["image_id"])].objects.append(found)
            used.add(name)
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        cause = f"{error} is missing or not listed" if isinstance(error, KeyError) else error
        raise ValueError(f"{path}: in {str(entry)[:200]}, {cause}.") from None
    # Roboflow lists a parent of all categories, which no object has.
    classes = [name for name in names.values() if name in used or parents - {"none"} != {name}]
    return list(images.values()), classes


def _id(value: Any) -> Any:
    """Converters write an id as 7 in one list and "7" in another."""
    return int(value) if isinstance(value, str) and value.isdecimal() else value
