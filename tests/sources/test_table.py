import csv
import gzip
import hashlib
import io
import json
import os

import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jtp_dist.errors import InputError
from jtp_dist.sources import read_source
from jtp_dist.sources.table import TableSource


@pytest.fixture
def read(write):
    def read(text, images=("a.png", "b.png"), name="t.csv", **settings):
        root = write(*(f"pictures/{image}" for image in images), content={name: text})
        return read_source(TableSource(path=root / name, images=root / "pictures", **settings), ["fox"], root)

    return read


@pytest.mark.parametrize(
    "text",
    [
        'path,tags\na.png,"red fox, snow"\nb.png,tree\n',
        'sep=;\nMy images, with tags\n\n File Name ; "TAGS" ;;\n;;;\n a.png ; "red fox, snow" ;;\nb.png;tree',
        "Tags\tPath\nred_fox snow\ta.png\ntree\tb.png\n",
        "path,tags\na.png,red fox,snow\nb.png,tree\n",
        "path,tag\na.png,red_fox\nb.png,tree\na.png,snow\n",
        'path,tags\na.png,"red fox\nsnow"\nb.png,tree\n',
        ",path,tags\n0,a.png,\"['red fox', 'snow']\"\n1,b.png,['tree']\n",
        '{"file_name": "a.png", "text": "red fox, snow"}\n\n{"text": "tree", "file_name": "b.png"}\n',
        '{"path": "a.png", "tags": [{"id": 1, "name": "red_fox"}, {"name": "snow"}]}\n{"id": 0}\n'
        '{"path": "b.png", "tags": {"general": ["tree"], "lore": []}}',
        "path,tags\na.png,\"['red fox'\n 'snow']\"\nb.png,['tree']\n",
        '[{"path": "a.png", "tags": ["red fox", "snow"]}, {"path": "b.png", "tags": "tree"}]',
        json.dumps({"a": {"tags": "red fox, snow", "caption": "wolf"}, "b": {"tags": "tree"}}, indent=2),
        '{"a.png": ["red fox", "snow"], "b.png": "tree"}',
        '{"a.png": {"species": ["red fox"], "general": ["snow"]},\n"b.png": {"general": ["tree"]}}',
        '{"a.png": {"red fox": true, "snow": 1}, "b.png": {"tree": true, "fox": false}}',
        '{"count": 2, "posts": [{"file": "a.png", "tags": "red_fox snow"}, {"file": "b.png", "tags": "tree"}]}',
        '{"path": {"0": "a.png", "1": "b.png"}, "tags": {"0": "red fox, snow", "1": "tree"}}',
        "path,tag_string_species,tag_string_general\na.png,red_fox,snow\nb.png,,tree\n",
        "filename, red fox, snow, tree, width\na.png, 1, 1, 0, 640\nb.png, 0, 0, 1, 480\n",
        "My sheet\nFile;Red Fox;Snow;Tree\na.png;x;X;\nb.png;;;x\n",
        "file,red_fox,snow,tree,text\na.png,True,1.0,-1,0\nb.png,False,0.00,1.000e+00,0\n",
        "path,tag,probability,positive\na.png,red_fox,0.3,1\na.png,snow,0.9,1\na.png,tree,0.6,0\nb.png,tree,0.9,1\n",
        "tag,path,label\nred fox,a.png,1\nsnow,a.png,1\nsnow,b.png,0\ntree,b.png,1\n",
        "path,tags\na.jpg,red_fox snow\nb.JPEG,tree\n",
        gzip.compress(b"path,tags\ra.png,red_fox snow\rb.png,tree", mtime=0),
    ],
)
def test_sheets_read_the_same_however_they_were_saved(read, text):
    assert [entry.labels for entry in read(text).entries] == [("red_fox", "snow"), ("tree",)]


@pytest.mark.parametrize(
    "written",
    [
        "Été\\a.png",
        "./e\u0301te\u0301/A.PNG",
        "pictures/Été/a.png",
        "D:\\old\\Pictures\\Été\\a.png",
        "/mnt/pictures/Été/a.png",
        "Été/a",
        "a.png",
    ],
)
def test_a_path_finds_its_image(read, written):
    assert read(f"path,tags\n{written},fox", ["Été/a.png"]).entries[0].labels == ("fox",)


def test_a_row_never_takes_another_folders_image(read):
    listing = read("id,path,tags\n1,x/a.png,fox\n2,y/a.png,wolf\n3,x/A.png,cat", ["x/A.png", "x/a.png", "2.png"])
    assert [entry.labels for entry in listing.entries] == [None, ("cat",), ("fox",)]
    assert listing.skipped == {"rows without an image": 1}


def test_a_name_that_is_not_utf_8_finds_its_row(read):
    assert read("path,tags\ncafé.png,fox", [os.fsdecode(b"caf\xe9.png")]).entries[0].labels == ("fox",)


def test_posts_keep_their_families_and_deleted_ones_are_left_out(read):
    text = (
        "id,md5,tag_string,parent_id,is_deleted,description\n"
        f'1,AA,fox,,f,{"long " * 50_000}\n2,bb,fox,1.0,False,"two\nlines"\n3,cc,fox,9,f,\n4,dd,fox,9,f,\n'
        "5,ee,fox,0,t,\n"
    )
    listing = read(text, ["0002.png", "3.jpg", "4.jpg", "5.png", "x/aa.png"])
    child, sibling, other_sibling, parent = listing.entries
    assert child.parent == parent.post and parent.parent is None
    assert sibling.parent == other_sibling.parent != child.parent
    assert listing.skipped == {"deleted posts": 1}
    assert read(text, [], name="other.csv").entries[-1].post != parent.post


def test_columns_can_be_named(read):
    text = "Bild,tags,Schlagwörter\na.png,wrong,fox\nb.png,wrong,\n"
    listing = read(text, columns={"path": "bild", "tags": "Schlagwörter"})
    assert [entry.labels for entry in listing.entries] == [("fox",), None]
    with pytest.raises(InputError, match='"eltern"'):
        read(text, columns={"path": "bild", "parent": "eltern"})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("path,tags\nb.png,\n", "has no labels"),
        ("path,tags\n", "has no rows"),
        ("a.png,fox\n", 'expected the columns "path"'),
        ("path,tags,Tags\n", ':1: 2 columns are named "tags"'),
        ('path,tags\nb.png,"two\nlines"\nb.png,"fox\nc.png,wolf\n', ":4: a quote opens"),
        ('path,tags\nb.png,"fox\nx/a.png,"wolf"\n', ":2: a quote opens"),
        ("tags,path\nfox,snow,b.png\n", ":2: this row has 3 cells"),
        ("path,tags,deleted\nb.png,fox,maybe\n", ':2: "deleted" is "maybe"'),
        ("path,tags\na.png,fox\n", ':2: "a.png" could be x/a.png or y/a.png'),
        ("path,tags\nc.png,fox\n", 'Set "images"'),
        ('{"path": "b.png", "tags": "fox"}\n{"path": "b', ":2: this is not valid JSON"),
        ('[\n{"path": "b.png", "tags": "fox"},\n{"path"', ":3: this is not valid JSON"),
        ('[{"path": "b.png", "tags": "fox"}, 7]', "row 2: this is not a JSON object"),
        ("path,tags\nb.png,['fox' ... 'snow']\n", ":2: .* was shortened"),
        ("path,fox,wolf\nb.png,0.7,0\n", ':2: "fox" is "0.7"'),
        ("path,Schlagwörter\nb.png,fox\n", 'expected the columns .*"tags".*Schlagwörter'),
        ("path,tag,positive\nb.png,fox,maybe\n", ':2: "positive" is "maybe"'),
        ("id,post_id,tags,added_tags\n1,2,fox,fox\n", "history"),
        ('{"path": "b.png"}', "no record has such keys"),
    ],
)
def test_a_doubtful_table_is_refused_with_the_cause(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text, ["x/a.png", "y/a.png", "b.png"])


@given(
    name=st.text(st.characters(exclude_categories=["C", "Z"], exclude_characters="/"), max_size=20),
    note=st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0")),
    delimiter=st.sampled_from(",;\t|"),
)
def test_any_file_name_and_any_note_leave_a_row_readable(tmp_path_factory, name, note, delimiter):
    root, text = tmp_path_factory.mktemp("table"), io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([["note", "path", "tags"], [note, f"a{name}.png", "fox, snow"]])
    (root / "t.csv").write_bytes(text.getvalue().encode())
    (root / f"a{name}.png").touch()
    assert read_source(TableSource(path=root / "t.csv"), [], root).entries[0].labels == ("fox", "snow")


def test_a_table_in_a_code_page_is_named_unless_its_encoding_is_set(read):
    content = 'path,tags\na.png,"狐狸, 雪地"\nb.png,猫\n'.encode("gbk")
    detected, told = read(content), read(content, encoding="gbk")
    assert [entry.labels for entry in detected.entries] == [("狐狸", "雪地"), ("猫",)]
    assert "t.csv: not UTF-8, so read as gb18030" in detected.warnings[0]
    assert (told.entries[0].labels, told.warnings) == (("狐狸", "雪地"), [])
    with pytest.raises(InputError, match=r't\.csv cannot be read as ascii: .*"encoding"'):
        read(content, encoding="ascii")


def parquet(columns):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), file)
    return file.getvalue()


@pytest.mark.parametrize(
    "columns",
    [
        {"id": [1, 2, 3], "tag_string": ["fox snow", "tree", None], "parent_id": [None, 1.0, None], "score": [0, 0, 0]},
        {"image": [b"", b""], "file_name": ["1.png", "2.png"], "tags": [["fox", "snow"], ["tree"]]},
        {"path": ["1", "2"], "fox": [True, False], "snow": [1, 0], "tree": [0.0, 1.0]},
    ],
)
def test_parquet_is_read(read, columns):
    listing = read(parquet(columns), ["1.png", "2.png"], name="t.parquet")
    assert [entry.labels for entry in listing.entries] == [("fox", "snow"), ("tree",)]


def test_unusable_parquet_is_refused_with_the_cause(read):
    content = parquet({"image": [{"bytes": b"", "path": "a.png"}], "label": ["fox"]})
    with pytest.raises(InputError, match="Images within a table"):
        read(content, name="t.parquet")
    with pytest.raises(InputError, match="not a whole Parquet file"):
        read(content[:-9], name="t.parquet")


def test_a_json_document_may_be_one_long_line(read, monkeypatch):
    monkeypatch.setattr("jtp_dist.storage.decoding.MAX_LINE", 2**17)
    text = json.dumps({"a": {"tags": "fox", "note": "x" * 2**18}})
    assert read(text, name="t.json").entries[0].labels == ("fox",)


def test_the_parts_of_a_table_are_one_table(write):
    parts = {"p[0].csv": "id,tags\n1,fox\n", "p[1].csv": "id,tags,parent\n2,wolf,1\n"}
    root = write("1.png", "2.png", content=parts)
    parent, child = read_source(TableSource(path=root / "p[*].csv"), [], root).entries
    assert (parent.labels, child.labels, child.parent) == (("fox",), ("wolf",), parent.post)


def test_a_no_makes_a_negative_and_a_gap_beside_it_does_not(read):
    listing = read("path,fox,wolf\na.png,1,0\nb.png,0,0\nc.png,,1\n", ["a.png", "b.png", "c.png"])
    assert [(e.labels, e.unknown) for e in listing.entries] == [(("fox",), ()), ((), ()), (("wolf",), ("fox",))]
    listing = read("path,tag,probability,positive\na.png,'@_@,0.9,1\nb.png,'@_@,0.1,0\n")
    assert [entry.labels for entry in listing.entries] == [("@_@",), (), None]


def test_probabilities_without_a_verdict_are_cut_with_a_warning(read):
    listing = read("path,tag,probability\na.png,fox,0.9\nb.png,fox,0.1\n")
    assert [entry.labels for entry in listing.entries] == [("fox",), ()]
    assert "0.5 or more" in listing.warnings[0]


def test_another_suffix_never_takes_an_image_that_has_its_own_row(read):
    assert read("path,tags\na.jpg,wolf\na.png,fox\n", ["a.png"]).entries[0].labels == ("fox",)


def md5(number):
    return hashlib.md5(str(number).encode()).hexdigest()


def posts(write, files, columns="id,md5,tags"):
    """Read files, each with the number of the post whose content it has, with a table of the posts 1 and 100 to 104."""
    rows = [f"{n},{md5(n) if 'md5' in columns else ''},post{n}" for n in (1, *range(100, 105))]
    root = write(content={"t.csv": "\n".join([columns, *rows])} | {name: str(n) for name, n in files.items()})
    listing = read_source(TableSource(path=root / "t.csv"), [], root)
    found = {entry.path: entry.labels and int(entry.labels[0][4:]) for entry in listing.entries}
    return [found[name] for name in files], listing


def test_an_md5_finds_its_file_within_a_longer_name_and_after_reencoding(write):
    files = {f"__fox_by_someone__{md5(100)}.jpg": 100, f"sample-{md5(101).upper()}.jpg": 0, f"{md5(102)}.webp": 0}
    assert posts(write, files | {f"e621_104_{md5(103)}.png": 103})[0] == [100, 101, 102, 103]


def test_an_id_claims_no_stranger_in_a_library_that_is_named_by_md5(write):
    files = {f"{md5(100)}.png": 100, "101.png": 101, "x_102.png": 102, "comic/001.png": 0, "IMG_0103.jpg": 0}
    found, listing = posts(write, files)
    assert found == [100, 101, 102, None, None]
    assert "another md5" in listing.warnings[0]


def test_a_file_is_read_for_its_md5_only_once_until_it_changes(write, monkeypatch):
    root = posts(write, {f"{md5(100)}.png": 100, "101.png": 101})[1].root

    def labels():
        listing = read_source(TableSource(path=root / "t.csv"), [], root, hashes_folder=root / ".hashes")
        return next(entry.labels for entry in listing.entries if entry.path == "101.png")

    assert labels() == ("post101",)
    with monkeypatch.context() as patch:
        patch.delattr(hashlib, "md5")
        assert labels() == ("post101",)
    (root / "101.png").write_text("another image")
    assert labels() is None


def test_a_cell_of_only_sentences_is_reported(write):
    root = write("a.png", "b.png", content={"t.csv": 'path,tags\na.png,"fox, snow"\nb.png,A fox sleeps in the snow.'})
    listing = read_source(TableSource(path=root / "t.csv"), [], root)
    assert [entry.labels for entry in listing.entries] == [("fox", "snow"), None]
    assert "only sentences, such as t.csv:3" in listing.warnings[0]


@pytest.mark.parametrize("columns", ["id,md5,tags", "id,note,tags"])
@pytest.mark.parametrize("name", ["{}.jpg", "danbooru_{}.jpg", "{}_p0.jpg", "{} fox 2 tails.jpg"])
def test_a_library_that_is_named_by_id_may_be_reencoded(write, name, columns):
    assert posts(write, {name.format(n): 0 for n in (100, 101)}, columns)[0] == [100, 101]


def test_a_page_number_is_no_id(write):
    files = {"100.png": 100, "101.png": 101, "102.png": 102, "page_1.png": 0, "post_103.png": 103}
    assert posts(write, files, "id,note,tags")[0] == [100, 101, 102, None, 103]


def test_many_rows_or_images_without_a_partner_are_named(read):
    listing = read("path,tags\na.png,fox\nx.png,fox\ny.png,fox\n", ["a.png", "b.png", "c.png"])
    (warning,) = listing.warnings
    assert "2 of 3 rows name no image" in warning and "t.csv:3: x.png" in warning and "such as b.png" in warning
    assert [name[-14:] for name in listing.skipped.names("rows without an image")] == [
        "t.csv:3: x.png",
        "t.csv:4: y.png",
    ]


def test_an_export_of_a_whole_booru_raises_no_alarm(write):
    assert posts(write, {f"{md5(100)}.png": 100})[1].warnings == []


def test_a_column_of_text_is_not_passed_over_silently(read):
    (warning,) = read("path,Schlagwörter,favourite\na.png,fox,1\n").warnings
    assert '"Schlagwörter" is "fox"' in warning and '"columns"' in warning
