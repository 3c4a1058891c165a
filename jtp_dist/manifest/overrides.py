"""`--set KEY=VALUE`, applied to a manifest's tree before anything is validated."""

import re
from dataclasses import replace
from pathlib import Path

from jtp_dist.errors import InputError
from jtp_dist.manifest.nodes import MAX_DEPTH, Node, Origin, parse
from jtp_dist.manifest.values import suggestion
from jtp_dist.storage.decoding import name_as_text

# The first form lets a tag's name hold "=", as in tags.=_=.lr=1e-3.
_ASSIGNMENT = re.compile(r"(tags\.[^.]+\.\w+|[^=]+)=(.*)", re.DOTALL)


def override(root: Node, assignment: str) -> Node:
    """Return a copy of the tree `root` with one `KEY=VALUE` applied. Dots in the key lead into nested values."""
    origin = Origin(f"--set {assignment}", Path.cwd(), has_lines=False)
    found = _ASSIGNMENT.fullmatch(name_as_text(assignment))
    if not found or found[1].count(".") > MAX_DEPTH:
        raise InputError(f"{origin.name}: expected KEY=VALUE, such as defaults.lr=3e-4")
    return _assign(root, found[1].strip().split("."), parse(found[2], origin), ())


def _assign(node: Node, keys: list[str], value: Node, parent_keys: tuple[str, ...]) -> Node:
    """Copy `node` with `value` at the path `keys`. Nodes are copied because YAML aliases may share them."""
    if not keys:
        return value
    if isinstance(node.value, list):
        entries = list(node.value)
        names = [_tag_name(entry) for entry in entries] if parent_keys == ("tags",) else []
        index, rest = _select_entry(keys, names, len(entries), value)
        if names and rest and isinstance(entries[index].value, str):
            entries[index] = replace(entries[index], value={"name": entries[index]}, bare=False)
        entries[index] = _assign(entries[index], rest, value, (*parent_keys, keys[0]))
        return replace(node, value=entries)
    if isinstance(node.value, str) and not node.is_null:
        raise value.error(f'{".".join(parent_keys)} is a single value, so it has no "{keys[0]}"')
    children = dict(node.value) if isinstance(node.value, dict) else {}
    child = children.get(keys[0], Node({}, value.origin, value.line))
    children[keys[0]] = _assign(child, keys[1:], value, (*parent_keys, keys[0]))
    return replace(node, value=children, bare=False)


def _tag_name(tag: Node) -> str:
    name = tag.value.get("name", tag).value if isinstance(tag.value, dict) else tag.value
    return "_".join(name.split()) if isinstance(name, str) else ""


def _select_entry(keys: list[str], names: list[str], count: int, value: Node) -> tuple[int, list[str]]:
    """Return the index of the list entry that the first keys select, and the remaining keys.

    A tag's name takes precedence over an index, and spans several keys if the name holds dots.
    """
    for used in range(len(keys), 0, -1):
        name = "_".join(".".join(keys[:used]).split())
        if name in names:
            return names.index(name), keys[used:]
    if re.fullmatch(r"[0-9]{1,9}", keys[0]) and int(keys[0]) < count:
        return int(keys[0]), keys[1:]
    if names:
        raise value.error(f'the manifest has no tag "{keys[0]}"{suggestion(keys[0], names)}')
    raise value.error(f'the list has no entry "{keys[0]}"; it has {count}, numbered from 0')
