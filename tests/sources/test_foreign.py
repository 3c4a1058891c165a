"""Other tools' files, in the shapes that those tools write."""

import io
import json

import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jtp_dist.errors import InputError
from jtp_dist.sources import nested, read_source
from jtp_dist.sources.captions import CaptionsSource
from jtp_dist.sources.categories import read_categories
from jtp_dist.sources.relations import Relations
from jtp_dist.sources.table import TableSource
from jtp_dist.sources.text.net import cast_net

LABELS = [("red_fox", "snow"), ("tree",)]


@pytest.fixture
def table(write):
    def table(content, images=("a.png", "b.png"), name="t.json", **settings):
        content = content if isinstance(content, str | bytes) else json.dumps(content)
        root = write(*(f"images/{image}" for image in images), content={name: content})
        return read_source(TableSource(path=root / name, images=root / "images", **settings), ["fox"], root)

    return table


@pytest.fixture
def sidecars(write):
    def sidecars(*documents):
        content = {f"{number}.png.json": json.dumps(document) for number, document in enumerate(documents)}
        root = write(*(name.removesuffix(".json") for name in content), content=content)
        return read_source(CaptionsSource(path=root), [], root).entries

    return sidecars


def labels(listing):
    return [entry.labels for entry in listing.entries]


def denied(entry):
    return set(entry.answered) - set(entry.labels or ()) - set(entry.unknown)


def parquet(columns, features=None, **options):
    file = io.BytesIO()
    metadata = features and {"huggingface": json.dumps({"info": {"features": features}})}
    pyarrow.parquet.write_table(pyarrow.table(columns, metadata=metadata), file, **options)
    return file.getvalue()


MODERATION = {"src": "did:plc:x", "uri": "at://x", "val": "nudity", "cts": "2024-01-01"}
RECORDS = {
    "Bluesky": {"text": "wolf", "labels": [MODERATION], "hashtags": ["Red Fox", "snow"], "author": {"labels": ["x"]}},
    "several lists": {"labels": ["red fox"], "hashtags": ["snow"], "search_tags": "wolf", "locked_tags": ["-wolf"]},
    "a text and a list": {"tag_string": "red_fox", "keywords": ["snow"]},
    "Zerochan": {"tags": ["Outfit:Red Fox", "Theme:Snow"]},
    "services under tags": {"tags": {"my tags": ["red fox"], "PTR": ["snow"]}},
    "Hydrus's API": {
        "tags": {
            "6c": {"name": "my tags", "display_tags": {"0": ["red fox"], "2": ["wolf"]}},
            "7d": {"name": "public tag repository", "display_tags": {"1": ["snow"]}},
            "8e": {"name": "downloader tags", "storage_tags": {}, "display_tags": {}},
        }
    },
    "whole scores": {"tags": [{"name": n, "confidence": c} for n, c in [("red fox", 1), ("wolf", 0), ("snow", 1)]]},
    "pairs": {"tags": [["red fox", 1], ["wolf", 0], ["snow", 0.5]]},
    "parallel scores": {"labels": ["red fox", "wolf", "snow"], "scores": [0.9, 0.1, 0.7]},
    "LabelMe": {"shapes": [{"label": name, "points": [[1, 2]], "shape_type": "point"} for name in LABELS[0]]},
}


@pytest.mark.parametrize("tool", RECORDS)
def test_a_record_means_the_same_as_a_sidecar_and_as_a_row(sidecars, table, tool):
    (in_sidecar,) = sidecars(RECORDS[tool])
    (in_table,) = table([{"path": "a.png"} | RECORDS[tool]], ["a.png"]).entries
    assert in_sidecar.labels == in_table.labels == LABELS[0]
    assert denied(in_sidecar) == denied(in_table) == ({"wolf"} if "scores" in tool or tool == "pairs" else set())


@pytest.mark.parametrize(
    "document",
    [
        {"my tags": ["red fox"], "downloader tags": ["snow"], "urls": ["wolf"]},
        {"public tag repository": ["red fox"], "imported": ["snow"], "notes": ["wolf"]},
        {"metadata": {"my tags": ["red fox"], "PTR": ["snow"]}, "version": 1},
        [{"label": "red fox", "score": 0.9}, {"label": "snow", "score": 0.8}, {"label": "wolf", "score": 0.1}],
    ],
)
def test_every_service_of_a_sidecar_counts(sidecars, document):
    assert sidecars(document)[0].labels == LABELS[0]


def test_a_sidecar_with_only_noes_is_labelled_and_one_with_only_moderation_is_not(sidecars):
    entries = sidecars({"tags": ["Re:Zero"]}, {"tags": {"fox": 0.0}}, {"labels": [MODERATION], "hashtags": []})
    assert [entry.labels for entry in entries] == [("re:zero",), (), None]


def test_sidecars_keep_the_families_of_each_site(sidecars):
    parent, child, elsewhere, page = sidecars(
        {"category": "e621", "id": 1, "tags": ["fox"], "relationships": {"parent_id": None}},
        {"category": "e621", "id": 2, "tags": ["fox"], "relationships": {"parent_id": 1}},
        {"category": "gelbooru", "id": "1", "tags": "fox", "parent_id": "0"},
        {"category": "manga", "id": 1, "tags": ["fox"]},
    )
    assert child.parent == parent.post != elsewhere.post
    assert (parent.parent, elsewhere.parent, page.post) == (None, None, None)


POSTS = [
    {
        "id": number,
        "file": {"ext": "png", "md5": f"{number:032x}"},
        "tags": {"species": ["fox"], "lore": ["snow"]},
        "score": {"up": 0},
        "flags": {"deleted": number == 103},
        "relationships": {"parent_id": 101 if number == 102 else None},
    }
    for number in (101, 102, 103)
]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.json", {"posts": POSTS}),
        ("t.json", [{"posts": POSTS[:1]}, {"posts": POSTS[1:]}, {"posts": []}]),
        ("t.jsonl", "\n".join(json.dumps({"post": post}) for post in POSTS)),
        ("t.parquet", parquet({key: [post[key] for post in POSTS] for key in POSTS[0]})),
        (
            "t.csv",
            "id,file.md5,tags.species,tags.lore,flags.deleted,relationships.parent_id\n"
            + "".join(
                f"{n},{n:032x},['fox'],['snow'],{n == 103},{101.0 if n == 102 else ''}\n" for n in (101, 102, 103)
            ),
        ),
    ],
    ids=["a page", "pages", "lines", "parquet", "flattened"],
)
def test_fields_are_found_within_objects(table, name, content):
    listing = table(content, [f"{n:032x}.png" for n in (101, 102, 103)], name)
    parent, child = listing.entries
    assert (parent.labels, child.parent, listing.skipped) == (("fox", "snow"), parent.post, {"deleted posts": 1})


def test_any_field_within_an_object_can_be_named(table):
    records = [{"media": {"src": "a.png"}, "truth": {"_cls": "Classifications", "classifications": [{"label": "fox"}]}}]
    assert labels(table(records, ["a.png"], columns={"path": "media.src", "tags": "truth"})) == [("fox",)]


def task(image, *results, **more):
    annotations = [{"id": 1, "completed_by": 1, "was_cancelled": False, "result": list(results)}]
    cancelled = {"was_cancelled": True, "result": [choices("wolf")]}
    return {"id": 7, "annotations": [*annotations, cancelled], "data": {"image": image}} | more


def choices(*names):
    return {"id": "x1", "type": "choices", "from_name": "choice", "to_name": "image", "value": {"choices": names}}


def box(name):
    return {"type": "rectanglelabels", "original_width": 9, "value": {"x": 1.5, "y": 2, "rectanglelabels": [name]}}


A, B = "/data/upload/3/0a1b2c3d-a.png", "/data/upload/3/ffffffff-b.png"
EXPORTS = {
    "Label Studio": [task(A, choices("red fox", "snow")), task(B, box("tree"), predictions=[{"result": [box("x")]}])],
    "its JSON-MIN": [
        {"image": A, "id": 1, "choice": {"choices": ["red fox", "snow"]}, "annotator": 1},
        {"image": B, "id": 2, "choice": "tree", "annotator": 1},
    ],
    "its boxes": [
        {"image": A, "label": [box("red fox")["value"], box("snow")["value"]]},
        {"image": B, "label": [box("tree")["value"]]},
    ],
    "its CSV": f'annotator,choice,id,image\n1,red fox,1,{A}\n2,"{{""choices"": [""snow""]}}",1,{A}\n1,tree,2,{B}\n',
    "FiftyOne": {"classes": ["tree", "snow", "red fox"], "labels": {"a": [2, 1], "b": 0}},
    "its numbers retyped": {"classes": ["tree", "snow", "red fox"], "labels": {"a": [2.0, "1"], "b": 0.0}},
    "its names": {"classes": None, "labels": {"a": ["red fox", "snow"], "b": {"label": "tree", "confidence": None}}},
    "its detections": {
        "classes": ["tree", "snow", "red fox"],
        "labels": {"a": [{"label": n, "bounding_box": [0, 0, 1, 1]} for n in (2, 1)], "b": [{"label": 0}]},
    },
    "COCO": {
        "images": [{"id": 0, "file_name": "images/0a1b2c3d-a.png"}, {"id": 1, "file_name": "b.png"}],
        "categories": [{"id": 5, "name": "red fox"}, {"id": 6, "name": "snow"}, {"id": 7, "name": "tree"}],
        "annotations": [{"id": n, "image_id": n // 7, "category_id": n} for n in (5, 6, 7)],
    },
    "Open Images": "ImageID,Source,LabelName,Confidence\na,x,red fox,1\na,x,snow,1\nb,x,snow,0\nb,x,tree,1\n",
    "per cent": "file;class;conf\na.png;red fox;95%\na.png;snow;0,5\nb.png;snow;4 %\nb.png;tree;\n",
    "scores": "file,label,score\na.png,red fox,0.9\na.png,snow,1\nb.png,snow,0\nb.png,tree,1\n",
    "a list's confidence": 'file,tags,confidence\na.png,"red fox, snow",1\nb.png,"snow, red fox",0\nb.png,tree,1\n',
}


@pytest.mark.parametrize("tool", EXPORTS)
def test_each_tools_export_gives_its_labels(table, tool):
    assert labels(table(EXPORTS[tool])) == LABELS


@pytest.mark.parametrize(
    "written",
    [
        "/data/upload/1/0a1b2c3d-Été_1.png",
        "/data/upload/1/0a1b2c3d-%C3%89t%C3%A9_1.png",
        "/data/local-files/?d=old/x/%C3%89t%C3%A9%20%281%29.png",
        "s3://bucket/x/Été (1).png",
        "https://example.com/x/Été%20(1).png?size=large",
        "D:\\old\\x\\Été (1).png",
    ],
)
def test_an_address_finds_its_image(table, written):
    assert labels(table([{"image": written, "label": "fox"}], ["x/Été (1).png"])) == [("fox",)]


def test_an_address_never_takes_an_image_that_may_be_another(table):
    rows = "path,tags\n/x/train/a.png,fox\n/x/test/a.png,wolf\n/x/b.png,cat\n/x/test/c.png,owl\n"
    assert labels(table(rows, ["a.png", "b.png", "train/c.png"])) == [None, ("cat",), None]
    with pytest.raises(InputError, match=r"could be c\.png or train/c\.png"):
        table("path,tags\n/data/upload/1/0a1b2c3d-c.png,fox\n", ["c.png"])


@pytest.mark.parametrize(
    ("text", "noes"),
    [
        ("file,label,confidence\na.png,fox,1\na.png,cat,0\nb.png,fox,0.2\n", [{"cat"}, {"fox"}]),
        ("file,fox,cat,owl\na.png,1,0,x\nb.png,0,,\n", [{"cat"}, {"fox"}]),
        ("file,label\na.png,fox\nb.png,cat\n", [set(), set()]),
    ],
)
def test_an_explicit_no_differs_from_an_absent_label(table, text, noes):
    assert list(map(denied, table(text).entries)) == noes


def test_a_score_just_under_the_cut_is_neither_yes_nor_no(write):
    content = {
        "t.csv": "file,label,confidence\na.png,fox,0.4\na.png,cat,1\n",
        "a.json": '{"tags": {"fox": 0.4, "cat": 1}}',
    }
    root = write("a.png", content=content)
    for source in (TableSource(path=root / "t.csv"), CaptionsSource(path=root)):
        (entry,) = read_source(source, ["fox"], root).entries
        assert (entry.labels, entry.answered, entry.unknown) == (("cat",), ("cat",), ("fox",))


def test_a_list_outranks_a_caption_and_not_a_column_of_classes(table):
    assert labels(table("file,caption,tags_general\na.png,wolf,fox\n", ["a.png"])) == [("fox",)]
    assert labels(table("file,label,keywords\na.png,fox,wolf\n", ["a.png"])) == [("fox",)]


def test_a_caption_beside_the_lists_is_left_to_the_net(table, write):
    rows = [
        ("snow", "A fox lies in the snow."),
        ("fox ears, hat", "fox ears, hat"),
        ("fox, hat", "A fox."),
        ("", "fox"),
    ]
    images = [f"{number}.png" for number in range(4)]
    text = "".join(f'{image},"{tags}","{caption}"\n' for image, (tags, caption) in zip(images, rows, strict=True))
    from_table = table("file,tags,caption\n" + text, images)
    records = {
        f"images/{n}.json": json.dumps({"tags": tags, "caption": caption}) for n, (tags, caption) in enumerate(rows[:3])
    }
    root = write(content=records) / "images"
    for listing in (from_table, CaptionsSource(path=root).read(root, ["fox"])):
        cast_net(listing, ["fox"], Relations({}, []))
        assert labels(listing) == [("snow",), ("fox_ears", "hat"), ("fox", "hat"), None]
        assert [entry.unknown for entry in listing.entries] == [("fox",), (), (), ()]


@pytest.mark.parametrize(
    ("suffix", "content"),
    [
        ("txt", "cat: 0.9, fox: 0.1"),
        ("txt", '{"cat": 0.9, "fox": 0.1}'),
        ("json", '{"tags": "cat (90%), fox (10%)"}'),
        ("json", '{"tags": {"cat": "0.9", "fox": "0.1"}}'),
        ("json", '{"labels": ["cat", "fox"], "probs": [0.9, 0.1]}'),
        ("json", '{"Labels": [{"Name": "Cat", "Confidence": 98.2}, {"Name": "Fox", "Confidence": 12.5}]}'),
        ("json", '{"shapes": [], "flags": {"cat": true, "fox": false}}'),
    ],
)
def test_a_low_score_is_an_answer_wherever_it_stands(write, suffix, content):
    root = write("a.png", content={f"a.{suffix}": content})
    (entry,) = CaptionsSource(path=root).read(root, ["fox"]).entries
    assert entry.labels == ("cat",) and "fox" in entry.answered and not entry.unknown


def test_a_score_that_is_no_probability_denies_nothing(table):
    listing = table("file,label,score\na.png,fox,0\nb.png,cat,37\n")
    assert labels(listing) == [("fox",), ("cat",)] and '"score" is "37"' in listing.warnings[0]
    assert labels(table("file,tags,score\na.png,fox,0\nb.png,cat,1\n")) == [("fox",), ("cat",)]
    with pytest.raises(InputError, match='"confidence" is "37"'):
        table("file,label,confidence\na.png,fox,0\nb.png,cat,37\n")


CLASSES = {"_type": "ClassLabel", "names": ["tree", "snow", "red fox"]}


@pytest.mark.parametrize(
    ("cells", "feature", "expected"),
    [
        ([2, 0], CLASSES, [("red_fox",), ("tree",)]),
        ([2, -1], CLASSES, [("red_fox",), None]),
        ([[2, 1], [0]], {"_type": "List", "feature": CLASSES}, LABELS),
        ([[2, 1], [0]], [CLASSES], LABELS),
        ([2, 0], {"_type": "Value", "dtype": "int64"}, [("2",), ("0",)]),
    ],
)
def test_class_numbers_get_the_names_in_the_schema(table, cells, feature, expected):
    content = parquet({"file_name": ["a.png", "b.png"], "label": cells}, {"label": feature})
    assert labels(table(content, name="t.parquet")) == expected


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (parquet({"file": ["a.png"], "label": [3]}, {"label": CLASSES}), "t.parquet", "class 3 has no name"),
        ({"classes": ["fox"], "labels": {"a": 1}}, "t.json", "class 1 has no name"),
        (EXPORTS["COCO"] | {"categories": []}, "t.json", "COCO's format"),
    ],
    ids=["Parquet", "FiftyOne", "COCO"],
)
def test_a_class_without_a_name_is_refused(table, content, name, message):
    with pytest.raises(InputError, match=message):
        table(content, name=name)


def test_a_bad_byte_in_parquet_never_crashes_and_a_checksum_finds_it_in_a_value(table):
    columns = {"path": ["a.png", "b.png"], "tags": [list(own) for own in LABELS]}
    content = parquet(columns, write_page_checksum=True, compression="none", store_schema=False)
    refused = set()
    for at in range(len(content)):
        try:
            table(content[:at] + bytes([content[at] ^ 2]) + content[at + 1 :], name="t.parquet")
        except InputError:
            refused.add(at)
    assert {content.index(value) for value in (b"red_fox", b"snow", b"a.png")} <= refused


KEYS = st.sampled_from(["tags", "labels", "scores", "label", "name", "post", "my tags", "tags_x", "display_tags", "0"])
LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "fox", "[1]", "['a']", "{}"])


@given(st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3)))
def test_any_json_gives_text_or_nothing(document):
    assert all(isinstance(label, str) for written in nested.in_record(document).values() for label in written)


@pytest.mark.parametrize(
    ("rows", "category"),
    [
        ([{"name": " X", "category": 5.0, "is_locked": False}], "species"),
        ([{"name": "x", "category": 5, "is_deprecated": False}], "meta"),
        ([{"name": "x", "category": 5}, {"name": "highres", "category": 5}], "meta"),
    ],
)
def test_a_category_has_its_own_sites_number(write, rows, category):
    assert read_categories(write(content={"tags.json": json.dumps(rows)}) / "tags.json", ["x"]) == {"x": category}
