import json

from PIL import Image

from jtp_dist.cli.main import main
from jtp_dist.library.draft_manifest import manifest_for
from jtp_dist.manifest.load import load_manifest
from jtp_dist.workspace.library import read_and_choose_tags, read_library


def add(folder, *captions):
    folder.mkdir(exist_ok=True)
    for caption in captions:
        number = len(list(folder.glob("*.png")))
        Image.new("RGB", (16, 16), (number, 0, 0)).save(folder / f"{number}.png")
        (folder / f"{number}.txt").write_text(caption)


def manifest(root, source="path: set"):
    (root / "tags.yaml").write_text(f"model: builtin:demo\nsources: [{{kind: captions, {source}}}]\ntags: [fox]")
    return load_manifest(root / "tags.yaml")


def planned(root, source="path: set"):
    settings = manifest(root, source)
    return read_and_choose_tags(settings, lambda *_: settings.tags)


def test_new_captions_never_change_how_the_old_ones_are_read(tmp_path):
    add(tmp_path / "set", "fox|wolf", "cat, sofa")
    assert "fox|wolf" in planned(tmp_path).catalog.having
    add(tmp_path / "set", "owl|night")
    (tmp_path / "set").rename(tmp_path / "moved")
    for library in (planned(tmp_path, "path: moved"), read_library(manifest(tmp_path, "path: moved"))):
        assert "fox|wolf" in library.catalog.having and len(library.catalog.unknown.any_of(["fox"])) == 1
    cure = library.warnings[0].split("`")[3]
    cured = planned(tmp_path, f"path: moved, {cure}")
    assert "fox" in cured.catalog.having and cured.warnings == []


def test_nothing_is_kept_until_a_caption_can_be_split_or_for_another_source(tmp_path):
    add(tmp_path / "set", "fox", "wolf")
    planned(tmp_path)
    add(tmp_path / "set", "owl deep_snow")
    assert "owl" in planned(tmp_path).catalog.having
    add(tmp_path / "other", "red fox, snow")
    assert "red_fox" in planned(tmp_path, "path: other").catalog.having


def test_init_writes_the_guess_and_plan_shows_it(tmp_path, capsys):
    add(tmp_path / "set", "fox|wolf", "cat|sofa", "owl, night")
    (tmp_path / "init.yaml").write_text(manifest_for(tmp_path / "set"))
    (source,) = load_manifest(tmp_path / "init.yaml").sources
    assert (source.style, source.separator) == ("commas", ("|",))
    manifest(tmp_path)
    main(["plan", str(tmp_path / "tags.yaml"), "--json"])
    assert json.loads(capsys.readouterr().out)["examples"][0]["style"] == 'style: commas, separator: ["|"]'
