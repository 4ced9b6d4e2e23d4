"""Detections as plain values, and as a COCO file."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tf_anchors.files import PathLike, staged
from tf_anchors.serving.runners import Found


class ImageResult(NamedTuple):
    """What was found in one file."""

    path: Path
    size: tuple[int, ...]
    """The upright (height, width)."""
    found: Found

    def rows(self) -> list[tuple[list[float], float, int]]:
        """Each detection's normalised box, score and label."""
        return list(zip(*(column.tolist() for column in self.found[:3]), strict=True))


def save_coco(
    results: Sequence[ImageResult],
    class_names: Sequence[str],
    path: PathLike,
    *,
    overwrite: bool = False,
) -> None:
    """Writes detections as COCO annotations, each with its `score`.

    File names are relative to the folder of `path`, and category ids are the labels.
    """
    folder = Path(path).resolve().parent
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for number, result in enumerate(results, 1):
        height, width = result.size
        name = Path(os.path.relpath(result.path.parent.resolve() / result.path.name, folder))
        images.append(
            {"id": number, "file_name": name.as_posix(), "height": height, "width": width}
        )
        for (ymin, xmin, ymax, xmax), score, label in result.rows():
            box = xmin * width, ymin * height, (xmax - xmin) * width, (ymax - ymin) * height
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": number,
                    "category_id": label,
                    "bbox": [round(x, 3) for x in box],
                    "area": round(box[2] * box[3], 3),
                    "iscrowd": 0,
                    "segmentation": [],
                    "score": score,
                }
            )
    content = {
        "info": {"description": "Detections by a model, from tf-anchors detect"},
        "licenses": [],
        "categories": [{"id": label, "name": name} for label, name in enumerate(class_names, 1)],
        "images": images,
        "annotations": annotations,
    }
    with staged(path, overwrite=overwrite) as draft, draft.open("w") as file:
        json.dump(content, file)
