"""YOLO: one text file per image, with lines of `class x y width height`, normalised."""

from pathlib import Path

from tf_anchors.data.folders import Folder, key
from tf_anchors.data.records import Dataset, RawImage, RawObject, collect
from tf_anchors.extras import optional
from tf_anchors.files import read_lines, read_text

_NOT_LABELS = (
    "classes",
    "labels",
    "readme",
    "license",
    "train",
    "val",
    "valid",
    "test",
    "trainval",
)


def read_yolo(folder: Folder, split: str | None) -> Dataset | None:
    """Reads the split's label files, and its images that have none. None if there are no labels."""
    texts = folder.ending(".txt")
    labels = [
        x for x in texts if x.name.lower().split(".")[0] not in _NOT_LABELS or _pictured(folder, x)
    ]
    if not labels:
        return None
    pictures = {path: folder.image_for(path, path.stem) for path in labels}
    # An image without objects needs no file.
    used = {image for image in pictures.values() if image}
    homes = {image.parent for image in used}
    bare = [
        x for group in folder.images.values() for x in group if x not in used and x.parent in homes
    ]
    names = _class_names(folder)
    chosen = folder.in_split(labels + (bare if folder.path.is_dir() else []), split, by_name=False)
    images = [
        RawImage(str(x), pictures.get(x, x), None, _objects(x, names) if x in pictures else [])
        for x in chosen
    ]
    numbers = {x.class_name for image in images for x in image.objects}
    return collect(images, names.values() if names else sorted(numbers, key=int))


def _pictured(folder: Folder, path: Path) -> bool:
    return key(path.stem) in folder.images


def _class_names(folder: Folder) -> dict[int, str]:
    for path in folder.nearby:
        if path.suffix.lower() in (".yaml", ".yml"):
            yaml = optional("yaml", "images")
            try:
                # This loader builds only strings, lists and dicts, so a class "no" stays a name.
                names = yaml.load(read_text(path), yaml.BaseLoader)["names"]
                pairs = names.items() if isinstance(names, dict) else enumerate(names)
                return {int(number): name.strip() for number, name in pairs}
            except (KeyError, TypeError):
                continue  # some other YAML file
            except (yaml.YAMLError, ValueError, AttributeError, RecursionError) as error:
                raise ValueError(f"{path}: cannot read its names ({error}).") from None
        if path.name.lower() in ("classes.txt", "labels.txt") or path.suffix in (
            ".names",
            ".labels",
        ):
            return {number: name for number, name in enumerate(read_lines(path)) if name}
    return {}


def _objects(path: Path, names: dict[int, str]) -> list[RawObject]:
    objects = []
    for row, line in enumerate(read_lines(path), 1):
        if not line:
            continue
        try:
            number, *values = map(float, line.split())
        except ValueError:
            number, values = -1, []
        if len(values) % 2 or len(values) < 4 or number < 0 or not number.is_integer():
            raise ValueError(
                f"{path}, line {row}: expected 'class x y width height', not {line[:60]!r}."
            )
        if names and int(number) not in names:
            raise ValueError(f"{path}, line {row}: class {number:g} is not in the list of names.")
        if len(values) == 4:
            x, y, width, height = values
            box = y - height / 2, x - width / 2, y + height / 2, x + width / 2
        else:  # the corners of a polygon
            box = min(values[1::2]), min(values[::2]), max(values[1::2]), max(values[::2])
        objects.append(RawObject(names.get(int(number), str(int(number))), box))
    return objects
