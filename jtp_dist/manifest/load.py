"""Read a manifest file and the overrides of the command line."""

import logging
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jtp_dist.manifest import values
from jtp_dist.manifest.nodes import QUOTE_IT, Node, Origin, parse
from jtp_dist.manifest.overrides import override
from jtp_dist.manifest.settings import MAX_TAGS, STARTS, Manifest, Tag, TagRule, TagSettings
from jtp_dist.sources import KINDS
from jtp_dist.storage import decoding
from jtp_dist.storage.documents import Settings

log = logging.getLogger(__name__)

MAX_BYTES = 8 * 2**20
MAX_MERGED_VALUES = 10_000_000  # The limit on the number of values in `defaults` times the number of tags.

_SOURCES = {kind.model_fields["kind"].default: kind for kind in KINDS}
_REQUIRED = {
    "model": "model: builtin:demo",
    "sources": "sources: [{kind: folders, path: train}]",
    "tags": "tags: [my_character]",
}


def load_manifest(path: str | Path, overrides: Sequence[str] = (), workspace: str | Path | None = None) -> Manifest:
    """Read and validate a manifest. Paths in `overrides` and `workspace` are relative to the current folder."""
    file = values.absolute(path, Path.cwd())
    text, encoding = decoding.read_text(file, MAX_BYTES)
    if encoding != "utf-8":
        log.warning("%s", decoding.encoding_warning(path, encoding))
    root = parse(text, Origin(str(path), file.parent))
    values.mapping(root, "a manifest")
    for assignment in overrides:
        root = override(root, assignment)

    # Keys that begin with "x-" are a place to define anchors.
    nodes = {key: node for key, node in values.mapping(root, "a manifest").items() if not key.startswith("x-")}
    values.check_keys(Manifest, nodes)
    for key, example in _REQUIRED.items():
        if key not in nodes or nodes[key].is_null or not nodes[key].value:
            raise nodes.get(key, root).error(f'"{key}" is missing or empty; write for example "{example}"')

    model = nodes.pop("model")
    sources = nodes.pop("sources")
    tags = nodes.pop("tags")
    written_workspace = nodes.pop("workspace", None)
    given = values.to_python(Manifest, nodes)
    if workspace is not None:
        given["workspace"] = values.absolute(workspace, Path.cwd())
    elif written_workspace and not written_workspace.is_null:
        given["workspace"] = values.path(written_workspace, "workspace")
    else:
        given["workspace"] = file.with_name(f"{file.stem}.workspace")
    if given.get("corrections") is None:
        given["corrections"] = file.with_name(f"{file.stem}.corrections.csv")
    elif not given["corrections"].exists():
        log.warning("corrections: %s does not exist yet, so no label is corrected", given["corrections"])
    given["model"] = _model(model)
    given["sources"] = [_source(source) for source in values.entries(sources, "sources")]
    listed = _tags(tags, nodes.get("defaults", Node({}, root.origin, root.line)))
    given["tags"] = [entry for entry in listed if isinstance(entry, Tag)]
    given["rules"] = [entry for entry in listed if isinstance(entry, TagRule)]
    return values.validated(Manifest, given, nodes, root)


def _model(node: Node) -> str:
    if isinstance(node.value, str) and node.value.strip().startswith(("hf://", "builtin:")):
        return node.value.strip()
    if isinstance(node.value, str) and "://" in node.value:
        raise node.error("model must be a file, hf://OWNER/REPOSITORY/FILE or builtin:demo")
    return str(values.path(node, "model"))


def _source(node: Node) -> Settings:
    kind = values.mapping(node, "a source").get("kind")
    if kind is None:
        raise node.error(f'a source needs a "kind": one of {", ".join(_SOURCES)}')
    name = kind.value if isinstance(kind.value, str) else ""
    if name not in _SOURCES:
        advice = values.suggestion(name, _SOURCES) or f"; the kinds are {', '.join(_SOURCES)}"
        raise kind.error(f'unknown kind of source "{name}"{advice}')
    return values.build(_SOURCES[name], node, "a source")


def _tags(listed: Node, defaults: Node) -> list[Tag | TagRule]:
    """Validate each listed tag and rule, with `defaults` merged in, and refuse a tag that is listed twice."""
    entries = values.entries(listed, "tags")
    if len(entries) > MAX_TAGS:
        raise listed.error(f"{len(entries):,} tags pass the limit of {MAX_TAGS:,}. Split them among several manifests.")
    if len(entries) * defaults.size > MAX_MERGED_VALUES:
        raise defaults.error(
            f"merged into every tag, this passes the limit of {MAX_MERGED_VALUES:,} values. Split it up."
        )
    shared = values.to_python(TagSettings, values.mapping(defaults, "defaults"))
    tags = []
    seen: dict[str, Node] = {}
    for entry in entries:
        tag = _tag(entry, shared)
        tags.append(tag)
        if isinstance(tag, TagRule):
            continue
        name = unicodedata.normalize("NFC", tag.name)
        if first := seen.get(name):
            raise entry.error(f'duplicate tag "{tag.name}", first given at {first.origin.at(first.line)}. Keep one.')
        seen[name] = entry
    return tags


def _tag(entry: Node, shared: dict[str, Any]) -> Tag | TagRule:
    """Validate one tag or rule over the defaults in `shared`. Its own key replaces a default that excludes it."""
    nodes = entry.value if isinstance(entry.value, dict) else {"name": entry}
    model: type[Tag | TagRule] = Tag if "name" in nodes else TagRule
    if "name" not in nodes and "match" not in nodes:
        if nodes.keys() & (TagRule.model_fields.keys() - Tag.model_fields.keys()):
            values.check_keys(TagRule, nodes)
            raise entry.error('a rule needs "match"; write {match: "*", ...} to take every label')
        if len(nodes) > 1:
            values.check_keys(Tag, nodes)
        raise entry.error(f'YAML reads this as settings without a "name"; write {{name: TAG, lr: ...}}. {QUOTE_IT}')
    own = values.to_python(model, nodes)
    for exclusive in (STARTS, ("threshold", "min_precision")):
        if any(own.get(key) is not None for key in exclusive):
            shared = {key: value for key, value in shared.items() if key not in exclusive}
    return values.validated(model, shared | own, nodes, entry)
