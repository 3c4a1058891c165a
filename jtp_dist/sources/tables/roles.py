"""Tell what a table's columns mean, by their headers."""

import functools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from jtp_dist.sources.nested import value_at
from jtp_dist.storage.decoding import fold


class Roles:
    """A role is what a column means, such as "path". `columns` maps each role to its possible headers, by preference.

    A header with dots, such as `file.md5`, also leads into a record's objects. A table must have a role from each
    group in `required`. Only the cells of the role `last` may hold objects.
    """

    def __init__(
        self, columns: Mapping[str, Sequence[str]], required: Sequence[Collection[str]], last: str | None
    ) -> None:
        self.columns = columns
        self.required = required
        self.last = last or ""
        self.inner_headers = [name for names in columns.values() for name in names if "." in name]
        self._outer_keys = {name.partition(".")[0] for name in self.inner_headers}
        plain = {header_key(name) for role, names in columns.items() if role != last for name in names}
        self._plain = plain.difference(map(header_key, columns.get(self.last, ())))

    def find(self, header: Sequence[str]) -> dict[str, list[int]]:
        """Map each role that `header` has to the columns with its most preferred name that no earlier role took."""
        positions: dict[str, list[int]] = {}
        for index, name in enumerate(header):
            positions.setdefault(header_key(name), []).append(index)
        found = {}
        for role, names in self.columns.items():
            if key := next((key for key in map(header_key, names) if key in positions), None):
                found[role] = positions.pop(key)
        return found

    def needs_plain_value(self, header: str) -> bool:
        """Whether an object under this header would be mistaken for a role's value, as e621's `file` for a path."""
        return header_key(header) in self._plain

    def fields(self, record: dict[str, Any]) -> dict[str, Any]:
        """Return a record's values by header, with those within its objects that a role names."""
        objects = [key for key, value in record.items() if type(value) is dict]
        if not objects:
            return record
        fields = dict(record)
        for key in filter(self.needs_plain_value, objects):
            del fields[key]
        for name in () if self._outer_keys.isdisjoint(objects) else self.inner_headers:
            if (value := value_at(record, name, ...)) is not ...:
                fields[name] = value
        return fields

    def is_record(self, value: Any) -> bool:
        """Whether a JSON value is an object with a plain value for one of the first required group of roles."""
        if not isinstance(value, dict):
            return False
        fields = self.fields(value)
        found = self.find(list(fields))
        cells = list(fields.values())
        return any(isinstance(cells[found[role][0]], str | int | float) for role in self.required[0] if role in found)


def has_all(found: Collection[str], required: Sequence[Collection[str]]) -> bool:
    return all(any(role in found for role in group) for group in required)


@functools.lru_cache(maxsize=4096)
def header_key(header: str) -> str:
    """Reduce a header to its letters and digits, so that `File Name` matches `file_name`."""
    return re.sub(r"[\W_]", "", fold(header)) or header.strip() or "\0"
