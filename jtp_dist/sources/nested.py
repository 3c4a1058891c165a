"""Find labels in JSON values and records, and in lists as Python and NumPy print them."""

import ast
import functools
import json
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

Written = str | tuple[str, ...]  # A text that has yet to be split, or the items of a list.

# A name with a score counts as a label from this score on.
MIN_SCORE = 0.5
DOUBTFUL_SCORE = 0.35  # The usual threshold of taggers, whose users take a label from there on for a yes.
# The keys of a record that hold a list. The first two are forms of the same list, and so are its categories.
LIST_KEYS = ("tag_string", "tags", "labels", "keywords", "hashtags")
CAPTION_KEYS = ("caption", "text")
ANNOTATION_KEYS = ("annotations", "shapes", "ground_truth")  # Those of labelling tools.
PARENT_KEYS = ("parent_id", "relationships.parent_id")
BY_CATEGORY = "by category"
NOTHING = frozenset({"", "none", "null", "nan", "na", "n/a", "\\n", "-"})  # How programs and people write a gap.

# gallery-dl's and Danbooru's keys for one category of labels. `tags_count` and the like hold none.
_CATEGORY = re.compile(r"(?:tag_string|tags)_(?!count|locked)[a-z]+")
_SERVICE = re.compile(r"\btags?\b|^ptr$")  # Users name Hydrus's services, as in "my tags". `search_tags` is none.
_NO_SERVICE = re.compile("url|note|time")
_WRAPPERS = ("post", "metadata", "meta", "data")
_NAME_KEYS = ("name", "tag", "label", "tag_name", "class", "text", "title", "description", "value")
_SCORE_KEYS = ("confidence", "probability", "score")
_SCORE_LISTS = ("confidences", "probabilities", "scores")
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


class Stated(NamedTuple):
    """What a cell or a record says of its image."""

    lists: dict[str, Written]  # By the key that holds each. None of them is empty.
    answered: tuple[str, ...] = ()  # The names whose score is a yes or a no.
    doubtful: tuple[str, ...] = ()  # Those whose score is neither.

    def __bool__(self) -> bool:
        return bool(self.lists or self.answered or self.doubtful)


def usual_style(key: str) -> str | None:
    """Return the style of the texts under a key of `Stated.lists`, if a tool is known to write them."""
    return "spaces" if key in ("tag_string", BY_CATEGORY) else None


def written_in(value: Any) -> Written:
    """Return the labels in a cell or a JSON value. Raise BrokenList for a printed list that cannot be read."""
    return _read(value)[0]


def in_values(values: Mapping[str, Any]) -> Stated:
    """Read cells or JSON values, each of which is known to hold labels."""
    lists = {}
    answered: list[str] = []
    doubtful: list[str] = []
    for key, value in values.items():
        written, scores = _read(value)
        for name, score in scores:
            (answered if score >= MIN_SCORE or score < DOUBTFUL_SCORE else doubtful).append(name)
        if written:
            lists[key] = written
    return Stated(lists, tuple(answered), tuple(doubtful))


def in_record(record: Any, with_caption: bool = True) -> Stated:
    """Read a JSON sidecar, or several cells of a row. All of its lists count, so that none can hide another."""
    if isinstance(record, list):
        # ExifTool wraps its object in a list.
        wrapped = in_record(record[0], with_caption) if len(record) == 1 and isinstance(record[0], dict) else None
        return wrapped or in_values({"list": record})
    if not isinstance(record, dict):
        return Stated({})
    filled = {key.lower(): value for key, value in record.items() if value and isinstance(value, str | list | dict)}
    values: dict[str, Any] = {}
    for key, meaning in label_keys(tuple(filled)).items():
        if meaning == BY_CATEGORY:
            values.setdefault(meaning, {})[key] = filled[key]
        elif meaning in _SCORE_LISTS:
            values = {each: _with_scores(names, filled[key]) for each, names in values.items()}
        else:
            values[meaning] = filled[key]
    if services := _services(filled):
        values["list"] = services
    if values:
        return in_values(values)
    for key in ("label", *ANNOTATION_KEYS, *(CAPTION_KEYS if with_caption else ())):
        if key in filled:
            return in_values({key: filled[key]})
    # Any other object within the record is about something else, such as the post's author.
    wrapped_values = (
        value for key, value in filled.items() if key in _WRAPPERS or (len(record) == 1 and "url" not in key)
    )
    return next(filter(None, (in_record(value, with_caption) for value in wrapped_values)), Stated({}))


@functools.lru_cache(maxsize=256)
def label_keys(keys: tuple[str, ...]) -> dict[str, str]:
    """Map those of a record's keys that hold lists of labels, or their scores, to what each of them means."""
    spelt = {re.sub(r"[\s.]+", "_", key.strip().lower()): key for key in keys}
    found = {spelt[name]: name for name in LIST_KEYS[:2] if name in spelt}
    found = dict(list(found.items())[:1]) or {spelt[name]: BY_CATEGORY for name in spelt if _CATEGORY.fullmatch(name)}
    found |= {spelt[name]: name for name in LIST_KEYS[2:] if name in spelt}
    return found | {spelt[name]: name for name in _SCORE_LISTS if name in spelt and found}


def post_id(cell: Any) -> str | None:
    """Return the id of a post in one spelling, or None for a gap."""
    # A column of numbers with gaps comes out of pandas as 100.0, and Danbooru's "no parent" is 0.
    text = str(cell or "").strip().lower().removesuffix(".0").lstrip("0")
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


def _read(value: Any) -> tuple[Written, Sequence[tuple[str, float]]]:
    """Return a value's labels, and the names in it that have a score, with their scores."""
    value = _parsed(value)
    if isinstance(value, str):
        return value, ()
    if isinstance(value, list) and set(map(type, value)) == {str}:
        return _without_namespaces(tuple(map(sys.intern, value))), ()
    if isinstance(value, dict) and set(map(type, value.values())) == {str} and not _name_and_score(value):
        return "\n".join(value.values()).strip(), ()  # A text for each category.
    names = [(sys.intern(name), score) for name, score in _names(value)]
    written = tuple(name for name, score in names if score is None or score >= MIN_SCORE)
    return written, [(name, score) for name, score in names if score is not None]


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


def _with_scores(names: Any, scores: Any) -> Any:
    """Pair a list of names with the list of their scores. Any other value stays as it is."""
    names = _parsed(names)
    if isinstance(scores, str):
        scores = [float(number) for number in _NUMBER.findall(scores)]
    is_parallel = isinstance(names, list) and isinstance(scores, list) and len(names) == len(scores)
    return list(zip(names, scores, strict=True)) if is_parallel and all(map(_is_number, scores)) else names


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
    return name, next((fields[key] for key in _SCORE_KEYS if _is_number(fields.get(key))), None)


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
