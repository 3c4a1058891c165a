"""YAML as a tree of texts that remember their lines. Nothing is typed here, so `0_0` and `no` stay what they are."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from jtp_dist.errors import InputError

MAX_DEPTH = 20
MAX_VALUES = 500_000  # With every alias expanded. A long text counts once per 100 characters.
QUOTE_IT = "If this is a tag or a path, put it in single quotes, like '>_<'."

_TOO_DEEP = f"values are nested over {MAX_DEPTH} deep, which is the limit. Check the brackets."
_Parser = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader
# The braces of ${VAR} would end a {...} mapping, so the parser sees two noncharacters in their place.
_VARIABLE = re.compile(r"\$\{(\w+)\}")
_MASKED = "$\ufdd0\\1\ufdd1"
_UNMASK = str.maketrans("\ufdd0\ufdd1", "{}")
_UNPRINTABLE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufdd0\ufdd1\ufffe\uffff]")
_ODD_SPACE = re.compile(r" *(- *)?\t|.*[\xa0\u3000]")


@dataclass(frozen=True)
class Origin:
    """A manifest file, or one `--set`."""

    name: str
    folder: Path  # What its paths are relative to.
    has_lines: bool = True

    def at(self, line: int) -> str:
        return f"{self.name}:{line}" if self.has_lines else self.name


@dataclass(slots=True)
class Node:
    value: "str | list[Node] | dict[str, Node]"
    origin: Origin
    line: int  # In a mapping, the line of the value's key.
    bare: bool = False  # A text without quotes.
    mangled: bool = False  # A text of which YAML probably took a part for its own syntax.
    size: int = 1

    def error(self, message: str) -> InputError:
        return InputError(f"{self.origin.at(self.line)}: {message}")

    @property
    def is_null(self) -> bool:
        return self.bare and self.value in ("", "~", "null", "Null", "NULL")


def parse(text: str, origin: Origin) -> Node:
    if found := _UNPRINTABLE.search(text):
        where = origin.at(text.count("\n", 0, found.start()) + 1)
        raise InputError(f"{where}: YAML cannot hold the character {found[0]!a}. Remove it.")
    masked = _VARIABLE.sub(_MASKED, text)
    try:
        return _Composer(masked, origin).document()
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text.split("\n"), origin) from None


class _Composer:
    """Builds the tree from the parser's events, so that a limit ends the work before the rest is read."""

    def __init__(self, text: str, origin: Origin) -> None:
        self.events = yaml.parse(text, _Parser)
        self.lines = text.split("\n")
        self.origin = origin
        self.anchors: dict[str, Node] = {}
        self.aliased = set(re.findall(r"\*([\w-]+)", text))
        self.values = 0

    def document(self) -> Node:
        root = Node("", self.origin, 1, bare=True)
        for event in self.events:
            if isinstance(event, yaml.NodeEvent):
                node = self.node(event, 0)
                if root.is_null:
                    root = node
                elif not node.is_null:
                    raise node.error('a second YAML document begins here. Remove the "---" above it.')
        return root

    def node(self, event: Any, depth: int) -> Node:
        node = Node("", self.origin, event.start_mark.line + 1)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise node.error(
                    f"YAML reads *{event.anchor} as an alias, and no anchor above has its name. {QUOTE_IT}"
                )
            self.count(self.anchors[event.anchor].size, node)
            return replace(self.anchors[event.anchor], line=node.line)
        if event.tag not in (None, "tag:yaml.org,2002:str"):
            raise node.error(f'YAML reads what begins with "!" as a type. {QUOTE_IT}')
        if depth > MAX_DEPTH:
            raise node.error(_TOO_DEEP)
        before = self.values
        self.count(1, node)
        if isinstance(event, yaml.ScalarEvent):
            node.value = event.value.translate(_UNMASK) if "\ufdd0" in event.value else event.value
            node.bare = not event.style and not event.tag
            node.mangled = self.is_mangled(event)
            self.count(len(event.value) // 100, node)
        elif isinstance(event, yaml.SequenceStartEvent):
            node.value = self.children(depth)
        else:
            node.value = _mapping(self.children(depth))
        node.size = self.values - before
        if event.anchor:
            self.anchors[event.anchor] = node
        return node

    def children(self, depth: int) -> list[Node]:
        children = []
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            children.append(self.node(event, depth + 1))
        return children

    def count(self, values: int, node: Node) -> None:
        self.values += values
        if self.values > MAX_VALUES:
            raise node.error(f"with aliases expanded, this passes the limit of {MAX_VALUES:,} values. Split it up.")

    def is_mangled(self, event: Any) -> bool:
        if event.style in ("|", ">") or (event.anchor and event.anchor not in self.aliased):
            return True
        if event.style:
            return False
        end = event.end_mark
        if not event.value:  # `#x` is a comment to YAML.
            return bool(re.match(r" *#\S", "".join(self.lines[end.line : end.line + 1])[end.column :]))
        # An entry that is indented too far continues the one above it.
        return end.line > event.start_mark.line and " - " in event.value


def _mapping(keys_and_values: list[Node]) -> dict[str, Node]:
    own: dict[str, Node] = {}
    for key, value in zip(keys_and_values[::2], keys_and_values[1::2], strict=True):
        if not isinstance(key.value, str):
            raise key.error(f"a key cannot be a list or a mapping. {QUOTE_IT}")
        if key.value in own:
            first = own[key.value]
            raise key.error(f'duplicate key "{key.value}", first given at {first.origin.at(first.line)}. Keep one.')
        own[key.value] = value
        value.line = key.line
    if merged := own.pop("<<", None):
        for other in merged.value if isinstance(merged.value, list) else [merged]:
            if not isinstance(other.value, dict):
                raise merged.error('"<<" takes a mapping or a list of mappings, such as "<<: *common".')
            own = other.value | own
    return own


def _syntax_error(error: yaml.MarkedYAMLError, lines: list[str], origin: Origin) -> InputError:
    # An open quote or bracket is at fault where it opens, and a bad indent where the parser met it.
    opened = error.context_mark if re.search("scanning|flow", error.context or "") else None
    mark = opened or error.problem_mark
    number = min(mark.line if mark else 0, len(lines) - 1)
    if "nesting depth" in str(error.problem):  # libyaml looks ahead, and can meet its own limit before ours.
        return InputError(f"{origin.at(number + 1)}: {_TOO_DEEP}")
    line = lines[number]
    if _ODD_SPACE.match(line):
        cure = "Use plain spaces: this line has a tab or a no-break space."
    else:
        cure = f"{QUOTE_IT} Otherwise check the indentation, brackets and commas."
    problem = str(error.problem)
    if error.problem_mark and number < error.problem_mark.line < len(lines) - 1:
        problem += f" by line {error.problem_mark.line + 1}"
    return InputError(f"{origin.at(number + 1)}: YAML cannot read `{line.strip()[:120]}`: {problem}. {cure}")
