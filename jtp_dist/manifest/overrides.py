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
    origin = Origin(f"--set {assignment}", Path.cwd(), has_lines=False)
    found = _ASSIGNMENT.fullmatch(name_as_text(assignment))
    if not found or found[1].count(".") > MAX_DEPTH:
        raise InputError(f"{origin.name}: expected KEY=VALUE, such as defaults.lr=3e-4")
    return _with(root, found[1].strip().split("."), parse(found[2], origin), ())


def _with(node: Node, keys: list[str], value: Node, above: tuple[str, ...]) -> Node:
    """A copy of `node` with `value` under `keys`. A copy, because an alias may share the node with other places."""
    if not keys:
        return value
    if isinstance(node.value, list):
        entries = list(node.value)
        names = [_name(entry) for entry in entries] if above == ("tags",) else []
        index, rest = _entry(keys, names, len(entries), value)
        if names and rest and isinstance(entries[index].value, str):
            entries[index] = replace(entries[index], value={"name": entries[index]}, bare=False)
        entries[index] = _with(entries[index], rest, value, (*above, keys[0]))
        return replace(node, value=entries)
    if isinstance(node.value, str) and not node.is_null:
        raise value.error(f'{".".join(above)} is a single value, so it has no "{keys[0]}"')
    children = dict(node.value) if isinstance(node.value, dict) else {}
    child = children.get(keys[0], Node({}, value.origin, value.line))
    children[keys[0]] = _with(child, keys[1:], value, (*above, keys[0]))
    return replace(node, value=children, bare=False)


def _name(tag: Node) -> str:
    name = tag.value.get("name", tag).value if isinstance(tag.value, dict) else tag.value
    return "_".join(name.split()) if isinstance(name, str) else ""


def _entry(keys: list[str], names: list[str], count: int, value: Node) -> tuple[int, list[str]]:
    """The entry of a list that the first keys pick, and the keys that are left. A name beats an index."""
    for used in range(len(keys), 0, -1):
        name = "_".join(".".join(keys[:used]).split())
        if name in names:
            return names.index(name), keys[used:]
    if re.fullmatch(r"[0-9]{1,9}", keys[0]) and int(keys[0]) < count:
        return int(keys[0]), keys[1:]
    if names:
        raise value.error(f'the manifest has no tag "{keys[0]}"{suggestion(keys[0], names)}')
    raise value.error(f'the list has no entry "{keys[0]}"; it has {count}, numbered from 0')
