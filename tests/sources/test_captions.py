import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jtp_dist.errors import InputError
from jtp_dist.sources import read_source
from jtp_dist.sources.captions import CaptionsSource

WORDS = st.builds(str.format, st.sampled_from(["{}", "x({})"]), st.text("abé猫29:/", min_size=1))


def labels(root, **settings):
    return {entry.path: entry.labels for entry in read_source(CaptionsSource(path=root, **settings), [], root).entries}


def test_each_image_finds_its_own_caption(write):
    texts = {"a.txt": "1", "b.v2.caption": "2", "c.png.txt": "3", "c.txt": "4", "D.TXT": "5", "e\u0301.txt": "6"}
    root = write("a.png", "A.png", "b.v2.jpg", "c.png", "c.jpg", "d.png", "\xe9.png", content=texts)
    found = {path: own and own[0] for path, own in labels(root).items()}
    assert found == {
        "a.png": "1",
        "A.png": None,
        "b.v2.jpg": "2",
        "c.png": "3",
        "c.jpg": "4",
        "d.png": "5",
        "é.png": "6",
    }


def test_a_missing_empty_or_damaged_caption_makes_no_negative(write):
    root = write("a.png", "b.png", "c.png", "d.png", content={"a.txt": "fox", "b.txt": " \n", "c.txt": bytes(9)})
    listing = read_source(CaptionsSource(path=root), [], root)
    assert [entry.labels for entry in listing.entries] == [("fox",), None, None, None]
    assert "c.txt" in listing.warnings[0]


def test_the_style_can_be_set(write):
    root = write("a.png", content={"a.txt": "one, two"})
    assert labels(root, style="lines") == {"a.png": ("one,_two",)}


def test_a_source_without_any_caption_is_refused(write):
    with pytest.raises(InputError, match="has a caption"):
        labels(write("a.png"))


@given(
    written=st.lists(st.builds("{}_{}".format, WORDS, WORDS), min_size=2, unique=True),
    separator=st.sampled_from([", ", ",", " ", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_every_style_gives_the_same_labels(tmp_path_factory, written, separator, encoding):
    root = tmp_path_factory.mktemp("captions")
    spelt = written if separator == " " else [label.replace("_", " ").replace("(", r"\(") for label in written]
    (root / "a.png").touch()
    (root / "a.txt").write_bytes(separator.join(spelt).encode(encoding))
    assert labels(root) == {"a.png": tuple(written)}


def captioned(write, captions, **settings):
    texts = {f"{number}.txt": caption for number, caption in enumerate(captions)}
    root = write(*(name.replace("txt", "png") for name in texts), content=texts)
    listing = read_source(CaptionsSource(path=root, **settings), [], root)
    return [entry.labels for entry in listing.entries], listing.warnings


def test_each_encoding_among_the_captions_gets_one_warning(write):
    found, warnings = captioned(write, ["狐狸, 雪地".encode(name) for name in ["gbk"] * 5 + ["utf-8", "utf-16"]])
    assert found == [("狐狸", "雪地")] * 7
    assert len(warnings) == 2
    assert "0.txt, 1.txt, 2.txt and 2 more: not UTF-8, so read as gb18030" in warnings[0]
    assert "6.txt: not UTF-8, so read as utf-16" in warnings[1]


def test_the_encoding_can_be_set_and_leaves_utf_8_alone(write):
    found, warnings = captioned(write, ["лиса".encode("koi8-r"), "fox"], encoding="KOI8-R")
    assert (found, warnings) == ([("лиса",), ("fox",)], [])
    found, warnings = captioned(write, ["лиса".encode("koi8-r"), "лиса"], encoding="KOI8-R")
    assert found == [("лиса",)] * 2
    assert "1.txt: read as utf-8" in warnings[0]


def test_a_caption_that_does_not_fit_the_encoding_is_named(write):
    found, warnings = captioned(write, ["fox", b"caf\xe9"], encoding="gbk")
    assert found == [("fox",), None]
    assert "1.txt cannot be read as gbk" in warnings[0] and '"encoding"' in warnings[0]


@pytest.mark.parametrize(
    ("name", "document"),
    [
        ("a.png.json", {"id": 1, "tags": {"species": ["red_fox"], "general": ["snow"], "lore": []}}),
        ("a.png.json", {"tag_string": "red_fox snow", "search_tags": "wolf", "tag_string_general": "snow"}),
        ("a.png.json", {"tags": "red_fox snow", "category": "gelbooru"}),
        ("a.png.json", {"tags_species": ["red_fox"], "tags_general": ["snow"], "tags_count": 2}),
        ("a.png.json", {"tags": [{"name": "red fox", "translated_name": "wolf"}, {"name": "snow"}], "caption": "wolf"}),
        ("a.json", {"post": {"tags": {"species": "red_fox", "general": "snow"}}}),
        ("a.json", {"caption": "red fox, snow", "caption_short": "wolf"}),
        ("a.json", {"tags": {"red fox": 0.9, "snow": 0.6, "wolf": 0.1}}),
        ("a.png.json", ["species:red fox", "snow"]),
        ("a.png.json", {"my tags": ["species:red fox", "snow"], "urls": ["wolf"]}),
        (
            "a.png.json",
            {"tags": {"6c": {"name": "my tags", "storage_tags": {"0": ["red fox", "snow"], "2": ["wolf"]}}}},
        ),
        ("a.png.tags.txt", "species:red fox\nsnow"),
        ("A.tags.txt", "red fox\nsnow"),
    ],
)
def test_each_tools_sidecar_gives_its_labels(write, name, document):
    root = write("a.png", content={name: document if isinstance(document, str) else json.dumps(document)})
    listing = read_source(CaptionsSource(path=root), [], root)
    assert (listing.entries[0].labels, listing.warnings, listing.skipped) == (("red_fox", "snow"), [], {})


def test_a_caption_does_not_shadow_other_sidecars(write):
    content = {"a.txt": "red fox, hat", "a.png.json": '{"tag_string": "snow tree"}', "a.png.tags.txt": "blue sky"}
    others = {"b.txt": "cat", "b.json": '{"caption": "wolf"}', "a.png.urls.txt": "wolf"}
    found = labels(write("a.png", "b.png", content=content | others))
    assert found == {"a.png": ("red_fox", "hat", "blue_sky", "snow", "tree"), "b.png": ("cat",)}


def test_json_that_is_broken_or_has_no_labels_makes_no_negative(write):
    root = write("a.png", "b.png", "c.png", content={"b.json": '{"tags": ["fo', "c.json": '{"width": 1}'})
    with pytest.raises(InputError, match=r"c\.json has no labels .* keys are: width"):
        labels(root)
    listing = read_source(CaptionsSource(path=write(content={"a.json": '["fox"]'})), [], root)
    assert [entry.labels for entry in listing.entries] == [("fox",), None, None]
    assert "b.json is not valid JSON" in listing.warnings[0]
    assert ("images without labels", "c.png") in set(listing.skipped.named())


def test_a_caption_of_only_sentences_makes_no_negative(write):
    found, (warning,) = captioned(write, ["fox, snow", "A fox sleeps under a tree. Its fur is red."])
    assert found == [("fox", "snow"), None] and "1.txt" in warning


def test_captions_that_miss_their_images_are_named(write):
    root = write("a.png", "b.png", "c.png", content={"a.txt": "fox", "b_tags.txt": "fox", "c_tags.txt": "fox"})
    (warning,) = read_source(CaptionsSource(path=root), [], root).warnings
    assert "such as b.png" in warning and "such as b_tags.txt" in warning


def test_the_example_shows_a_list_of_several_labels(write):
    root = write("a.png", "b.png", content={"a.txt": "fox", "b.txt": "(Red Fox:1.2)/snow\n"})
    example = read_source(CaptionsSource(path=root, separator="/"), [], root).examples
    assert example == [("b.txt", "(Red Fox:1.2)/snow", ("red_fox", "snow"), 'style: lines, separator: ["/"]')]
