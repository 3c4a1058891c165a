"""What goes to stdout: one JSON document, or tables for people."""

import json
import os
import unicodedata
from collections.abc import Sequence
from typing import Any


def document(value: Any) -> None:
    print(json.dumps(value, default=os.fspath), flush=True)


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Columns of numbers stand to the right. None is a dash, and a float has three decimals."""
    cells = [list(header), *([_cell(value) for value in row] for row in rows)]
    widths = [max(_width(row[at]) for row in cells) for at in range(len(header))]
    numeric = [any(isinstance(row[at], int | float) for row in rows) for at in range(len(header))]

    def padded(at: int, cell: str) -> str:
        room = " " * (widths[at] - _width(cell))
        return room + cell if numeric[at] else cell + room

    return "\n".join("  ".join(padded(at, cell) for at, cell in enumerate(row)).rstrip() for row in cells)


def printable(text: str) -> str:
    """A file name may hold what a terminal would obey."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.{unit != 'B':d}f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def _cell(value: object) -> str:
    return "-" if value is None else f"{value:.3f}" if isinstance(value, float) else printable(str(value))


def _width(text: str) -> int:
    return sum(0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF") for c in text)
