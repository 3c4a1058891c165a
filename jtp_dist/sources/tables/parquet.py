"""Stream chosen columns from a Parquet file, in batches whose size is known before they are unpacked."""

import json
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.compute
import pyarrow.parquet

from jtp_dist.errors import InputError
from jtp_dist.runtime import stop
from jtp_dist.sources import nested
from jtp_dist.sources.tables.roles import Roles
from jtp_dist.storage import decoding

MAX_MEAN_CELL = 16 * 2**10  # Bytes, over the cells of a column in a row group. A booru's tags take about 500.

_BATCH = 4096  # Rows that are turned into Python values at once.
_BATCH_BYTES = 64 * 2**20


@contextmanager
def opened(path: Path) -> Iterator["ParquetTable"]:
    """Open a Parquet file, and turn any fault in reading it into an InputError."""
    try:
        with path.open("rb") as file:
            yield ParquetTable(path, file)
    except nested.BrokenList as fault:
        raise InputError(f"{path}: {fault}") from None
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        if isinstance(error, OSError) and error.errno:  # pyarrow raises one without a number for a damaged page.
            raise decoding.unreadable(path, error) from None
        cause = " ".join(str(error).split())[:200].encode("ascii", "replace").decode()
        raise InputError(f"{path} is not a whole Parquet file ({cause}). Download or export it again.") from None


class ParquetTable:
    def __init__(self, path: Path, file: Any) -> None:
        self._path = path
        self._stored = path.stat().st_size
        self._file = file
        self._table = pyarrow.parquet.ParquetFile(file, page_checksum_verification=True)
        self._schema = self._table.schema_arrow
        self._leaves: list[str] = [column.path for column in self._table.schema]  # Such as `tags.list.element`.
        # Bytes are images, as in Hugging Face's `image` column. They name no file, and are far too large.
        self._columns = [column for column in self._schema if "binary" not in str(column.type)]
        self.has_images = len(self._columns) < len(self._schema)

    def header(self, roles: Roles) -> list[str]:
        """Return the headers of the columns, and of the fields within them that a role names."""
        names = [column.name for column in self._columns]
        objects = {column.name for column in self._columns if pyarrow.types.is_struct(column.type)}
        inner = [name for name in roles.inner_headers if name.partition(".")[0] in objects and self._within([name])]
        return [name for name in names if name not in objects or not roles.needs_plain_value(name)] + inner

    def batches(self, names: Sequence[str], of_labels: Collection[str | None]) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yield counts of rows, with their cells by header. In the columns `of_labels`, class numbers become names."""
        decoding.check_packing(self._path, self._stored, rows=self._table.metadata.num_rows)
        classes = {name: self._class_names(name) for name in names if name in of_labels}
        leaves = self._within(names)
        dictionaries = pyarrow.parquet.ParquetFile(
            self._file, metadata=self._table.metadata, read_dictionary=leaves, page_checksum_verification=True
        )
        unpacked = count = 0
        for group in range(self._table.num_row_groups):
            self._check_cells(group, leaves)
            # Any value of a dictionary may fill every row. Read as they are stored, the first rows bring them all.
            first = islice(dictionaries.iter_batches(_BATCH, [group], names, use_threads=False), 1)
            size = _BATCH_BYTES // max(map(self._longest_text, first), default=1)
            for batch in self._table.iter_batches(min(size, _BATCH), [group], names, use_threads=False):
                stop.check()
                self._longest_text(batch)
                columns = {name: _column(batch, name) for name in names}
                # A column of one number packs to nothing, however real it is.
                unpacked += sum(each.nbytes for each in columns.values() if not pyarrow.types.is_primitive(each.type))
                decoding.check_packing(self._path, self._stored, unpacked)
                cells = {name: column.to_pylist() for name, column in columns.items()}
                for name in filter(classes.get, classes):  # Each is a list, so that a name is never split.
                    cells[name] = [[nested.with_class_names(cell, classes[name])] for cell in cells[name]]
                count += batch.num_rows
                yield batch.num_rows, cells
        if count != self._table.metadata.num_rows:
            raise ValueError(f"it has {count:,} of its {self._table.metadata.num_rows:,} rows")

    def _within(self, names: Sequence[str]) -> list[str]:
        starts = tuple(f"{name}." for name in names)
        return [leaf for leaf in self._leaves if f"{leaf}.".startswith(starts)]

    def _check_cells(self, group: int, leaves: Collection[str]) -> None:
        """Refuse huge cells by the sizes in the footer, since a page is unpacked whole."""
        rows = self._table.metadata.row_group(group)
        limit = decoding.MAX_UNPACKED + MAX_MEAN_CELL * rows.num_rows
        if rows.total_byte_size <= limit:  # pyarrow aborts the process on some damage to a column's own sizes.
            return
        for leaf in leaves:
            if (size := rows.column(self._leaves.index(leaf)).total_uncompressed_size) > limit:
                raise InputError(
                    f'{self._path}: "{leaf}" holds {size >> 20:,} MiB in {rows.num_rows:,} rows, '
                    f"and the limit is {MAX_MEAN_CELL >> 10} KiB for the average cell. Remove the huge cells."
                )

    def _longest_text(self, batch: Any) -> int:
        """Return the bytes of the longest text in a batch, or at least 1. Refuse one that is past the limit."""
        longest = 1
        arrays = list(batch.columns)
        for array in arrays:
            if pyarrow.types.is_dictionary(array.type):
                arrays.append(array.dictionary)
            elif pyarrow.types.is_struct(array.type):
                arrays += array.flatten()
            elif pyarrow.types.is_nested(array.type):
                arrays.append(array.values)
            elif array.type in (pyarrow.string(), pyarrow.large_string()):
                longest = max(longest, pyarrow.compute.max(pyarrow.compute.binary_length(array)).as_py() or 0)
        if longest > decoding.MAX_LINE:
            raise InputError(
                f"{self._path} has a cell of {longest:,} bytes, and the limit is {decoding.MAX_LINE:,}. Shorten it."
            )
        return longest

    def _class_names(self, name: str) -> Sequence[Any]:
        """Return the names that Hugging Face's `datasets` keeps in the schema for a column of class numbers."""
        feature = nested.value_at(json.loads((self._schema.metadata or {}).get(b"huggingface", "{}")), "info.features")
        for key in [*name.split("."), "names"]:
            while isinstance(feature, list | dict) and key not in feature:  # A list is wrapped in one of two ways.
                feature = feature.get("feature") if isinstance(feature, dict) else next(iter(feature), None)
            feature = nested.value_at(feature, key)
        return feature if isinstance(feature, list) else ()


def _column(batch: Any, name: str) -> Any:
    outer, *inner = [name] if name in batch.schema.names else name.split(".")
    column = pyarrow.compute.struct_field(batch[outer], inner) if inner else batch[outer]
    return column.dictionary_decode() if pyarrow.types.is_dictionary(column.type) else column
