"""Everything that a release promised is still there: commands, flags, manifest keys, Python names and output fields.

Each fixtures/interface-N.txt lists one release's promises, a line each. Never edit one. To record a new release:
JTP_DIST_RECORD=tests/fixtures/interface-N.txt pytest <this file>.
"""

import dataclasses
import inspect
import json
import os
import re
from pathlib import Path

from safetensors import safe_open

import jtp_dist
from jtp_dist.cli.main import COMMANDS, parser_of
from tests.support import FIXTURES, TAGS, Job

# What has gone since, as patterns. CHANGELOG.md has an upgrade step for each.
REMOVED = (
    r"flag (?!run |plan |submit |single )\S+ --(allow-shrink|force|no-train|rebuild-cache)",
    r"flag plan --no-train",
    r"flag bench --job",
    r"field \S+\.precision_at_prevalence(_interval)?",
    r"flag (plan|status|prune|rollback) --device",
    r"flag (extract|train|gather|status|prune) --tags",
    r"field evaluate\.(release|max_seqlen|seqlens|tags)\b.*",
)


def command_line():
    for name in COMMANDS:
        yield f"command {name}"
        for action in parser_of(name)._actions:
            yield from (f"flag {name} {flag}" for flag in action.option_strings)


def manifest_keys(node, definitions, path=""):
    node = definitions[node["$ref"].rpartition("/")[2]] if "$ref" in node else node
    kind = node.get("properties", {}).get("kind", {}).get("const")
    path += f"[{kind}]" if kind else ""
    for key, child in node.get("properties", {}).items():
        yield f"key {path}.{key}"
        yield from manifest_keys(child, definitions, f"{path}.{key}")
    yield from (f"value {path} {value}" for value in node.get("enum", ()))
    for child in (*node.get("anyOf", ()), *node.get("oneOf", ()), *filter(None, [node.get("items")])):
        yield from manifest_keys(child, definitions, path)


def python_names():
    for name in jtp_dist.__all__:
        value = getattr(jtp_dist, name)
        yield f"python {name}"
        if inspect.isfunction(value):
            for place, parameter in enumerate(inspect.signature(value).parameters.values()):
                position = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else place
                yield f"python {name}({parameter.name}) {position} {parameter.default!r}"
        elif dataclasses.is_dataclass(value):
            yield from (f"python {name}.{field.name} {place}" for place, field in enumerate(dataclasses.fields(value)))


def json_fields(value, path):
    if isinstance(value, list):
        for child in value:
            yield from json_fields(child, path)
    elif isinstance(value, dict):
        for key, child in value.items():
            inner = f"{path}.{'*' if key in TAGS or '/' in key else key}"
            yield f"field {inner}"
            yield from json_fields(child, inner)


def columns(name, text):
    return (f"column {name} {place} {column}" for place, column in enumerate(text.splitlines()[0].split(",")))


def outputs(job):
    yield from json_fields(job.plan(), "plan")
    job.run()
    job.run("--set", "defaults.seed=1", "--set", "defaults.gate=false")
    yield from json_fields(job.report(), "report.json")
    for path in job.current.rglob("*.*"):
        name = str(path.relative_to(job.current))
        yield f"file {name}"
        if path.suffix == ".csv":
            yield from columns(name, path.read_text())
        if name.startswith("extensions"):
            with safe_open(path, "pt") as file:
                yield from (f"entry {path.parent.name} {key}" for key in (*file.keys(), *file.metadata()))
    image = job.pictures / "0000.png"
    yield from columns("predict", job.cli("predict", image).stdout)
    commands = [["predict", image], ["evaluate", "--seqlen", 64], ["prune", "--keep", 1], ["submit", "--dry-run"]]
    for name, *words in (["status"], ["verify"], ["scan"], *commands, ["rollback"]):
        yield from json_fields(json.loads(job.cli(name, *words, "--json").stdout), name)
    for path in job.workspace.glob("scans/*/*.csv"):
        yield from columns(path.name, path.read_text())


def test_every_released_name_is_still_there(tmp_path):
    schema = jtp_dist.Manifest.model_json_schema()
    found = {*command_line(), *manifest_keys(schema, schema["$defs"]), *python_names(), *outputs(Job(tmp_path))}
    if (new := os.environ.get("JTP_DIST_RECORD")) and not os.path.exists(new):
        Path(new).write_text("".join(f"{line}\n" for line in sorted(found)))
    released = {line for path in FIXTURES.glob("interface-*.txt") for line in path.read_text().splitlines()}
    assert {line.split()[0] for line in released} == {line.split()[0] for line in found}
    assert sorted(released - found) == sorted(line for line in released if re.fullmatch("|".join(REMOVED), line))
