import gzip
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jtp_dist.errors import InputError
from jtp_dist.library.draft_manifest import manifest_for
from jtp_dist.manifest.load import load_manifest
from jtp_dist.sources.labels import normalise

INPUTS = Path(__file__).parents[1] / "fixtures" / "inputs"


def manifest(folder, scratch, **options):
    (scratch / "init.yaml").write_text(manifest_for(folder, **options), encoding="utf-8")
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


@given(
    st.text(
        st.characters(exclude_categories=["Cc", "Cs", "Cf", "Z"], exclude_characters="\\,，、；;([{}])"), min_size=1
    )
)
def test_any_label_is_quoted_so_that_it_loads(tmp_path_factory, label):
    root = tmp_path_factory.mktemp("init")
    (root / "a.png").touch()
    (root / "a.txt").write_text(f" {label}, ", encoding="utf-8")
    assert [tag.name for tag in manifest(root, root).tags] == [normalise(label)]


def folder_of(tmp_path, files):
    for name, text in files.items():
        path = tmp_path / "set" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    return tmp_path / "set"


def post(number, *tags):
    return json.dumps({"id": str(number), "tags": [{"id": "9", "name": tag, "category": "0"} for tag in tags]}) + "\n"


LAYOUTS = {
    "a Danbooru dump": {
        "original/0000/1000.jpg": "",
        "original/0001/1001.jpg": "",
        "metadata/2021/posts000.json": post(1000, "fox") + post(7, "cat"),
        "metadata/2021/posts001.json": post(1001, "wolf"),
    },
    "an imagefolder": {
        "data/train/1.png": "",
        "data/train/metadata.jsonl": '{"file_name": "1.png", "text": "fox"}',
        "data/test/1.png": "",
        "data/test/metadata.csv": "file_name,label\n1.png,wolf",
    },
    "gallery-dl": {
        "gallery-dl/e621/order rank/1.png": "",
        "gallery-dl/e621/order rank/1.png.json": '{"tags": {"species": ["fox"]}}',
        "gallery-dl/e621/order rank/2.png": "",
        "gallery-dl/e621/order rank/2.png.json": '{"tags": {"species": ["wolf"]}}',
    },
    "e621's exports": {
        "images/1.png": "",
        "images/2.png": "",
        "db/posts-2025-01-01.csv.gz": "id,tag_string\n1,cat",
        "db/posts-2025-02-01.csv.gz": "id,tag_string\n1,fox\n2,wolf",
        "db/post_versions.csv.gz": "id,post_id,tags,added_tags\n1,2,cat,cat",
        "db/pools.csv.gz": "id,name,is_active\n1,comic,t",
    },
    "a table beside JSON without labels": {
        "1.png": "",
        "2.png": "",
        "1.json": '{"width": 1}',
        "2.json": '{"width": 1}',
        "classes.csv": "filename,fox,wolf\n1.png,1,0\n2.png,0,1",
        "tags.corrections.csv": "tag,path,label\ncat,1.png,1",
    },
    "kohya": {"img/10_fox/1.png": "", "img/5_wolf/1.png": ""},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_other_tools_layouts_offer_their_labels(tmp_path, layout):
    assert [tag.name for tag in manifest(folder_of(tmp_path, LAYOUTS[layout]), tmp_path).tags] == ["fox", "wolf"]


def test_metadata_that_is_passed_over_is_named(tmp_path, caplog):
    text = manifest_for(folder_of(tmp_path, LAYOUTS["e621's exports"] | {"more.xlsx": "", "README.txt": ""}))
    for name in ("posts-2025-01-01", "post_versions", "pools.csv.gz", "more.xlsx"):
        assert name in text and name in caplog.text
    assert "README" not in text


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"0000/1.png": "", "0001/2.png": "", "posts.sqlite": ""}, "posts.sqlite"),
        ({"0000/1.png": "", "0001/2.png": ""}, "are no labels"),
        ({"data/train/1.png": "", "data/test/2.png": ""}, "are no labels"),
        ({"fox solo/1.png": "", "fox solo/1.png.json": '{"category": "x"}'}, "keys are: category"),
        ({"gallery-dl/e621/fox solo/1.png": ""}, "--write-metadata"),
        ({"summer/1.png": "", "t.csv": "file,Schlagwörter\nsummer/1.png,fox"}, "Schlagwörter"),
    ],
)
def test_folder_names_are_not_taken_for_labels_that_lie_elsewhere(tmp_path, files, cause):
    root = folder_of(tmp_path, files)
    with pytest.raises(InputError, match=f"{cause}.*--kind tree"):
        manifest_for(root)
    assert manifest(root, tmp_path, kind="tree").sources[0].kind == "tree"


def test_the_searches_within_a_sites_folder_are_no_labels(tmp_path):
    with pytest.raises(InputError, match="--write-metadata"):
        manifest_for(folder_of(tmp_path, {"gallery-dl/e621/fox solo/1.png": ""}) / "gallery-dl" / "e621")


E621 = {
    "tags-2025-02-01.csv.gz": "id,name,category,post_count\n1,fox,5,9\n2,canid,5,9\n3,snow,0,9\n4,krystal,4,9",
    "tag_implications.csv.gz": "antecedent_name,consequent_name\nfox,canid\nsnow,ice\nice,snow",
}


def test_categories_and_implications_come_from_the_exports(tmp_path):
    files = E621 | {"1.png": "", "posts.csv": "id,tag_string\n1,fox snow krystal"}
    tags = {tag.name: (tag.category, tag.implies) for tag in manifest(folder_of(tmp_path, files), tmp_path).tags}
    assert tags == {
        "canid": ("species", ()),
        "fox": ("species", ("canid",)),
        "ice": ("general", ()),
        "krystal": ("character", ()),
        "snow": ("general", ()),
    }


def test_many_tags_are_written_as_a_rule(tmp_path):
    rows = [f"{n},fox tag_{n // 2} rare_{n} [all]" if n > 1 else f"{n},[all]" for n in range(80)]
    files = E621 | {"posts.csv": "\n".join(["id,tag_string", *rows])} | {f"{n}.png": "" for n in range(80)}
    root = folder_of(tmp_path, files)
    found = manifest(root, tmp_path, min_images=2)
    (rule,) = found.rules
    assert (rule.match, rule.min_images, rule.exclude) == (("*",), 2, ("[[]all]",))
    assert found.categories == root / "tags-2025-02-01.csv.gz"
    assert found.implications and not found.tags
    assert [tag.name for tag in manifest(root, tmp_path, min_images=3).tags] == ["canid", "fox"]
