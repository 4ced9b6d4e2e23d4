"""Tables and JSON on standard output."""

import json
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any


def print_json(value: Any) -> None:
    """Prints strict JSON."""
    print(json.dumps(value, indent=2, allow_nan=False))


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Prints columns after a blank line, with text to the left and numbers to the right."""
    rows = list(rows)
    textual = [any(isinstance(row[k], str) for row in rows) for k in range(len(header))]
    lines = [[_text(value) for value in row] for row in [header, *rows]]
    widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]
    print()
    for line in lines:
        gaps = [" " * (width - _width(text)) for text, width in zip(line, widths, strict=True)]
        cells = zip(line, gaps, textual, strict=True)
        print("  ".join(x + gap if left else gap + x for x, gap, left in cells).rstrip())


def _text(value: Any) -> str:
    if isinstance(value, str):  # a name from a file must not steer the terminal
        return value if value.isprintable() else repr(value)
    if value is None:
        return "-"
    return f"{value:,}" if isinstance(value, int) else f"{value:.3f}"


def _width(text: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(x) in "WF") for x in text)
