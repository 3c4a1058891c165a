"""Add rows to a person's CSV file in its own columns, delimiter, encoding and line ends."""

import codecs
import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from jtp_dist.errors import InputError
from jtp_dist.sources.tables.rows import Rows
from jtp_dist.storage import appending, decoding, files, spreadsheet


def content_of(path: Path) -> bytes:
    return files.read_bytes(path) if path.exists() else b""


class Addition(NamedTuple):
    """The bytes that add rows to a table, in its encoding."""

    rows: bytes
    encoding: str = "utf-8"
    line_end: str = "\n"
    headers: str = ""  # Those that the table lacks, each after a delimiter.
    header_end: int = 0  # The offset at which they belong.

    def applied_to(self, stored: bytes) -> bytes:
        headers = self.headers.encode(self.encoding)
        return stored[: self.header_end] + headers + stored[self.header_end :] + self._break_after(stored) + self.rows

    def write(self, path: Path, stored: bytes) -> bool:
        """Return whether the file has the rows. It does not if it was `stored`, and an editor has saved it since."""
        now = content_of(path)
        if not now.startswith(stored):
            return False
        if self.headers:
            if line_end := self._break_after(now):
                appending.append(path, line_end)
            empty_lines = ("\n" * len(self.headers)).encode(self.encoding)
            appending.insert(path, self.header_end, self.headers.encode(self.encoding), empty_lines)
            now = content_of(path)
        appending.append(path, self._break_after(now) + self.rows)
        return self.rows in content_of(path)

    def _break_after(self, stored: bytes) -> bytes:
        is_whole = not stored or stored.endswith(tuple(end.encode(self.encoding) for end in "\r\n"))
        return b"" if is_whole else self.line_end.encode(self.encoding)


def first_rows(stored: bytes, roles: Sequence[str], added: Iterable[Sequence[str]]) -> Addition:
    """For a file that is missing or blank."""
    lines = spreadsheet.lines([roles, *added], for_people=True)
    # Without the byte-order mark, Excel would take the file for its local code page.
    return Addition(lines.encode("utf-8" if stored else "utf-8-sig"))


def further_rows(table: Rows, stored: bytes, roles: Sequence[str], added: Iterable[Sequence[str]]) -> Addition:
    """Each of `added` has a cell for each of `roles`. A role without a column gets one."""
    path = table.path
    next(iter(table), None)
    try:
        encoding = decoding.decode(stored, path).encoding
        if encoding == "utf-16":  # That codec would put a byte-order mark before the new rows.
            encoding = "utf-16-be" if stored.startswith(codecs.BOM_UTF16_BE) else "utf-16-le"
        for line in re.finditer("([^\r\n]*)(\r\n|\n|\r|$)", stored.decode(encoding)):
            cells = next(csv.reader([line[1].lstrip("\ufeff")], delimiter=table.delimiter or ","), [])
            header = [name.strip() for name in cells]
            if table.delimiter and set(table.headers.values()) <= set(header):
                header_end = len(line.string[: line.end(1)].encode(encoding))
                break
        else:
            raise cannot_extend(path)
        columns = [table.headers.get(role, role) for role in roles]
        lacking = [name for name in columns if name not in header]
        line_end = line[2] or "\n"
        text = io.StringIO()
        writer = csv.DictWriter(text, header + lacking, delimiter=table.delimiter, lineterminator=line_end)
        writer.writerows(dict(zip(columns, map(spreadsheet.escape_formula, row), strict=True)) for row in added)
        headers = "".join(table.delimiter + name for name in lacking)
        return Addition(text.getvalue().encode(encoding), encoding, line_end, headers, header_end)
    except (decoding.NotText, UnicodeError, csv.Error):
        raise cannot_extend(path) from None


def cannot_extend(path: Path) -> InputError:
    return InputError(f"rows cannot be added to {path} in its present form. Save it as CSV in UTF-8.")
