"""The docs stay in step with the code."""

import re
import shlex
import sys
from pathlib import Path

import pytest
import yaml
from pydantic import BaseModel, TypeAdapter

import jtp_dist
from jtp_dist.cli.main import COMMANDS, parser_of
from jtp_dist.manifest import settings
from jtp_dist.sources import KINDS
from jtp_dist.workspace import report
from tests.support import cli, process

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
SECTIONS = {
    "The job": [settings.Manifest],
    "Sources": KINDS,
    "`cache`": [settings.CacheSettings],
    "`train`": [settings.TrainSettings],
    "`report`": [settings.ReportSettings],
    "`about`": [settings.About],
    "A rule": [settings.TagRule],
    "A tag": [settings.Tag],
}


def text_of(name):
    return (ROOT / name).read_text(encoding="utf-8")


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("heading", SECTIONS)
def test_the_manifests_page_has_every_key_with_its_default(heading):
    section = text_of("docs/manifest.md").split(f"\n## {heading}\n")[1].split("\n## ")[0]
    documented = dict(re.findall(r"^\| `(\w+)` \|([^|]*)\|", section, re.MULTILINE))
    fields = {key: field for model in SECTIONS[heading] for key, field in model.model_fields.items()}
    elsewhere = settings.TagSettings.model_fields if heading == "A rule" else ["rules"]  # Rules stand under `tags`.
    fields = {key: field for key, field in fields.items() if key not in elsewhere}
    assert documented.keys() == fields.keys()
    for key, field in fields.items():
        cell = documented[key].strip()
        # The loader supplies or demands these.
        if key in ("kind", "workspace", "corrections") or isinstance(field.default, BaseModel):
            continue
        if field.is_required() or field.default is None:
            assert cell == ("required" if field.is_required() else "none"), key
        else:
            written = yaml.load(cell.strip("`"), yaml.BaseLoader)
            assert TypeAdapter(field.rebuild_annotation()).validate_python(written) == field.default, key


def test_the_formats_page_has_every_field_of_the_report():
    section = text_of("docs/formats.md").split("### `report.json`")[1]
    for model in (report.Report, report.Images, report.PartReport, report.TagReport):
        assert [key for key in model.model_fields if f"`{key}`" not in section] == []


@each_page
def test_whole_manifests_in_the_docs_load(page, tmp_path):
    for block in blocks(page.read_text(encoding="utf-8"), "yaml"):
        if block.startswith("model:"):
            (tmp_path / "tags.yaml").write_text(block, encoding="utf-8")
            manifest = jtp_dist.load_manifest(tmp_path / "tags.yaml")
            assert manifest.tags or manifest.rules


@each_page
def test_commands_in_the_docs_parse(page):
    for block in blocks(page.read_text(encoding="utf-8"), "sh"):
        for line in re.findall(r"(?:^|/bin/|-m )jtp[-_]dist ([^>|\n]*)", block.replace("\\\n", ""), re.MULTILINE):
            words = shlex.split(line.split(" -- ")[0], comments=True)
            name = words.pop(0) if words[0] in COMMANDS else "run"
            parser_of(name).parse_intermixed_args(words)


@each_page
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_python_example_runs(tmp_path):
    (tmp_path / "tags.yaml").write_text(cli("init").stdout)
    (example,) = blocks(text_of("docs/python.md"), "python")
    result = process([sys.executable, "-c", example], cwd=tmp_path)
    assert result.status == 0, result.stderr
    lines = [line.split() for line in result.stdout.splitlines()]
    assert [line[:2] for line in lines[:2]] == [["stripes", "promoted"], ["night", "promoted"]]
    assert all(Path(line[3]).is_file() for line in lines[:2])
    assert [line[:2] for line in lines[2:]] == [["000000.png", "stripes"], ["000000.png", "night"]]


def test_the_python_page_has_every_promised_name():
    documented = re.findall(r"^\| `(\w+)", text_of("docs/python.md"), re.MULTILINE)
    assert sorted(documented) == sorted(jtp_dist.__all__)
    assert all(hasattr(jtp_dist, name) for name in documented)


@pytest.mark.parametrize("name", ["tags", "clipart", "e621"])
def test_the_shipped_manifests_load(name, monkeypatch):
    monkeypatch.setenv("E621_DATA", "/data")
    manifest = jtp_dist.load_manifest(ROOT / "manifests" / f"{name}.yaml")
    assert manifest.tags or manifest.rules
