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
from jtp_dist.runtime import stop
from jtp_dist.storage import decoding

MAX_LINES_ABOVE_HEADER = 100
MAX_COLUMNS = 100_000
MAX_DOCUMENT = 2**30  # Bytes of a JSON document, which is read whole.

_DELIMITERS = ",\t;|"
_MAX_HEADER = 2**20  # Characters.
_BATCH = 4096  # Rows of Parquet that are turned into Python values at once.
_END = "\0end"


class MissingColumns(InputError):
    """A table lacks a required column."""


class Others(NamedTuple):
    """The cells of a row that belong to no role."""

    headers: tuple[str, ...]
    cells: Sequence[Any]


class Rows:
    """Iterates over a table's rows, as tuples with one cell for each role in `columns`.

    A role is what a column means, such as "path". `columns` maps each role to its possible headers, by preference,
    and a role without a column gets "". The table must have a role from each group in `required`, or else the error
    ends with `advice`. If the role `last` is in the last column, that role also takes any further cells of a row.
    If the table lacks the role `others`, that role's cell holds the `Others`. Cells are strings in delimited text.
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
        self._columns = columns
        self._required = required
        self._last = last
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
            if ".json" not in self.path.name.lower():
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
            if header := self._header_in(line, self._required):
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
        likeliest = max(starts[:5], key=lambda line: len(self._find_columns(re.split(f"[{_DELIMITERS}]", line))))
        raise self.missing_columns(f"the nearest to a header is `{likeliest}`")

    def missing_columns(self, found: str) -> MissingColumns:
        """Return an error that names the required columns, and says what was `found` in their place."""
        names = {role: role if role in names else names[0] for role, names in self._columns.items()}
        groups = (" or ".join(f'"{names[role]}"' for role in group) for group in self._required)
        return MissingColumns(f"{self.path}: expected the columns {', and '.join(groups)}, and {found}. {self._advice}")

    @property
    def _required_beside_others(self) -> list[Collection[str]]:
        return [group for group in self._required if self._others not in group]

    def _header_in(self, line: str, required: Sequence[Collection[str]]) -> list[str] | None:
        for delimiter in _DELIMITERS:
            header = next(csv.reader([line[:_MAX_HEADER]], delimiter=delimiter, skipinitialspace=True), [])
            if _has_all(self._find_columns(header), required):
                self.delimiter = delimiter
                return header
        return None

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

    def _indices(self, header: Sequence[str]) -> list[int]:
        """Return each role's column index, or -1 for a role without a column, and record the headers."""
        found = self._find_columns(header)
        for role, indices in found.items():
            if len(indices) > 1:
                raise self.error(f'{len(indices)} columns are named "{header[indices[0]].strip()}". Keep one.')
            self.headers[role] = header[indices[0]].strip()
        return [found[role][0] if role in found else -1 for role in self._columns]

    def _picker(self, header: Sequence[str]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
        """Return the function that picks the roles' cells from a row, to which "" has been appended."""
        indices = self._indices(header)
        rest = [index for index, name in enumerate(header) if name.strip() and index not in indices]
        names = tuple(header[index].strip() for index in rest)
        self.other_headers.update(names)
        pick = itemgetter(*indices)
        place = list(self._columns).index(self._others) if self._others else None
        if place is None or indices[place] >= 0 or not rest:
            return pick
        pick_others = itemgetter(*rest, -1)

        def pick_with_others(cells: Sequence[Any]) -> tuple[Any, ...]:
            picked = pick(cells)
            return (*picked[:place], Others(names, pick_others(cells)[:-1]), *picked[place + 1 :])

        return pick_with_others

    def _delimited_rows(self, header: list[str]) -> Iterator[tuple[Any, ...]]:
        indices = self._indices(header)
        width = max(index + 1 for index, name in enumerate(header) if name.strip())
        last_takes_rest = dict(zip(self._columns, indices, strict=True)).get(self._last or "") == width - 1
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
        if may_be_document and (record is None or not (any(map(str.strip, following)) or self._is_record(record))):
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
        records = self._records_of(self._loads(text, "Export or download the file again."))
        self._has_lines = False
        return self._record_rows(self._numbered(records))

    def _records_of(self, document: Any) -> Iterable[Any]:
        """Return the records of a list, of an object that wraps one, of columns, or of an object keyed by image."""
        if not isinstance(document, dict):
            return document if isinstance(document, list) else [document]
        if self._is_record(document):
            return [document]
        if _has_all(self._find_columns(list(document)), self._required):  # pandas writes a column under each key.
            columns = {
                key: dict(enumerate(cells)) if isinstance(cells, list) else cells for key, cells in document.items()
            }
            columns = {key: cells for key, cells in columns.items() if isinstance(cells, dict)}
            numbers = dict.fromkeys(chain.from_iterable(columns.values()))
            return ({key: cells.get(number) for key, cells in columns.items()} for number in numbers)
        # A list of Danbooru's tags has objects with an id too, but under the name of an image.
        lists = [value for key, value in document.items() if re.fullmatch("[a-z]+", key) and isinstance(value, list)]
        if lists := [value for value in lists if value and self._is_record(value[0])]:
            return max(lists, key=len)
        return (self._keyed_record(key, value) for key, value in document.items())

    def _is_record(self, value: Any) -> bool:
        """Whether a JSON value is an object with a plain value for one of the first required group of roles."""
        if not isinstance(value, dict):
            return False
        found = self._find_columns(list(value))
        cells = list(value.values())
        return any(isinstance(cells[found[role][0]], str | int) for role in self._required[0] if role in found)

    def _keyed_record(self, key: str, value: Any) -> dict[str, Any]:
        """Make a record in which `key` has the first role, unless `value` has that role itself."""
        role, names = next(iter(self._columns.items()))
        if not isinstance(value, dict) or all(isinstance(cell, list) for cell in value.values()):
            has_roles = isinstance(value, dict) and self._find_columns(list(value))
            value = value if has_roles else {self._columns[self._last or role][0]: value}
        return value if role in self._find_columns(list(value)) else {names[0]: key} | value

    def _numbered(self, records: Iterable[Any]) -> Iterator[dict[str, Any]]:
        for number, record in enumerate(records, 1):
            self.line = number
            if not isinstance(record, dict):
                raise self.error("this is not a JSON object. Write a list of objects, or an object keyed by image.")
            yield record

    def _record_rows(self, records: Iterable[dict[str, Any]]) -> Iterator[tuple[Any, ...]]:
        # Each record is its own header, since some writers leave out the keys that have no value.
        picker = functools.lru_cache(maxsize=256)(self._picker)
        for record in records:
            yield picker(tuple(record))([*record.values(), ""])
        if not _has_all(self.headers, self._required_beside_others):
            raise self.missing_columns("no record has such keys")

    def _parquet_rows(self) -> Iterator[tuple[Any, ...]]:
        import pyarrow.parquet  # It takes a while to import, and most tables are text.

        self._has_lines = False
        try:
            with pyarrow.parquet.ParquetFile(self.path) as file:
                # Bytes are images, as in Hugging Face's `image` column. They name no file, and are far too large.
                header = [column.name for column in file.schema_arrow if "binary" not in str(column.type)]
                found = self._find_columns(header)
                if not _has_all(found, self._required_beside_others):
                    has = f"it has `{','.join(header)[:200]}`"
                    if len(header) < len(file.schema_arrow):
                        has += ". Images within a table are not read"
                    raise self.missing_columns(has)
                pick = self._picker(header)
                wanted = set(chain.from_iterable(found.values()))
                needs_all = self._others is not None and self._others not in found
                names = [name for index, name in enumerate(header) if needs_all or index in wanted]
                for batch in file.iter_batches(_BATCH, columns=names, use_threads=False):
                    stop.check()
                    columns = batch.to_pydict()
                    blank = [""] * batch.num_rows
                    for cells in zip(*(columns.get(name, blank) for name in header), blank, strict=True):
                        self.line += 1
                        yield pick(cells)
        except OSError as error:
            raise decoding.unreadable(self.path, error) from None
        except pyarrow.ArrowException as error:
            raise InputError(
                f"{self.path} is not a whole Parquet file ({error}). Download or export it again."
            ) from None


def _has_all(found: Collection[str], required: Sequence[Collection[str]]) -> bool:
    return all(any(role in found for role in group) for group in required)


@functools.lru_cache(maxsize=4096)
def _header_key(header: str) -> str:
    """Reduce a header to its letters and digits, so that `File Name` matches `file_name`."""
    return re.sub(r"[\W_]", "", decoding.fold(header)) or header.strip() or "\0"
