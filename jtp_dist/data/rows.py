"""Stream chosen columns from CSV, TSV or JSON Lines, as spreadsheets and exports write them."""

import csv
import functools
import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path
from typing import Any

from jtp_dist.errors import InputError
from jtp_dist.storage import decoding

MAX_LINES_ABOVE_HEADER = 100
MAX_COLUMNS = 100_000

_DELIMITERS = ",\t;|"
_MAX_HEADER = 2**16  # Characters.
_END = "\0end"


class Rows:
    """Iterates over a table's rows, as tuples with one cell for each role in `columns`.

    A role is what a column means, such as "path". `columns` maps each role to its possible headers, by preference,
    and a role without a column gets "". The table must have a role from each group in `required`, or else the error
    ends with `advice`. If the role `last` is in the last column, that role also takes any further cells of a row.
    Cells are strings, except in JSON Lines.
    """

    def __init__(
        self,
        path: Path,
        columns: Mapping[str, Sequence[str]],
        required: Sequence[Collection[str]],
        last: str | None = None,
        advice: str = "Add or rename the headers.",
        encoding: str | None = None,
    ) -> None:
        self.path = path
        self._columns = columns
        self._required = required
        self._last = last
        self._advice = advice
        self.headers: dict[str, str] = {}  # By role, for the columns that the table has.
        self.delimiter = ""
        self.line = 0  # The line on which the current row begins.
        self.warnings: list[str] = []  # Complete once all rows are read.
        self._lines = decoding.read_lines(
            path, encoding, lambda found: self.warnings.append(decoding.encoding_warning(path, found))
        )

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        seen: list[str] = []
        for line in islice(self._lines, MAX_LINES_ABOVE_HEADER + 1):
            self.line += 1
            if re.match(r'\s*\{\s*"', line):
                return self._json_rows(line)
            if re.match(r"\s*(\[\s*(\{|$)|\{\s*$)", line) and not seen:
                raise self.error("this is one JSON document. Write one object per line, as `jq -c '.[]'` does.")
            for delimiter in _DELIMITERS:
                header = next(csv.reader([line[:_MAX_HEADER]], delimiter=delimiter, skipinitialspace=True), [])
                if not self._lacks_required(self._find_columns(header)):
                    self.delimiter = delimiter
                    return self._delimited_rows(header)
            if line.strip():
                seen.append(line.strip()[:200])
        if not seen:
            raise InputError(f"{self.path} is empty. Export or download it again.")
        likeliest = max(seen[:5], key=lambda line: len(self._find_columns(re.split(f"[{_DELIMITERS}]", line))))
        raise InputError(
            f"{self.path}: {self._expected_columns()}, and the nearest to a header is `{likeliest}`. {self._advice}"
        )

    def error(self, message: str) -> InputError:
        """Return an error that names the file and the current row's line."""
        return InputError(f"{self.path}:{self.line}: {message}")

    def _find_columns(self, header: Sequence[str]) -> dict[str, list[int]]:
        """Map each role that `header` has to the indices of the columns with the role's most preferred name."""
        positions: dict[str, list[int]] = {}
        for index, name in enumerate(header):
            positions.setdefault(_header_key(name), []).append(index)
        found = {}
        for role, names in self._columns.items():
            if indices := next(
                (positions[_header_key(name)] for name in names if _header_key(name) in positions), None
            ):
                found[role] = indices
        return found

    def _lacks_required(self, found: Collection[str]) -> bool:
        return any(not any(role in found for role in group) for group in self._required)

    def _expected_columns(self) -> str:
        groups = (" or ".join(f'"{self._columns[role][0]}"' for role in group) for group in self._required)
        return f"expected the columns {', and '.join(groups)}"

    def _indices(self, header: Sequence[str]) -> list[int]:
        """Return each role's column index, or -1 for a role without a column, and record the headers."""
        found = self._find_columns(header)
        for role, indices in found.items():
            if len(indices) > 1:
                raise self.error(f'{len(indices)} columns are named "{header[indices[0]].strip()}". Keep one.')
            self.headers[role] = header[indices[0]].strip()
        return [found[role][0] if role in found else -1 for role in self._columns]

    def _delimited_rows(self, header: list[str]) -> Iterator[tuple[Any, ...]]:
        indices = self._indices(header)
        width = max(index + 1 for index, name in enumerate(header) if name.strip())
        last_takes_rest = dict(zip(self._columns, indices, strict=True)).get(self._last or "") == width - 1
        pick = itemgetter(*indices)
        first = self.line + 1
        csv.field_size_limit(decoding.MAX_LINE)  # Descriptions of posts exceed the default limit.
        # Strict mode would refuse a space after a closing quote. An open quote shows by swallowing _END instead.
        reader = csv.reader(chain(self._lines, [_END]), delimiter=self.delimiter, skipinitialspace=True)
        self.line = first
        try:
            for cells in reader:
                if cells and cells[-1].endswith(_END):
                    if cells == [_END]:
                        return
                    raise self.error("a quote opens in this row and never closes. Close it, or fetch the file again.")
                if len(cells) != width:
                    cells = self._fit_to_width(cells, width, last_takes_rest)
                if any(cells):
                    cells.append("")  # Index -1 picks this cell for a role without a column.
                    yield pick(cells)
                self.line = first + reader.line_num
        except csv.Error as error:
            raise self.error(f"this row cannot be read ({error}). Look for a quote that never closes.") from None

    def _fit_to_width(self, cells: list[str], width: int, last_takes_rest: bool) -> list[str]:
        """Pad or shorten a row to `width` cells. With `last_takes_rest`, further cells are joined to the last one."""
        if len(cells) < width:
            return cells + [""] * (width - len(cells))
        extra = [cell for cell in cells[width:MAX_COLUMNS] if cell.strip()]
        if len(cells) > MAX_COLUMNS or (extra and not last_takes_rest):
            raise self.error(
                f"this row has {len(cells):,} cells and the header has {width}. "
                f"Put a cell that holds {self.delimiter!r} in double quotes."
            )
        return [*cells[: width - 1], ", ".join([cells[width - 1], *extra])]

    def _json_rows(self, first: str) -> Iterator[tuple[Any, ...]]:
        # Each record is its own header, since some writers leave out the keys that have no value.
        picker = functools.lru_cache(maxsize=256)(lambda keys: itemgetter(*self._indices(keys)))
        for number, line in enumerate(chain([first], self._lines), self.line):
            self.line = number
            if line.isspace():
                continue
            try:
                record = json.loads(line)
            except (ValueError, RecursionError) as error:
                cause = error.msg if isinstance(error, json.JSONDecodeError) else "it is too deep or too long"
                raise self.error(f"this is not valid JSON ({cause}). Write one whole object per line.") from None
            if not isinstance(record, dict):
                raise self.error("this is not a JSON object. Write one object per line.")
            yield picker(tuple(record))([*record.values(), ""])
        if self._lacks_required(self.headers):
            raise InputError(f"{self.path}: {self._expected_columns()}, and no record has such keys. {self._advice}")


def _header_key(header: str) -> str:
    """Reduce a header to its letters and digits, so that `File Name` matches `file_name`."""
    return re.sub(r"[\W_]", "", decoding.fold(header)) or header.strip() or "\0"
