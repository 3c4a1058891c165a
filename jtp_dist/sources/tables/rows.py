"""Stream chosen columns from CSV, TSV, JSON or Parquet, as spreadsheets and exports write them."""

import csv
import functools
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from jtp_dist.errors import InputError
from jtp_dist.sources import nested
from jtp_dist.sources.tables import documents
from jtp_dist.sources.tables.roles import Roles, has_all, header_key
from jtp_dist.storage import decoding

MAX_LINES_ABOVE_HEADER = 100
MAX_COLUMNS = 100_000
MAX_DOCUMENT = 2**30  # Bytes of a JSON document, which is read whole.

_DELIMITERS = ",\t;|"
_MAX_HEADER = 2**20  # Characters.
_END = "\0end"


class MissingColumns(InputError):
    """A table lacks a required column."""


class Others(NamedTuple):
    """Several cells of a row, in the place of one role's."""

    headers: tuple[str, ...]
    cells: Sequence[Any]


class Rows:
    """Iterates over a table's rows, as tuples with one cell for each role in `columns`.

    `Roles` describes `columns`, `required` and `last`. A role without a column gets "", and the error for a required
    one ends with `advice`. If the role `last` is in the last column, that role also takes any further cells of a row.
    If the table lacks the role `others`, that role's cell holds the `Others`: all cells without a role. If it has
    further lists or a caption beside that role's list, the `Others` are all these. Cells of delimited text are strings.
    """

    def __init__(
        self,
        path: Path,
        columns: Mapping[str, Sequence[str]],
        required: Sequence[Collection[str]],
        last: str | None = None,
        advice: str = "Add or rename the headers.",
        encoding: str | None = None,
        others: str | None = None,
    ) -> None:
        self.path = path
        self._roles = Roles(columns, required, last)
        self._advice = advice
        self._encoding = encoding
        self._others = others
        self.other_headers: set[str] = set()  # Those of the columns that have no role.
        self.headers: dict[str, str] = {}  # By role, for the columns that the table has.
        self.delimiter = ""
        self.line = 0  # The line on which the current row begins, or else the row's number.
        self._has_lines = True
        self.warnings: list[str] = []  # Complete once all rows are read.
        self._lines: Iterator[str] = decoding.read_lines(
            path, encoding, lambda found: self.warnings.append(decoding.encoding_warning(path, found))
        )

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        if self.path.suffix.lower() in (".parquet", ".pq"):
            return self._parquet_rows()
        csv.field_size_limit(decoding.MAX_LINE)  # Descriptions of posts exceed the default limit.
        try:
            return self._text_rows()
        except decoding.LongLine:
            if self.line or not self.path.name.lower().endswith((".json", ".json.gz")):
                raise
            return self._document_rows()

    @property
    def place(self) -> str:
        """The file, and the current row's line or number."""
        return f"{self.path}:{self.line}" if self._has_lines else f"{self.path}, row {self.line}"

    def error(self, message: str) -> InputError:
        """Return an error that names the current row."""
        return InputError(f"{self.place}: {message}")

    def _text_rows(self) -> Iterator[tuple[Any, ...]]:
        seen: list[str] = []
        for line in islice(self._lines, MAX_LINES_ABOVE_HEADER + 1):
            self.line += 1
            if re.match(r'\s*\{\s*"', line):
                return self._json_rows(line, may_be_document=not any(map(str.strip, seen)))
            if re.match(r"\s*(\[\s*(\{|\]|$)|\{\s*$)", line) and not any(map(str.strip, seen)):
                return self._document_rows()
            if header := self._header_in(line, self._roles.required):
                return self._delimited_rows(header)
            seen.append(line)
        # Only now, since a title such as "File, 2024" would pass for a header with other columns.
        for number, line in enumerate(seen if self._others else (), 1):
            if header := self._header_in(line, self._required_beside_others):
                self.line = number
                self._lines = chain(seen[number:], self._lines)
                return self._delimited_rows(header)
        starts = [line.strip()[:200] for line in seen if line.strip()]
        if not starts:
            raise InputError(f"{self.path} is empty. Export or download it again.")
        likeliest = max(starts[:5], key=lambda line: len(self._roles.find(re.split(f"[{_DELIMITERS}]", line))))
        raise self.missing_columns(f"the nearest to a header is `{likeliest}`")

    def missing_columns(self, found: str) -> MissingColumns:
        """Return an error that names the required columns, and says what was `found` in their place."""
        names = {role: role if role in names else names[0] for role, names in self._roles.columns.items()}
        groups = (" or ".join(f'"{names[role]}"' for role in group) for group in self._roles.required)
        return MissingColumns(f"{self.path}: expected the columns {', and '.join(groups)}, and {found}. {self._advice}")

    @property
    def _required_beside_others(self) -> list[Collection[str]]:
        return [group for group in self._roles.required if self._others not in group]

    def _header_in(self, line: str, required: Sequence[Collection[str]]) -> list[str] | None:
        for delimiter in _DELIMITERS:
            header = next(csv.reader([line[:_MAX_HEADER]], delimiter=delimiter, skipinitialspace=True), [])
            if has_all(self._roles.find(header), required):
                self.delimiter = delimiter
                return header
        return None

    def _indices(self, header: Sequence[str]) -> list[int]:
        """Return each role's column index, or -1 for a role without a column, and record the headers."""
        found = self._roles.find(header)
        for role, indices in found.items():
            if len(indices) > 1:
                raise self.error(f'{len(indices)} columns are named "{header[indices[0]].strip()}". Keep one.')
            self.headers[role] = header[indices[0]].strip()
        return [found[role][0] if role in found else -1 for role in self._roles.columns]

    def _picker(self, header: Sequence[str]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
        """Return the function that picks the roles' cells from a row, to which "" has been appended."""
        indices = self._indices(header)
        self.other_headers.update(name.strip() for at, name in enumerate(header) if name.strip() and at not in indices)
        pick = itemgetter(*indices)
        if not (rest := self._gathered(header, indices)):
            return pick
        place = list(self._roles.columns).index(self._others or "")
        names = tuple(header[index].strip() for index in rest)
        pick_others = itemgetter(*rest, -1)

        def pick_with_others(cells: Sequence[Any]) -> tuple[Any, ...]:
            picked = pick(cells)
            return (*picked[:place], Others(names, pick_others(cells)[:-1]), *picked[place + 1 :])

        return pick_with_others

    def _gathered(self, header: Sequence[str], indices: Sequence[int]) -> list[int]:
        """Return the columns that make up the `Others`, if there are any."""
        if self._others is None:
            return []
        own = indices[list(self._roles.columns).index(self._others)]
        meanings = {header.index(name): meaning for name, meaning in nested.label_keys(tuple(header)).items()}
        lists = [index for index in meanings if index == own or index not in indices]
        if own >= 0:
            is_list = meanings.get(own, nested.ASIDE) != nested.ASIDE
            is_replaced = is_list or header_key(header[own]) in nested.CAPTION_KEYS
            return lists if is_replaced and lists != [own] else []
        return lists or [index for index, name in enumerate(header) if name.strip() and index not in indices]

    def _delimited_rows(self, header: list[str]) -> Iterator[tuple[Any, ...]]:
        indices = self._indices(header)
        width = max(index + 1 for index, name in enumerate(header) if name.strip())
        last_takes_rest = dict(zip(self._roles.columns, indices, strict=True)).get(self._roles.last) == width - 1
        pick = self._picker(header[:width])
        first = self.line + 1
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

    def _json_rows(self, first: str, may_be_document: bool) -> Iterator[tuple[Any, ...]]:
        try:
            record = json.loads(first)
        except (ValueError, RecursionError):
            record = None
        following = list(islice(self._lines, MAX_LINES_ABOVE_HEADER))
        if may_be_document and (
            record is None or not (any(map(str.strip, following)) or self._roles.is_record(record))
        ):
            return self._document_rows()
        return self._record_rows(self._json_lines(chain([first], following, self._lines)))

    def _json_lines(self, lines: Iterable[str]) -> Iterator[dict[str, Any]]:
        for number, line in enumerate(lines, self.line):
            self.line = number
            if not line.isspace():
                record = self._loads(line, "Write one whole object per line.")
                if not isinstance(record, dict):
                    raise self.error("this is not a JSON object. Write one object per line.")
                yield record

    def _loads(self, text: str, advice: str) -> Any:
        try:
            return json.loads(text)
        except json.JSONDecodeError as error:
            self.line += text.count("\n", 0, min(error.pos, len(text) - 1))
            raise self.error(f"this is not valid JSON ({error.msg}). {advice}") from None
        except (ValueError, RecursionError):
            raise self.error(f"this is not valid JSON (it is too deep or too long). {advice}") from None

    def _document_rows(self) -> Iterator[tuple[Any, ...]]:
        text, encoding = decoding.read_text(self.path, MAX_DOCUMENT, self._encoding)
        self.warnings.clear()  # The first lines have been read before.
        if encoding not in ("utf-8", self._encoding):
            self.warnings.append(decoding.encoding_warning(self.path, encoding))
        self.line = 1
        records = documents.records_of(self._loads(text, "Export or download the file again."), self._roles)
        self._has_lines = False
        return self._record_rows(self._numbered(records))

    def _numbered(self, records: Iterable[Any]) -> Iterator[dict[str, Any]]:
        for number, record in enumerate(records, 1):
            self.line = number
            if not isinstance(record, dict):
                raise self.error("this is not a JSON object. Write a list of objects, or an object keyed by image.")
            yield record

    def _record_rows(self, records: Iterable[dict[str, Any]]) -> Iterator[tuple[Any, ...]]:
        # Each record is its own header, since some writers leave out the keys that have no value.
        picker = functools.lru_cache(maxsize=256)(self._picker)
        try:
            for record in records:
                for fields in map(self._roles.fields, documents.unwrapped(record, self._roles)):
                    yield picker(tuple(fields))([*fields.values(), ""])
        except nested.BrokenList as fault:
            raise self.error(str(fault)) from None
        if not has_all(self.headers, self._required_beside_others):
            raise self.missing_columns("no record has such keys")

    def _parquet_rows(self) -> Iterator[tuple[Any, ...]]:
        from jtp_dist.sources.tables import parquet  # pyarrow takes a while to import, and most tables are text.

        self._has_lines = False
        with parquet.opened(self.path) as file:
            header = file.header(self._roles)
            if not has_all(self._roles.find(header), self._required_beside_others):
                has = f"it has `{','.join(header)[:200]}`"
                raise self.missing_columns(f"{has}. Images within a table are not read" if file.has_images else has)
            pick = self._picker(header)
            indices = self._indices(header)
            wanted = [header[index] for index in {*indices, *self._gathered(header, indices)} - {-1}]
            of_labels = {self.headers.get(self._roles.last), *nested.label_keys(tuple(header))}
            for count, columns in file.batches(wanted, of_labels):
                blank = [""] * count
                for cells in zip(*(columns.get(name, blank) for name in header), blank, strict=True):
                    self.line += 1
                    yield pick(cells)
