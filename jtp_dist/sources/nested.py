"""Find labels in JSON values and records, and in lists as Python and NumPy print them."""

import ast
import functools
import json
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jtp_dist.sources import scores

Written = str | tuple[str, ...]  # A text that has yet to be split, or the items of a list, which may be `Scored`.

# The keys of a record that hold a list. The first two are forms of the same list, and so are its categories.
LIST_KEYS = ("tag_string", "tags", "labels", "keywords", "hashtags")
CAPTION_KEYS = ("caption", "text")
ANNOTATION_KEYS = ("annotations", "shapes", "ground_truth")  # Those of labelling tools.
PARENT_KEYS = ("parent_id", "relationships.parent_id")
BY_CATEGORY = "by category"
ASIDE = "aside"  # Texts beside a record's lists, such as its caption. They give no labels, but the net looks into them.
NOTHING = frozenset({"", "none", "null", "nan", "na", "n/a", "\\n", "-"})  # How programs and people write a gap.

# gallery-dl's and Danbooru's keys for one category of labels. `tags_count` and the like hold none.
_CATEGORY = re.compile(r"(?:tag_string|tags)_(?!count|locked)[a-z]+")
_SERVICE = re.compile(r"\btags?\b|^ptr$")  # Users name Hydrus's services, as in "my tags". `search_tags` is none.
_NO_SERVICE = re.compile("url|note|time")
_WRAPPERS = ("post", "metadata", "meta", "data")
_NAME_KEYS = ("name", "tag", "label", "tag_name", "class", "text", "title", "description", "value")
_SCORE_LISTS = ("confidences", "probabilities", "probs", "scores")
_OTHER_KEYS = ("label", *ANNOTATION_KEYS, *CAPTION_KEYS)  # By preference, for a record without a list.
_WITHIN_ANNOTATION = ("result", "value", "choices", "taxonomy", "label", "labels", "tags")  # The ends of keys.
_NAMESPACE = re.compile(r"[A-Z][a-z]+:(?=\S)")
_CLASS_NUMBER = re.compile(r"(-?[0-9]{1,9})(?:\.0)?")
_NUMBER = re.compile(r"\d+\.?\d*(?:e-?\d+)?")
_STRING = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_PRINTED = re.compile(r"""(?:array\()?[\[({][\s\[({]*(?:(?:np\.str_\()?['"]|[\])}]+$)""")
_BETWEEN_STRINGS = re.compile(r"(?:[\s,\[\](){}]|array|np\.str_|dtype=(?:object)?|None|null|nan)*")
_DTYPE = re.compile(r"dtype='[^']*'\)$")


class BrokenList(ValueError):
    """A value is meant as a list of labels, and cannot be read as one."""


def written_in(value: Any) -> Written:
    """Return the labels in a cell or a JSON value. Raise BrokenList for a printed list that cannot be read."""
    value = _parsed(value)
    if isinstance(value, str):
        return value
    if isinstance(value, list) and set(map(type, value)) == {str}:
        return _without_namespaces(tuple(map(sys.intern, value)))
    if isinstance(value, dict) and set(map(type, value.values())) == {str} and not _name_and_score(value):
        numbers = {name: scores.number(text) for name, text in value.items()}
        if None in numbers.values():
            return "\n".join(value.values()).strip()  # A text for each category.
        value = numbers
    return tuple(
        sys.intern(name) if score is None else scores.marked(name, scores.verdict(score))
        for name, score in _names(value)
    )


def lists_in(fields: Mapping[str, Any]) -> dict[str, Written]:
    """Read the fields of a record that `label_keys` names, by their meaning. No list in the result is empty."""
    values: dict[str, Any] = {}
    asides: list[str] = []
    for key, meaning in label_keys(tuple(fields)).items():
        value = fields[key]
        if not (value and isinstance(value, str | list | dict)):  # pandas fills a gap with NaN.
            continue
        if meaning == ASIDE:
            asides += [value] if isinstance(value, str) else (name for name, _ in _names(value))
        elif meaning == BY_CATEGORY:
            values.setdefault(meaning, {})[key] = value
        elif meaning in _SCORE_LISTS:
            values = {each: _with_scores(names, value) for each, names in values.items()}
        else:
            values[meaning] = value
    lists = _not_empty(values)
    return lists | {ASIDE: tuple(asides)} if lists and asides else lists


def in_record(record: Any, with_caption: bool = True) -> dict[str, Written]:
    """Read a JSON sidecar's lists, by their keys. All of them count, so that none can hide another."""
    if isinstance(record, list):
        # ExifTool wraps its object in a list.
        wrapped = in_record(record[0], with_caption) if len(record) == 1 and isinstance(record[0], dict) else None
        return wrapped or _not_empty({"list": record})
    if not isinstance(record, dict):
        return {}
    filled = {
        key.lower(): value
        for key, value in record.items()
        if value and isinstance(value, str | list | dict) and (with_caption or key.lower() not in CAPTION_KEYS)
    }
    lists = lists_in(filled) | _not_empty({"list": _services(filled)})
    if not lists and (key := next((key for key in _OTHER_KEYS if key in filled), None)):
        lists = _not_empty({key: filled[key]})
    if "shapes" in record:  # LabelMe keeps the labels of the whole image apart.
        lists |= _not_empty({"flags": record.get("flags")})
    # Any other object within the record is about something else, such as the post's author.
    inner = (value for key, value in filled.items() if key in _WRAPPERS or (len(record) == 1 and "url" not in key))
    return lists or next(filter(None, (in_record(value, with_caption) for value in inner)), {})


def _not_empty(values: Mapping[str, Any]) -> dict[str, Written]:
    return {key: written for key, value in values.items() if (written := written_in(value))}


@functools.lru_cache(maxsize=256)
def label_keys(keys: tuple[str, ...]) -> dict[str, str]:
    """Map those of a record's keys that hold lists of labels, their scores or texts beside them, to their meaning."""
    spelt = {re.sub(r"[\s.]+", "_", key.strip().lower()): key for key in keys}
    found = {spelt[name]: name for name in LIST_KEYS[:2] if name in spelt}
    found = dict(list(found.items())[:1]) or {spelt[name]: BY_CATEGORY for name in spelt if _CATEGORY.fullmatch(name)}
    found |= {spelt[name]: name for name in LIST_KEYS[2:] if name in spelt}
    if found:
        found |= {spelt[name]: name for name in _SCORE_LISTS if name in spelt}
        found |= {spelt[name]: ASIDE for name in (*_OTHER_KEYS, "subject") if name in spelt}
    return found


def post_id(cell: Any) -> str | None:
    """Return the id of a post in one spelling, or None for a gap."""
    if not cell:
        return None
    # A column of numbers with gaps comes out of pandas as 100.0, and Danbooru's "no parent" is 0.
    text = str(cell).strip().lower().removesuffix(".0").lstrip("0")
    return None if text in NOTHING else text


def family_in(record: Any) -> tuple[str | None, str | None]:
    """Return the ids of the booru post that a sidecar describes, and of its parent, each behind the site's name."""
    record = record.get("post", record) if isinstance(record, dict) else None
    if isinstance(record, dict):
        for key in PARENT_KEYS:
            # Without such a key, an id may be that of a whole gallery.
            if (parent := value_at(record, key, ...)) is not ...:
                site = f"{record.get('category', '')}#"  # As gallery-dl names it.
                own, parent = post_id(record.get("id")), post_id(parent)
                return own and site + own, parent and site + parent
    return None, None


def value_at(record: Any, path: str, default: Any = None) -> Any:
    """Return the value that a path of keys such as `file.md5` leads to."""
    for key in path.split("."):
        if not isinstance(record, dict) or key not in record:
            return default
        record = record[key]
    return record


def with_class_names(value: Any, names: Sequence[Any]) -> Any:
    """Replace the class numbers in a value by their names. A negative number marks an unlabelled image."""
    if isinstance(value, list):
        return [with_class_names(item, names) for item in value]
    if isinstance(value, dict) and "label" in value:
        return value | {"label": with_class_names(value["label"], names)}
    found = _CLASS_NUMBER.fullmatch(str(value))
    if not found or not names or (isinstance(value, str) and value in names):
        return value
    if (number := int(found[1])) >= len(names):
        raise BrokenList(f"class {number} has no name, since only {len(names):,} are listed. Export the labels again.")
    return str(names[number]) if number >= 0 else None


def _services(record: Mapping[str, Any]) -> list[Any]:
    """Return the lists of Hydrus's tag services. One name that says "tags" shows that the lists beside it are such."""
    others = {key: value for key, value in record.items() if key not in LIST_KEYS and not isinstance(value, str)}
    if not any(map(_SERVICE.search, others)):
        return []
    return [
        value
        for key, value in others.items()
        if _SERVICE.search(key) or (isinstance(value, list) and not _NO_SERVICE.search(key))
    ]


def _with_scores(names: Any, numbers: Any) -> Any:
    """Pair a list of names with the list of their scores. Any other value stays as it is."""
    names = _parsed(names)
    if isinstance(numbers, str):
        numbers = [float(number) for number in _NUMBER.findall(numbers)]
    is_parallel = isinstance(names, list) and isinstance(numbers, list) and len(names) == len(numbers)
    return list(zip(names, numbers, strict=True)) if is_parallel and all(map(_is_number, numbers)) else names


def _without_namespaces(items: tuple[str, ...]) -> tuple[str, ...]:
    """Drop the first words of a list in which every item begins like Zerochan's `Theme:Snow`."""
    if not _NAMESPACE.match(items[0]) or not all(map(_NAMESPACE.match, items)):
        return items
    parts = [item.partition(":") for item in items]
    # `Re:Zero` alone is a name.
    return tuple(sys.intern(name) for *_, name in parts) if len({first for first, *_ in parts}) > 1 else items


def _parsed(value: Any) -> Any:
    """Return the value that a text is the print of, or else the text."""
    if not isinstance(value, str):
        return value
    text = value.strip()
    if not (text.endswith(("]", ")", "}")) and _PRINTED.match(text)):
        return text
    # NumPy prints no commas, so Python would join its strings into one.
    items = _DTYPE.sub("", text)
    try:
        if _BETWEEN_STRINGS.fullmatch(_STRING.sub("", items)):
            return [_unquoted(item) for item in _STRING.findall(items)]
        try:
            return json.loads(text)
        except ValueError:
            return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if text.startswith(("['", '["')) and text.endswith("]"):
            cause = "was shortened with ... when it was printed" if "..." in text else "cannot be read"
            raise BrokenList(f"the list {text[:80]} {cause}. Write its labels with commas between.") from None
        return text


def _unquoted(item: str) -> str:
    if "\\" not in item:
        return item[1:-1]
    return str(json.loads(item) if item[0] == '"' and "\\x" not in item else ast.literal_eval(item))


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)


def _is_name_with_score(value: Any) -> bool:
    if isinstance(value, list):  # JSON has no pairs, and `["fox", 2020]` is two labels.
        return len(value) == 2 and isinstance(value[0], str) and _is_number(value[1]) and 0 <= value[1] <= 1
    return isinstance(value, tuple) and len(value) == 2 and _is_number(value[1])


def _name_and_score(value: Mapping[Any, Any]) -> tuple[str, float | None] | None:
    """Return what an object such as `{"name": "fox", "confidence": 0.9}` says, or None for another kind of object."""
    fields = {str(key).lower(): field for key, field in value.items()}
    name = next((fields[key] for key in _NAME_KEYS if isinstance(fields.get(key), str)), None)
    if name is None:
        return None
    for key in scores.KEYS:
        if key in fields and (score := scores.number(fields[key])) is not None:
            # Rekognition and Imagga give their confidence in percent. A larger "score" counts votes.
            return name, score / 100 if score > 1 and key != "score" else score
    return name, None


def _names(value: Any) -> Iterator[tuple[str, float | None]]:
    """Yield the labels in a value, each with its score if it has one."""
    stack = [(value, False)]  # With each value, whether it lies in a list.
    while stack:
        value, in_list = stack.pop()
        inner: Sequence[Any] = ()
        if _is_name_with_score(value):
            yield str(value[0]), value[1]
        elif isinstance(value, list | tuple | set):
            inner = sorted(value, key=str) if isinstance(value, set) else value
            in_list = True
        elif not isinstance(value, dict):
            if value is not None and value == value:  # pandas fills a gap with NaN.
                yield str(value), None
        elif "display_tags" in value or "storage_tags" in value:  # Hydrus's statuses: 0 is current, and 1 pending.
            inner = [value_at(value.get("display_tags") or value.get("storage_tags"), status) for status in "01"]
        elif named := _name_and_score(value):
            yield named
        elif not in_list:  # Scores by name, or lists by category. `_cls` is FiftyOne's name of a type.
            inner = [item if _is_number(item[1]) else item[1] for item in value.items() if item[0] != "_cls"]
        elif all(map(_is_number, value.values())) and "label" not in value:
            inner = list(value.items())
        elif not value.get("was_cancelled"):  # An annotation, most of whose fields say who made it, and where.
            inner = [field for key, field in value.items() if str(key).endswith(_WITHIN_ANNOTATION)]
        stack += [(item, in_list) for item in reversed(inner)]
