import csv
import gzip
import io
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jtp_dist.data.sources import read_source
from jtp_dist.data.sources.table import TableSource
from jtp_dist.errors import InputError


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
        'sep=;\nMy pictures, with tags\n\n File Name ; "TAGS" ;;\n;;;\n a.png ; "red fox, snow" ;;\nb.png;tree',
        "Tags\tPath\nred_fox snow\ta.png\ntree\tb.png\n",
        "path,tags\na.png,red fox,snow\nb.png,tree\n",
        "path,tag\na.png,red_fox\nb.png,tree\na.png,snow\n",
        'path,tags\na.png,"red fox\nsnow"\nb.png,tree\n',
        ",path,tags\n0,a.png,\"['red fox', 'snow']\"\n1,b.png,['tree']\n",
        '{"file_name": "a.png", "text": "red fox, snow"}\n\n{"text": "tree", "file_name": "b.png"}\n',
        '{"path": "a.png", "tags": [{"id": 1, "name": "red_fox"}, {"name": "snow"}]}\n{"id": 0}\n'
        '{"path": "b.png", "tags": {"general": ["tree"], "lore": []}}',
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
        ("a.png,fox\n", 'expected the columns "path"'),
        ("path,tags,Tags\n", ':1: 2 columns are named "tags"'),
        ('path,tags\nb.png,"two\nlines"\nb.png,"fox\nc.png,wolf\n', ":4: a quote opens"),
        ('path,tags\nb.png,"fox\nx/a.png,"wolf"\n', ":2: a quote opens"),
        ("tags,path\nfox,snow,b.png\n", ":2: this row has 3 cells"),
        ("path,tags,deleted\nb.png,fox,maybe\n", ':2: "deleted" is "maybe"'),
        ("path,tags\na.png,fox\n", ':2: "a.png" could be x/a.png or y/a.png'),
        ("path,tags\nc.png,fox\n", 'Set "images"'),
        ('{"path": "b.png", "tags": "fox"}\n{"path": "b', ":2: this is not valid JSON"),
        ('[{"path": "b.png", "tags": "fox"}]', "one object per line"),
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
