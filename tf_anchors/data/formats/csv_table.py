"""The Object Detection API tutorials' CSV: `filename,width,height,class,xmin,ymin,xmax,ymax`."""

import csv
import io
import re
from pathlib import Path
from typing import NamedTuple

from tf_anchors.data.cleaning import RawObject
from tf_anchors.data.formats.parsing import MAX_TABLE_BYTES, Contents, Entry, number, stated_size
from tf_anchors.files import read_text

_CORNERS = ("ymin", "xmin", "ymax", "xmax")
_REQUIRED = ("filename", "class", *_CORNERS)
_SYNONYMS = {
    **dict.fromkeys(("file", "image", "imagename", "imagepath", "path"), "filename"),
    **dict.fromkeys(("label", "classname", "name"), "class"),
    **{"imagewidth": "width", "imageheight": "height"},
}
_MOST_TITLE_LINES = 20
# One digit and then three, as in 1,234, could as well be thousands.
_DECIMAL_COMMA = re.compile(r"(?![1-9],\d{3}$)-?\d+,\d+")


class Header(NamedTuple):
    """The line that names the columns."""

    line: int
    delimiter: str
    columns: dict[str, int]


def find_header(text: str) -> Header | None:
    """Looks for the header among the first lines, since a spreadsheet may put a title above it."""
    for line, row in enumerate(re.split(r"\r\n?|\n", text, maxsplit=_MOST_TITLE_LINES)[:-1], 1):
        for delimiter in ",;\t|":
            names = [re.sub(r"[\W_]", "", x.lower()) for x in row.split(delimiter)]
            columns = {_SYNONYMS[x]: k for k, x in enumerate(names) if x in _SYNONYMS}
            columns |= {x: k for k, x in enumerate(names) if x in (*_REQUIRED, "width", "height")}
            if columns.keys() >= set(_REQUIRED):
                return Header(line, delimiter, columns)
    return None


def read_csv(path: Path) -> Contents:
    """Reads a row per object. A row with neither class nor box is an image without objects."""
    text = read_text(path, MAX_TABLE_BYTES) + "\n"
    header = find_header(text)
    if not header:
        raise ValueError(f"{path}: it needs a header with the columns {', '.join(_REQUIRED)}.")
    rows = csv.reader(io.StringIO(text, None), delimiter=header.delimiter, skipinitialspace=True)
    entries: dict[str, Entry] = {}
    try:
        for row in rows:
            cells = {name: row[k].strip() for name, k in header.columns.items() if k < len(row)}
            # Files that were joined repeat the header.
            if rows.line_num > header.line and any(cells.values()) and cells.get("xmin") != "xmin":
                _add_row(entries, cells, path, f"{path}, line {rows.line_num}")
    except csv.Error as error:
        raise ValueError(f"{path}, line {rows.line_num}: {error}.") from None
    return Contents(list(entries.values()))


def _add_row(entries: dict[str, Entry], cells: dict[str, str], path: Path, source: str) -> None:
    def figure(column: str) -> str:
        text = cells.get(column, "")
        return text.replace(",", ".") if _DECIMAL_COMMA.fullmatch(text) else text

    file_name, name = cells.get("filename"), cells.get("class")
    if not file_name:
        raise ValueError(f"{source}: its filename is empty.")
    size = stated_size(figure("height"), figure("width"), source)
    entry = entries.setdefault(file_name, Entry(f"{path}: {file_name}", file_name, size, []))
    if entry.size is None:
        entry = entries[file_name] = entry._replace(size=size)
    elif size and size != entry.size:
        raise ValueError(f"{source}: an earlier line gives {file_name} another width or height.")
    if name or any(map(figure, _CORNERS)):
        ymin, xmin, ymax, xmax = (number(figure(x), x, source) for x in _CORNERS)
        if not name:
            raise ValueError(f"{source}: its class is empty.")
        entry.objects.append(RawObject(name, (ymin, xmin, ymax, xmax)))
