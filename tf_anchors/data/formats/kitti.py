"""KITTI: one text file per image. Rows are `type truncated occluded alpha left top right bottom`.

The 3D values that follow are not used.
"""

import re
from pathlib import Path

from tf_anchors.data.cleaning import IGNORE_REGION, RawObject
from tf_anchors.data.formats.parsing import Contents, Entry
from tf_anchors.files import read_lines

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_LENGTHS = (7, 14, 15)  # numbers in a row: without the 3D values, with them, and with a score too


def parse_row(line: str) -> RawObject | None:
    """The row's object, or None if this is no KITTI row. Converters leave spaces in class names."""
    fields = line.split()
    first = next((k for k, x in enumerate(fields) if _NUMBER.fullmatch(x)), 0)
    numbers = fields[first:]
    if not first or len(numbers) not in _LENGTHS or not all(map(_NUMBER.fullmatch, numbers)):
        return None
    name = " ".join(fields[:first])
    left, top, right, bottom = map(float, numbers[3:7])
    ignored = name.lower() == "dontcare"
    return RawObject(IGNORE_REGION if ignored else name, (top, left, bottom, right))


def read_kitti(path: Path) -> Contents:
    """Reads one image's objects. `DontCare` is an ignore region."""
    objects = []
    for row, line in enumerate(read_lines(path), 1):
        if found := parse_row(line):
            objects.append(found)
        elif line:
            raise ValueError(
                f"{path}, line {row}: expected a class and KITTI's 14 numbers, not {line[:100]!r}."
            )
    return Contents([Entry(str(path), "", None, objects)])
