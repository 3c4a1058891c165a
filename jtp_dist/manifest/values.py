"""Convert a manifest's YAML nodes to validated settings. Every error names the line at fault."""

import difflib
import functools
import os
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from types import NoneType
from typing import Any, TypeVar, get_args

from pydantic import ValidationError

from jtp_dist.manifest import invisible
from jtp_dist.manifest.nodes import QUOTE_IT, Node
from jtp_dist.manifest.settings import Recipe, Tag, TagRule, TagSettings
from jtp_dist.storage.documents import Settings

S = TypeVar("S", bound=Settings)

_LABEL_LISTS = ("implies", "positive", "ignore", "hard_negatives", "match", "exclude")
_CURLY_QUOTED = re.compile("[“‘„].*[”’“]")


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return a "did you mean" clause for the end of a message, or "" if no known word is close."""
    close = difflib.get_close_matches(word.lower(), list(known), n=1)
    return f'; did you mean "{close[0]}"?' if close else ""


def mapping(node: Node, what: str) -> dict[str, Node]:
    """Return a mapping's nodes by key, or raise an error that calls the node `what`. Null is an empty mapping."""
    if node.is_null:
        return {}
    if not isinstance(node.value, dict):
        raise node.error(f'{what} must be "key: value" pairs, with a space after each colon')
    return node.value


def entries(node: Node, what: str) -> list[Node]:
    """Return a list's nodes, or raise an error that calls the node `what`."""
    if not isinstance(node.value, list):
        raise node.error(f'{what} must be a list: [a, b], or one "- entry" per line')
    return node.value


def label(node: Node) -> str:
    """Return a tag or a label exactly as typed, or raise an error if YAML may have changed it."""
    if not isinstance(node.value, str):
        raise node.error(f"YAML reads a list or a mapping here, where a tag belongs. {QUOTE_IT}")
    if node.mangled or not node.value.strip():
        raise node.error(f"a tag is missing or badly indented here, or YAML took it for its own syntax. {QUOTE_IT}")
    if node.bare and _CURLY_QUOTED.fullmatch(node.value):
        raise node.error(f"{node.value} is in curly quotes, which YAML keeps. Use straight quotes.")
    if invisible.WIDTHLESS.search(node.value if node.bare else node.value[0] + node.value[-1]):
        raise node.error(f'"{node.value}" holds an invisible character. Type it again.')
    return node.value


def path(node: Node, key: str) -> Path:
    """Return an absolute path, with `~` and `${VAR}` expanded.

    Of the spellings that differ in slashes, accents or invisible characters, one that exists on disk is preferred.
    """

    def variable(found: re.Match[str]) -> str:
        # An empty variable would turn ${DATA}/train into /train.
        if not os.environ.get(found[1]):
            raise node.error(f"{key}: the environment variable {found[1]} is not set. Set it, or write the path out.")
        return os.environ[found[1]]

    if not isinstance(node.value, str) or not node.value.strip() or "\0" in node.value:
        raise node.error(f"{key} must be one path")
    # File names are UTF-8 on disk, whatever the locale says.
    written = os.fsdecode(node.value.strip().encode())
    if re.match(r"[A-Za-z]:[\\/]", written):
        raise node.error(f"{key}: {written} is on a Windows drive. Give the path that it has on this machine.")
    slashed = node.value.strip().replace("\\", "/")
    spellings = [slashed, *(unicodedata.normalize(form, slashed) for form in ("NFC", "NFD")), invisible.plain(slashed)]
    choices = [
        absolute(re.sub(r"\$\{(\w+)\}", variable, spelling), node.origin.folder)
        for spelling in dict.fromkeys([*(os.fsdecode(spelling.encode()) for spelling in spellings), written])
    ]
    return next((choice for choice in choices if os.path.lexists(choice)), choices[0])


def absolute(written: str | Path, folder: Path) -> Path:
    """Make a path absolute, starting from `folder`. Symbolic links are resolved only where ".." follows them."""
    parts = (folder / os.path.expanduser(written)).parts
    resolved = max((index + 1 for index, part in enumerate(parts) if part == ".."), default=1)
    return Path(os.path.realpath(Path(*parts[:resolved])), *parts[resolved:])


def check_keys(model: type[Settings], nodes: dict[str, Node]) -> None:
    """Raise an error, with the likeliest fix, for the first key that `model` does not have."""
    known = _types(model)
    for key, node in nodes.items():
        if key in known:
            continue
        if model is Recipe and key in _types(TagSettings):
            raise node.error(f'a candidate cannot set "{key}": a tag\'s candidates share it. Set it on the tag.')
        if model in (Tag, TagSettings) and key in _types(TagRule):
            raise node.error(f'"{key}" belongs in a rule: an entry of "tags" that has "match" and no "name"')
        if ":" in key:
            raise node.error(f'unknown key "{key}"; put a space after the colon')
        if model is not TagSettings and "lr" not in known and key in _types(TagSettings):
            raise node.error(f'unknown key "{key}" here; it belongs in a tag or under "defaults"')
        if node.is_null and not suggestion(key, known):
            raise node.error(f'unknown key "{key}". If it is the rest of a value with a comma, quote that value.')
        advice = suggestion(key, known) or f"; the keys here are {', '.join(known)}"
        raise node.error(f'unknown key "{key}"{advice}')


def to_python(model: type[Settings], nodes: dict[str, Node]) -> dict[str, Any]:
    """Convert nodes to the values from which `model` is validated. Numbers stay strings, which pydantic parses."""
    check_keys(model, nodes)
    return {key: _value(key, node, _types(model)[key]) for key, node in nodes.items()}


def validated(model: type[S], values: dict[str, Any], nodes: dict[str, Node], parent: Node) -> S:
    """Validate `values` as `model`. An error names the line of the faulty key in `nodes`, or else of `parent`."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        fault = error.errors()[0]
    key = str(fault["loc"][0]) if fault["loc"] else ""
    cause = fault["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if fault["type"] == "missing":
        raise parent.error(f'the key "{key}" is missing; add it')
    if key not in nodes:
        raise parent.error(cause)
    if fault["type"] == "value_error":
        raise nodes[key].error(f"{key}: {cause}")
    raise nodes[key].error(f'{key} cannot be "{str(fault["input"])[:80]}": {cause.partition(", unable")[0]}')


def build(model: type[S], node: Node, what: str) -> S:
    """Validate a mapping node as `model`."""
    nodes = mapping(node, what)
    return validated(model, to_python(model, nodes), nodes, node)


@functools.cache
def _types(model: type[Settings]) -> dict[str, tuple[Any, ...]]:
    """Map each key of `model` to its annotation, followed by the annotation's type arguments."""
    fields = {key: field for key, field in model.model_fields.items() if key != "rules"}  # They are written in `tags`.
    return {key: (field.annotation, *get_args(field.annotation)) for key, field in fields.items()}


def _value(key: str, node: Node, types: tuple[Any, ...]) -> Any:
    if key in _LABEL_LISTS:
        return _labels(key, node)
    if key == "name":
        return label(node)
    if isinstance(types[0], type) and issubclass(types[0], Settings):
        return build(types[0], node, key)
    if key == "init_from_tag" and (node.mangled or not node.is_null):
        return label(node)
    if node.is_null and NoneType in types:
        return None
    if node.is_null and types[0] is not str:
        raise node.error(f"{key} needs a value. Give one, or remove the key.")
    if key == "separator":  # Not stripped, since a space or a tab may be one.
        return tuple(item.value for item in (node.value if isinstance(node.value, list) else [node]))
    if key == "candidates":
        return tuple(build(Recipe, entry, "a candidate") for entry in entries(node, key))
    if Path in types:
        return path(node, key)
    if not isinstance(node.value, str):
        raise node.error(f"{key} takes one value, not a list or a mapping")
    return "" if node.is_null else node.value.strip()


def _labels(key: str, node: Node) -> tuple[str, ...]:
    if isinstance(node.value, list):
        return tuple(map(label, node.value))
    if node.value == "" and not node.mangled:
        return ()
    single = label(node)
    if node.bare and re.search(",(?!_)", single):
        raise node.error(f"{key}: write [{single}] for several labels, or quote it if it is one")
    return (single,)
