from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jtp_dist.data.detect import manifest_for
from jtp_dist.data.labels import normalise
from jtp_dist.errors import InputError
from jtp_dist.manifest.load import load_manifest

INPUTS = Path(__file__).parents[1] / "fixtures" / "inputs"


def manifest(folder, scratch):
    (scratch / "init.yaml").write_text(manifest_for(folder), encoding="utf-8")
    return load_manifest(scratch / "init.yaml")


def fill(folder, count):
    folder.mkdir(parents=True)
    for number in range(count):
        (folder / f"{number}.png").touch()


@pytest.mark.parametrize(
    ("case", "kind", "commonest"),
    [
        ("captions-commas", "captions", "arctic_fox"),
        ("captions-lines/pictures", "captions", "16:9"),
        ("folders-clutter", "folders", "fox"),
        ("folders-clutter/train", "folders", "fox"),
        ("table-posts", "table", "fox"),
        ("table-spreadsheet", "table", "street"),
    ],
)
def test_a_small_set_is_recognised_and_gets_its_commonest_labels(case, kind, commonest, tmp_path):
    found = manifest(INPUTS / case, tmp_path)
    assert ([source.kind for source in found.sources], found.tags[0].name) == ([kind], commonest)
    assert not found.tags[0].force


def test_only_tags_with_enough_images_are_listed(tmp_path):
    root = tmp_path / "my #1 {pictures}"
    for name, count in {"all/>_<": 70, "all/no": 80, "all/rare": 30}.items():
        fill(root / name, count)
    (root / "linked").mkdir()
    for link in "abc":
        (root / "linked" / link).symlink_to("../all/rare")
    found = manifest(root, tmp_path)
    assert (found.sources[0].kind, found.sources[0].path) == ("tree", root)
    assert [tag.name for tag in found.tags] == ["no", ">_<"]


def test_folders_need_enough_on_both_sides(tmp_path):
    for name, count in {"fox/positive": 70, "fox/negative": 70, "wolf/positive": 150, "wolf/negative": 25}.items():
        fill(tmp_path / "train" / name, count)
    assert [tag.name for tag in manifest(tmp_path / "train", tmp_path).tags] == ["fox"]
    with pytest.raises(InputError, match="folder above it"):
        manifest_for(tmp_path / "train/fox")


def test_relation_tables_are_picked_up(tmp_path):
    fill(tmp_path / "set", 1)
    (tmp_path / "set/posts.csv").write_text("id,tag_string\n0,vulpine\n")
    (tmp_path / "set/tag_aliases.csv").write_text("antecedent_name,consequent_name\nvulpine,fox\n")
    found = manifest(tmp_path / "set", tmp_path)
    assert (found.aliases.name, found.tags[0].name) == ("tag_aliases.csv", "fox")


def test_unlabelled_images_are_refused(tmp_path):
    fill(tmp_path / "set", 3)
    with pytest.raises(InputError, match="no labels"):
        manifest_for(tmp_path / "set")


@given(st.text(st.characters(exclude_categories=["Cc", "Cs", "Cf", "Z"], exclude_characters="\\,，、"), min_size=1))
def test_any_label_is_quoted_so_that_it_loads(tmp_path_factory, label):
    root = tmp_path_factory.mktemp("init")
    (root / "a.png").touch()
    (root / "a.txt").write_text(f" {label}, ", encoding="utf-8")
    assert [tag.name for tag in manifest(root, root).tags] == [normalise(label)]
