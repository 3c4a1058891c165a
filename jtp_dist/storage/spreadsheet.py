"""Write and read our CSV files. With `for_people`, cells are escaped so that no spreadsheet runs them as formulas."""

import csv
import io
from collections.abc import Iterable, Sequence

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def lines(rows: Iterable[Sequence[object]], for_people: bool) -> str:
    """Format rows as CSV text with "\\n" line ends."""
    text = io.StringIO()
    # With CRLF as its line end, the writer quotes a cell that holds a CR or an LF.
    writer = csv.writer(text, lineterminator="\r\n")
    for row in rows:
        writer.writerow([escape_formula(cell) if for_people and isinstance(cell, str) else cell for cell in row])
        text.seek(text.tell() - 2)
        text.write("\n")
        text.truncate()
    return text.getvalue()


def dumps(rows: Iterable[Sequence[object]], for_people: bool) -> bytes:
    """Format rows as CSV in UTF-8. A file name that is not valid UTF-8 keeps its bytes."""
    return lines(rows, for_people).encode(errors="surrogateescape")


def loads(content: bytes, for_people: bool) -> list[list[str]]:
    """Parse what `dumps` wrote. Every cell comes back as a string."""
    rows = csv.reader(io.StringIO(content.decode(errors="surrogateescape"), newline=""))
    return [[unescape_formula(cell) if for_people else cell for cell in row] for row in rows]


def escape_formula(cell: str) -> str:
    """Put an apostrophe before a cell that looks like a formula, even behind apostrophes, so it can be undone."""
    return f"'{cell}" if cell.lstrip("' ").startswith(_FORMULA_STARTS) else cell


def unescape_formula(cell: str) -> str:
    """Remove the apostrophe that `escape_formula` added."""
    return cell.removeprefix("'") if cell.lstrip("' ").startswith(_FORMULA_STARTS) else cell
