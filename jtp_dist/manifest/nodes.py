"""YAML as a tree of strings with line numbers. No value is given a type here, so `0_0` and `no` stay text."""

import re
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from jtp_dist.errors import InputError
from jtp_dist.manifest import invisible

MAX_DEPTH = 20
MAX_VALUES = 500_000  # With every alias expanded. A long text counts once per 100 characters.
QUOTE_IT = "If this is a tag or a path, put it in single quotes, like '>_<'."

_TOO_DEEP = f"values are nested over {MAX_DEPTH} deep, which is the limit. Check the brackets."
# libyaml parses ten times as fast as Python. Its composer cannot be extended, so PyYAML's own takes precedence.
_BASE_LOADER: Any = (yaml.composer.Composer, yaml.CBaseLoader) if yaml.__with_libyaml__ else (yaml.BaseLoader,)
# The braces of ${VAR} would end a {...} mapping, so the parser sees two noncharacters in their place.
_VARIABLE = re.compile(r"\$\{(\w+)\}")
_MASKED = "$\ufdd0\\1\ufdd1"
_UNMASK = str.maketrans("\ufdd0\ufdd1", "{}")
_UNPRINTABLE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufdd0\ufdd1\ufffe\uffff]")
_TAB = re.compile(r" *(- *)?\t")


@dataclass(frozen=True)
class Origin:
    """Where a value was written: in a manifest file, or in one `--set`."""

    name: str
    folder: Path  # Relative paths start from this folder.
    has_lines: bool = True

    def at(self, line: int) -> str:
        """Return the location with which an error message begins."""
        return f"{self.name}:{line}" if self.has_lines else self.name


@dataclass(slots=True)
class Node:
    """A YAML string, list or mapping, with the place where the user wrote it."""

    value: "str | list[Node] | dict[str, Node]"
    origin: Origin
    line: int  # In a mapping, the line of the value's key.
    bare: bool = False  # Whether the value is a string without quotes.
    mangled: bool = False  # Whether YAML probably took a part of the intended string for its own syntax.
    size: int = 1  # The number of values in this subtree, with aliases expanded.

    def error(self, message: str) -> InputError:
        return InputError(f"{self.origin.at(self.line)}: {invisible.named(message)}")

    @property
    def is_null(self) -> bool:
        return self.bare and self.value in ("", "~", "null", "Null", "NULL")


def parse(text: str, origin: Origin) -> Node:
    """Parse one YAML document. Every fault is raised as an InputError that names its line."""
    if found := _UNPRINTABLE.search(text):
        where = origin.at(text.count("\n", 0, found.start()) + 1)
        raise InputError(f"{where}: YAML cannot hold the character {found[0]!a}. Remove it.")
    text = invisible.with_plain_syntax(text)
    loader: Any = partial(_Loader, origin=origin)
    documents: Any = yaml.compose_all(_VARIABLE.sub(_MASKED, text), loader)
    root = Node("", origin, 1, bare=True)
    try:
        for document in documents:  # A stray "---" adds an empty document, which is ignored.
            if root.is_null:
                root = document
            elif not document.is_null:
                raise document.error('a second YAML document begins here. Remove the "---" above it.')
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text.split("\n"), origin) from None
    return root


class _Loader(*_BASE_LOADER):  # type: ignore[misc]
    """A BaseLoader that composes `Node`s, and checks the limits before deep or huge input is in memory."""

    def __init__(self, text: str, origin: Origin) -> None:
        _BASE_LOADER[-1].__init__(self, text)
        self.anchors: dict[str, Any] = {}  # PyYAML keeps its own node here until the anchored value ends.
        self.lines = text.split("\n")
        self.origin = origin
        self.aliased = set(re.findall(r"\*([\w-]+)", text))
        self.depth = 0
        self.values = 0

    def compose_node(self, parent: Any, index: Any) -> Node:
        event = self.peek_event()
        node = Node("", self.origin, event.start_mark.line + 1)
        if isinstance(event, yaml.AliasEvent):
            if not isinstance(anchored := self.anchors.get(event.anchor or ""), Node):
                raise node.error(
                    f"YAML reads *{event.anchor} as an alias, and no anchor above has its name. {QUOTE_IT}"
                )
            self.count(anchored.size, node)
            return replace(super().compose_node(parent, index), line=node.line)
        if event.tag not in (None, "tag:yaml.org,2002:str"):
            raise node.error(f'YAML reads what begins with "!" as a type. {QUOTE_IT}')
        if self.depth > MAX_DEPTH:
            raise node.error(_TOO_DEEP)
        values_before = self.values
        self.count(1, node)
        self.anchors.pop(event.anchor, None)  # YAML allows an anchor to be defined again, and PyYAML does not.
        self.depth += 1
        value = super().compose_node(parent, index).value
        self.depth -= 1
        node.value = _mapping(value) if isinstance(event, yaml.MappingStartEvent) else value
        if isinstance(event, yaml.ScalarEvent):
            node.value = value.translate(_UNMASK)
            node.bare = not event.style and not event.tag
            node.mangled = self.is_mangled(event)
            self.count(len(value) // 100, node)
        node.size = self.values - values_before
        if event.anchor:
            self.anchors[event.anchor] = node
        return node

    def count(self, values: int, node: Node) -> None:
        self.values += values
        if self.values > MAX_VALUES:
            raise node.error(f"with aliases expanded, this passes the limit of {MAX_VALUES:,} values. Split it up.")

    def is_mangled(self, event: Any) -> bool:
        """Whether a scalar looks like a tag such as `>`, `&x` or `#x`, of which YAML has swallowed a part."""
        if event.style in ("|", ">") or (event.anchor and event.anchor not in self.aliased):
            return True
        if event.style:
            return False
        end = event.end_mark
        if not event.value:  # `#x` is a comment to YAML.
            return bool(re.match(r" *#\S", "".join(self.lines[end.line : end.line + 1])[end.column :]))
        # An entry that is indented too far continues the one above it.
        return end.line > event.start_mark.line and " - " in event.value


def _mapping(pairs: list[tuple[Node, Node]]) -> dict[str, Node]:
    """Build a mapping from its keys and values, refusing duplicate keys and applying the merge key `<<`."""
    own: dict[str, Node] = {}
    for key, value in pairs:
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
    """Reword the parser's error so that the message quotes the faulty line and suggests a fix."""
    # An open quote or bracket is at fault where it opens. Any other fault is where the parser stopped.
    opened = error.context_mark if re.search("scanning|flow", error.context or "") else None
    mark = opened or error.problem_mark
    number = min(mark.line if mark else 0, len(lines) - 1)
    if "nesting depth" in str(error.problem):  # libyaml looks ahead, and can meet its own limit before ours.
        return InputError(f"{origin.at(number + 1)}: {_TOO_DEEP}")
    line = invisible.named(lines[number])
    if _TAB.match(line):
        advice = "Indent with spaces: this line has a tab."
    elif line.startswith("```"):
        advice = "Delete this line, which marks a block of code in Markdown."
    else:
        advice = f"{QUOTE_IT} Otherwise check the indentation, brackets and commas."
    problem = str(error.problem)
    if error.problem_mark and number < error.problem_mark.line < len(lines) - 1:
        problem += f" by line {error.problem_mark.line + 1}"
    return InputError(f"{origin.at(number + 1)}: YAML cannot read `{line.strip()[:120]}`: {problem}. {advice}")
