"""YOLO: one text file per image, with normalised rows of `class x y width height`.

A longer row is that box followed by keypoints, a score or a track's id, or else it is a polygon.
"""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from tf_anchors.data.cleaning import RawObject
from tf_anchors.data.formats.parsing import Contents, Entry, bounds
from tf_anchors.files import read_lines

_SLACK = 0.01  # for rounding, as a fraction of the image


def read_yolo(path: Path, names: Mapping[int, str], keypoint_values: int | None) -> Contents:
    """Reads one image's objects.

    Args:
        path: The label file.
        names: By class number. If it is empty, the numbers serve as names.
        keypoint_values: How many values follow each box, if the data set declares keypoints.
    """
    objects = []
    for source, label, values in _rows(path):
        if names and label not in names:
            raise ValueError(f"{source}: class {label} is not in the list of names.")
        box = _box(values, keypoint_values)
        if box is None:
            raise ValueError(
                f"{source}: expected 'class x y width height', with or without keypoints, or a "
                f"polygon, not {len(values) + 1} numbers."
            )
        objects.append(RawObject(names.get(label, str(label)), box))
    return Contents([Entry(str(path), "", None, objects, normalised=True)])


def check_polygons(paths: Sequence[Path]) -> None:
    """Refuses files whose polygons all read just as well as boxes with `(x, y)` keypoints."""
    rows = [row for path in paths for row in _rows(path) if _is_polygon(row[2])]
    if len({len(values) for *_, values in rows}) == 1 and all(_holds_points(x) for *_, x in rows):
        source, _, values = rows[0]
        raise ValueError(
            f"{source}: these rows could be polygons, or boxes with keypoints. In a data.yaml, "
            f"write 'task: segment' or 'kpt_shape: [{len(values) // 2 - 2}, 2]'."
        )


def _rows(path: Path) -> Iterator[tuple[str, int, list[float]]]:
    for row, line in enumerate(read_lines(path), 1):
        if not line:
            continue
        try:
            label, *values = map(float, line.split())
        except ValueError:
            label, values = -1, []
        source = f"{path}, line {row}"
        if len(values) < 4 or label < 0 or not label.is_integer():
            raise ValueError(f"{source}: expected 'class x y width height', not {line[:60]!r}.")
        yield source, int(label), values


def _box(
    values: list[float], keypoint_values: int | None
) -> tuple[float, float, float, float] | None:
    if keypoint_values:
        return _corners(values) if len(values) in (4, 4 + keypoint_values) else None
    if _is_polygon(values):
        return bounds(values[::2], values[1::2])
    if len(values) == 5 and values[0].is_integer():  # trackers' labels put the id first
        return _corners(values[1:])
    return _corners(values) if len(values) <= 6 or _has_visibility(values) else None


def _is_polygon(values: list[float]) -> bool:
    if len(values) < 6 or len(values) % 2:
        return False
    # Six values may be a box, a score and a track's id, which counts from 1.
    whole = [x for x in values[4:] if x >= 1 and x.is_integer()]
    tracked = len(values) == 6 and whole and (max(whole) > 1 or _inside_image(values))
    return not tracked and not _has_visibility(values)


def _has_visibility(values: list[float]) -> bool:
    """Whether a box is followed by keypoints of `x y visibility`, where that is 0, 1 or 2."""
    flags = set(values[6::3])
    return len(values) % 3 == 1 and flags <= {0, 1, 2} and (2 in flags or _inside_image(values))


def _holds_points(values: list[float]) -> bool:
    """Whether the first four values make a box around the other points. (0, 0) is a hidden one."""
    x, y, width, height = values[:4]
    points = [point for point in zip(values[4::2], values[5::2], strict=True) if any(point)]
    return _inside_image(values) and all(
        abs(px - x) <= width / 2 + _SLACK and abs(py - y) <= height / 2 + _SLACK
        for px, py in points
    )


def _inside_image(values: list[float]) -> bool:
    return all(-_SLACK <= side <= 1 + _SLACK for side in _corners(values))


def _corners(values: list[float]) -> tuple[float, float, float, float]:
    x, y, width, height = values[:4]
    return y - height / 2, x - width / 2, y + height / 2, x + width / 2
