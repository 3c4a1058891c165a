"""From a manifest's texts to validated settings, with every fault traced to its line."""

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

from jtp_dist.manifest.base import Settings
from jtp_dist.manifest.nodes import QUOTE_IT, Node
from jtp_dist.manifest.settings import Recipe, TagSettings

S = TypeVar("S", bound=Settings)

_LABEL_LISTS = ("implies", "positive", "ignore", "hard_negatives")
_CURLY_QUOTED = re.compile("[“‘„].*[”’“]")


def suggestion(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word.lower(), list(known), n=1)
    return f'; did you mean "{close[0]}"?' if close else ""


def mapping(node: Node, what: str) -> dict[str, Node]:
    if node.is_null:
        return {}
    if not isinstance(node.value, dict):
        raise node.error(f'{what} must be "key: value" pairs, with a space after each colon')
    return node.value


def entries(node: Node, what: str) -> list[Node]:
    if not isinstance(node.value, list):
        raise node.error(f'{what} must be a list: [a, b], or one "- entry" per line')
    return node.value


def label(node: Node) -> str:
    """A tag or a label, exactly as it was typed."""
    if not isinstance(node.value, str):
        raise node.error(f"YAML reads a list or a mapping here, where a tag belongs. {QUOTE_IT}")
    if node.mangled or not node.value.strip():
        raise node.error(f"a tag is missing or badly indented here, or YAML took it for its own syntax. {QUOTE_IT}")
    if node.bare and _CURLY_QUOTED.fullmatch(node.value):
        raise node.error(f"{node.value} is in curly quotes, which YAML keeps. Use straight quotes.")
    return node.value


def path(node: Node, key: str) -> Path:
    """An absolute path, with `~` and `${VAR}` expanded."""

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
    spellings = [slashed, *(unicodedata.normalize(form, slashed) for form in ("NFC", "NFD"))]
    choices = [
        absolute(re.sub(r"\$\{(\w+)\}", variable, spelling), node.origin.folder)
        for spelling in dict.fromkeys([*(os.fsdecode(spelling.encode()) for spelling in spellings), written])
    ]
    return next((choice for choice in choices if os.path.lexists(choice)), choices[0])


def absolute(written: str | Path, folder: Path) -> Path:
    """Links stay as they are, except before "..", where only the disk knows what is meant."""
    parts = (folder / os.path.expanduser(written)).parts
    resolved = max((index + 1 for index, part in enumerate(parts) if part == ".."), default=1)
    return Path(os.path.realpath(Path(*parts[:resolved])), *parts[resolved:])


def check_keys(model: type[Settings], nodes: dict[str, Node]) -> None:
    known = _types(model)
    for key, node in nodes.items():
        if key in known:
            continue
        if model is Recipe and key in _types(TagSettings):
            raise node.error(f'a candidate cannot set "{key}": a tag\'s candidates share it. Set it on the tag.')
        if ":" in key:
            raise node.error(f'unknown key "{key}"; put a space after the colon')
        if model is not TagSettings and "lr" not in known and key in _types(TagSettings):
            raise node.error(f'unknown key "{key}" here; it belongs in a tag or under "defaults"')
        if node.is_null and not suggestion(key, known):
            raise node.error(f'unknown key "{key}". If it is the rest of a value with a comma, quote that value.')
        cure = suggestion(key, known) or f"; the keys here are {', '.join(known)}"
        raise node.error(f'unknown key "{key}"{cure}')


def plain(model: type[Settings], nodes: dict[str, Node]) -> dict[str, Any]:
    """The values that `model` is validated from. Numbers are still text, which pydantic then reads."""
    check_keys(model, nodes)
    return {key: _value(key, node, _types(model)[key]) for key, node in nodes.items()}


def validated(model: type[S], values: dict[str, Any], nodes: dict[str, Node], whole: Node) -> S:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        fault = error.errors()[0]
    key = str(fault["loc"][0]) if fault["loc"] else ""
    cause = fault["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if fault["type"] == "missing":
        raise whole.error(f'the key "{key}" is missing; add it')
    if key not in nodes:
        raise whole.error(cause)
    if fault["type"] == "value_error":
        raise nodes[key].error(f"{key}: {cause}")
    raise nodes[key].error(f'{key} cannot be "{str(fault["input"])[:80]}": {cause.partition(", unable")[0]}')


def build(model: type[S], node: Node, what: str) -> S:
    nodes = mapping(node, what)
    return validated(model, plain(model, nodes), nodes, node)


@functools.cache
def _types(model: type[Settings]) -> dict[str, tuple[Any, ...]]:
    """Each key's type, and the types that it is made of."""
    return {key: (field.annotation, *get_args(field.annotation)) for key, field in model.model_fields.items()}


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
    one = label(node)
    if node.bare and re.search(",(?!_)", one):
        raise node.error(f"{key}: write [{one}] for several labels, or quote it if it is one")
    return (one,)
