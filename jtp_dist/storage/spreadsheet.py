"""CSV text. Programs get cells exactly, and people get cells that no spreadsheet runs."""

import csv
import io
from collections.abc import Iterable, Sequence

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def lines(rows: Iterable[Sequence[object]], for_people: bool) -> str:
    text = io.StringIO()
    # With CRLF as its line end, the writer quotes a cell that holds either character.
    writer = csv.writer(text, lineterminator="\r\n")
    for row in rows:
        writer.writerow([as_text(cell) if for_people and isinstance(cell, str) else cell for cell in row])
        text.seek(text.tell() - 2)
        text.write("\n")
        text.truncate()
    return text.getvalue()


def dumps(rows: Iterable[Sequence[object]], for_people: bool) -> bytes:
    """UTF-8. A file name that is not keeps its bytes."""
    return lines(rows, for_people).encode(errors="surrogateescape")


def loads(content: bytes, for_people: bool) -> list[list[str]]:
    """The inverse of `dumps`, with every cell as text."""
    rows = csv.reader(io.StringIO(content.decode(errors="surrogateescape"), newline=""))
    return [[from_text(cell) if for_people else cell for cell in row] for row in rows]


def as_text(cell: str) -> str:
    """An apostrophe goes before what could be a formula. So does one before that, so the cell can be recovered."""
    return f"'{cell}" if cell.lstrip("' ").startswith(_FORMULA_STARTS) else cell


def from_text(cell: str) -> str:
    """The inverse of `as_text`."""
    return cell.removeprefix("'") if cell.lstrip("' ").startswith(_FORMULA_STARTS) else cell
