"""Say how to add a tag to a manifest, in the style in which that manifest lists its tags."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from jtp_dist.manifest.load import MAX_BYTES
from jtp_dist.storage import decoding
from jtp_dist.storage.documents import FrozenModel


class Addition(FrozenModel):
    where: str  # In words.
    line: str


class TagList:
    """Where the list "tags" begins in a valid manifest."""

    def __init__(self, manifest: Path) -> None:
        self._name = decoding.name_as_text(manifest.name)
        self._lines = decoding.read_text(manifest, MAX_BYTES).text.split("\n")
        masked = re.sub(r"\$\{(\w+)\}", r"$_\1_", "\n".join(self._lines))  # Those braces would end a {...} mapping.
        root = next(node for node in yaml.compose_all(masked, yaml.BaseLoader) if isinstance(node, yaml.MappingNode))
        tags = _tags(root)
        self._in_brackets = tags.flow_style
        anchor = re.compile(r"(&\S+(\s|#.*)*)?").match(masked, tags.start_mark.index)  # The list's mark is before it.
        assert anchor
        start = anchor.end()
        self._row = masked.count("\n", 0, start)
        self._column = start - masked.rfind("\n", 0, start) - 1

    def addition(self, name: str, force: bool) -> Addition:
        quoted = json.dumps(name, ensure_ascii=False)  # A JSON string is also a YAML one.
        entry = f"{{name: {quoted}, force: true}}" if force else f"{{name: {quoted}}}"
        line = self._lines[self._row]
        if self._in_brackets:
            after = self._column + 1
            replaced = f"{line[:after]}{entry}, {line[after:]}".rstrip()
            return Addition(where=f"In {self._name}, replace line {self._row + 1} with:", line=replaced)
        where = f"In {self._name}, add this above line {self._row + 1}, with its spaces:"
        return Addition(where=where, line=f"{' ' * self._column}- {entry}")


def _tags(mapping: Any) -> Any:
    """The node of "tags", which may come from the mappings that "<<" merges in."""
    values = {key.value: value for key, value in mapping.value}
    if "tags" in values or "<<" not in values:
        return values.get("tags")
    merged = values["<<"].value if isinstance(values["<<"], yaml.SequenceNode) else [values["<<"]]
    return next(filter(None, map(_tags, merged)), None)
