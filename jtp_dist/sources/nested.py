"""Find labels in JSON values, and in lists as Python and NumPy print them."""

import ast
import functools
import json
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

Written = str | tuple[str, ...]  # A text that has yet to be split, or the items of a list.

# A name with a score counts as a label from this score on.
MIN_SCORE = 0.5
# gallery-dl's and Danbooru's keys for one category of labels. `tags_count` and the like hold none.
_BY_CATEGORY = re.compile(r"(?:tag_string|tags)_(?!count|locked)[a-z]+", re.IGNORECASE)

_NAME_KEYS = ("name", "tag", "label")
_SCORE_KEYS = ("score", "confidence", "probability")
_STRING = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_PRINTED = re.compile(r"""(?:array\()?[\[({][\s\[({]*(?:(?:np\.str_\()?['"]|[\])}]+$)""")
_BETWEEN_STRINGS = re.compile(r"(?:[\s,\[\](){}]|array|np\.str_|dtype=(?:object)?|None|null|nan)*")
_DTYPE = re.compile(r"dtype='[^']*'\)$")


class BrokenList(ValueError):
    """A text begins and ends as a printed list, and is none."""


def written_in(value: Any) -> Written:
    """Return the labels in a cell or a JSON value. Raise BrokenList for a printed list that cannot be read."""
    if isinstance(value, str):
        text = value.strip()
        return _printed(text) if text.endswith(("]", ")", "}")) and _PRINTED.match(text) else text
    if isinstance(value, dict) and value and all(isinstance(text, str) for text in value.values()):
        if value.keys().isdisjoint(_NAME_KEYS):
            return "\n".join(value.values()).strip()  # A text for each category.
    elif isinstance(value, list):
        try:
            return tuple(map(sys.intern, value))
        except TypeError:
            pass
    return tuple(map(sys.intern, _names(value)))


@functools.lru_cache(maxsize=256)
def has_categories(keys: tuple[str, ...]) -> bool:
    return any(map(_BY_CATEGORY.fullmatch, keys))


def by_category(record: Mapping[str, Any]) -> Written:
    """Join the labels that a record holds under keys such as `tag_string_general` and `tags_artist`."""
    return written_in({key: value for key, value in record.items() if value and _BY_CATEGORY.fullmatch(key)})


def _printed(text: str) -> Written:
    # NumPy prints no commas, so Python would join its strings into one.
    items = _DTYPE.sub("", text)
    try:
        if _BETWEEN_STRINGS.fullmatch(_STRING.sub("", items)):
            return tuple(sys.intern(_unquoted(item)) for item in _STRING.findall(items))
        try:
            return written_in(json.loads(text))
        except ValueError:
            return written_in(ast.literal_eval(text))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if text.startswith(("['", '["')) and text.endswith("]"):
            cause = "was shortened with ... when it was printed" if "..." in text else "cannot be read"
            raise BrokenList(f"the list {text[:80]} {cause}. Write its labels with commas between.") from None
        return text


def _unquoted(item: str) -> str:
    if "\\" not in item:
        return item[1:-1]
    return str(json.loads(item) if item[0] == '"' and "\\x" not in item else ast.literal_eval(item))


def _is_name_with_score(value: Any) -> bool:
    if isinstance(value, list):  # JSON has no pairs, and `["fox", 2020]` is two labels.
        return len(value) == 2 and isinstance(value[1], float) and 0 <= value[1] <= 1
    return isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], int | float)


def _names(value: Any) -> Iterator[str]:
    """Yield the labels in lists of names or of objects, in lists by category, and in scores by name."""
    stack = [value]
    while stack:
        value = stack.pop()
        if _is_name_with_score(value):
            if value[1] >= MIN_SCORE:
                yield str(value[0])
        elif isinstance(value, list | tuple | set):
            stack += reversed(sorted(value, key=str) if isinstance(value, set) else value)
        elif isinstance(value, dict):
            if by_status := value.get("display_tags", value.get("storage_tags")):
                stack.append(by_status.get("0") if isinstance(by_status, dict) else None)  # Hydrus's current tags.
            elif key := next((key for key in _NAME_KEYS if isinstance(value.get(key), str)), None):
                score = next((value[key] for key in _SCORE_KEYS if isinstance(value.get(key), float)), 1)
                stack += [] if "storage_tags" in value or "display_tags" in value else [(value[key], score)]
            else:
                stack += [item if isinstance(item[1], int | float) else item[1] for item in reversed(value.items())]
        elif value is not None and value == value:  # pandas fills a gap with NaN.
            yield str(value)
