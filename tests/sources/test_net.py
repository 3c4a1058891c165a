import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jtp_dist.manifest.load import load_manifest
from jtp_dist.sources import read_source
from jtp_dist.sources.captions import CaptionsSource
from jtp_dist.sources.labels import normalise
from jtp_dist.sources.listing import Entry, Listing
from jtp_dist.sources.relations import Relations
from jtp_dist.sources.text.net import cast_net
from jtp_dist.sources.text.reader import LabelReader

LIBRARIES = {
    "commas": ["wolf, deep snow", "cat, sofa", "owl, night sky"],
    "spaces": ["wolf deep_snow", "cat red_sofa", "owl night_sky"],
    "lines": ["wolf\ndeep snow", "cat\nsofa", "owl\nnight sky"],
    "bars": ["wolf|deep snow", "cat|sofa", "owl|night sky"],
}
# A tag, the letters of its script, and what stands between words.
SCRIPTS = [
    ("fox", "abcdeghilmnrstuäé", " "),
    ("red fox", "abcghilmnstu", " "),
    ("рыжая лиса", "бвгдежзкмноп", " "),
    ("αλεπού", "βγδζηθικμν", " "),
    ("लोमड़ी", "कखगचजतनिुे", " "),
    ("ثعلب", "اتجحدرسصقكمن", " "),
    ("여우", "가는을에서눈위다", " "),
    ("狐狸", "一只在雪地里坐着树", ""),
    ("キツネ", "がのはをに雪中寝", ""),
    ("จิ้งจอก", "หมานบะสวย", ""),
]
MARKS = [*",;|/\\:#*\"'()[]{}<>=~·•—，、；。｜／！？.!?&+\t\n", ", ", ". ", " - ", " | ", "||", " and ", "::"]


def catch(captions, wanted=("fox",), aliases=None, implications=(), **settings):
    """Each image's standing for the first wanted label, and the listing."""
    listing = Listing(Path("set"))
    reader = LabelReader(listing, CaptionsSource(path="set", **settings), wanted)
    reader.add(dict(enumerate(captions)), "captions")
    for number in range(len(captions)):
        listing.entries.append(Entry(f"{number}.png", 0, b"", None).saying(reader.labels(number)))
    cast_net(listing, list(map(normalise, wanted)), Relations(aliases or {}, implications))
    return standings(listing, normalise(wanted[0])), listing


def standings(listing, tag):
    """+ for a positive, - for a negative, ? for an unknown image, and a space for an unlabelled one."""
    return "".join(
        "+" if tag in (entry.labels or ()) else "?" if tag in entry.unknown else "-" if entry.labels else " "
        for entry in listing.entries
    )


@given(st.data(), st.sampled_from(SCRIPTS), st.sampled_from(list(LIBRARIES)), st.integers(1, 4))
def test_a_tag_in_random_prose_never_makes_a_negative(data, script, library, copies):
    tag, letters, space = script
    words = st.lists(st.builds("{}{}".format, st.text(letters, min_size=1), st.sampled_from(["", "", ","])), max_size=6)
    before, after = data.draw(
        st.tuples(words, words).filter(
            lambda pair: not any(w[-1] == "," for w in pair[0][-2:] + pair[1][:2]) and sum(map(len, pair)) > 1
        )
    )
    sentence = space.join([*before, tag, *after]) + data.draw(st.sampled_from(["", ".", "!", "。"]))
    sentence = data.draw(st.sampled_from([sentence, sentence.capitalize()]))
    caption = data.draw(st.sampled_from(["{}", "{}\n", "tree, {}", "tree\n{}", "{}\ntree, hat"])).format(sentence)
    found, listing = catch([caption] * copies + LIBRARIES[library] * 10, [tag])
    assert found[0] in "+?" and set(found[copies:]) <= {"-"}
    assert found[0] == "+" or "0.png" in listing.warnings[-1]


@given(st.data(), st.sampled_from(SCRIPTS), st.sampled_from(list(LIBRARIES)))
def test_a_tag_between_random_separators_never_makes_a_negative(data, script, library):
    tag, letters, _ = script
    others = data.draw(st.lists(st.text(letters, min_size=2), min_size=1, max_size=4))
    first, *rest = data.draw(st.permutations([data.draw(st.sampled_from([tag, tag.replace(" ", "_")])), *others]))
    caption = first + "".join(data.draw(st.sampled_from(MARKS)) + label for label in rest)
    found, listing = catch([caption, *LIBRARIES[library] * 10], [tag])
    assert found[0] in "+?" and set(found[1:]) == {"-"}
    assert found[0] == "+" or "0.png" in listing.warnings[-1]


@pytest.mark.parametrize(
    "piece",
    [
        *("fox|snow", "tree/fox/snow", "snow;fox", "fox. schön", "animal:fox", "#fox", "'fox'", "**fox**", "fox!"),
        *(
            "fox+snow",
            "fox\\ice",
            "fox & wolf",
            "（fox:1.2）",
            "- fox",
            "species:wolf|species:fox",
            "fox: 0.4",
            "(fox:0)",
        ),
        *("photo of a fox", "a fox", "fox sofa", "two young foxes are playing", "fox blue_sky", "vixen (fox)"),
        *("foxes", "two foxes", "fox 12", "ｆｏｘ", "f\xadox", "fox\u2060"),
    ],
)
def test_the_warning_shows_what_was_caught(piece):
    found, listing = catch(["fox, hat", f"{piece}, tree", *LIBRARIES["commas"]])
    assert found == "+?---"
    (warning,) = listing.warnings
    assert '1.png has "fox" in' in warning
    assert [reason for reason, name in listing.skipped.named() if name.startswith("1.png")] and not listing.skipped


@pytest.mark.parametrize("label", ["fox cub", "fox-girl", "foxglove", "firefox logo on a screen", "fox: 0.1"])
def test_a_longer_name_is_another_label(label):
    found, listing = catch(["fox, hat", f"{label}, tree"])
    assert (found, listing.warnings) == ("+-", [])


@pytest.mark.parametrize("label", ["fox shadow puppet", "star fox (series)", "fox;gate"])
def test_a_label_is_established_by_several_lists_or_by_the_manifest(label):
    lists = [f"{label}, {other}" for other in ("hat", "tree", "snow")]
    assert catch(["fox, hat"] * 40 + lists[:2])[0][40:] == "??"
    found, listing = catch(["fox, hat"] * 40 + lists)
    assert (found[40:], listing.warnings) == ("---", [])
    found, listing = catch(["fox, hat"] * 3 + lists)
    assert found[3:] == "---" and "hard_negatives" in listing.warnings[0]
    found, listing = catch(["fox, hat", lists[0]], ["fox", label])
    assert (found, listing.warnings) == ("+-", [])


@pytest.mark.parametrize(
    ("tag", "text"),
    [
        ("лиса", "Мы видим лису в снегу."),
        ("fuchs", "Zwei Füchse sitzen im Schnee."),
        ("écureuil", "ecureuil"),
        ("tilki", "TİLKİ"),
        ("straße", "STRASSE"),
        ("キツネ", "ｷﾂﾈ"),
        ("ثعلب", "ثَعْلَب"),
        ("여우", "여우가"),
        ("red fox", "#RedFox"),
    ],
)
def test_another_form_of_a_tag_makes_no_negative(tag, text):
    assert catch([f"hat, snow\n{text}", *LIBRARIES["commas"]], [tag])[0] == "?---"


@pytest.mark.parametrize(("label", "uses"), [("a fox", 3), ("flying fox", 1), ("flying fox", 30)])
def test_a_name_that_ends_with_the_tag_is_never_silently_a_negative(label, uses):
    found, listing = catch(["fox, hat"] * 3 + [f"{label}, hat"] * uses)
    assert found[3:] == "-" * uses and normalise(label) in listing.warnings[0]


def test_a_booru_keeps_its_negatives():
    common = [f"{label} hat_{number}" for label in ("fox_shadow_puppet", "star_fox") for number in range(9)]
    assert catch(["fox red_hat", "ears red_hat", "fox_ears hat", "foxy red_hat", *common])[0] == "+" + "-" * 21


def test_repeating_establishes_neither_a_template_nor_two_joined_labels():
    assert catch(["fox, hat"] * 9 + ["a photo of a fox"] * 9)[0][9:] == "?" * 9
    assert catch(["fox, hat"] + [f"a photo of a fox, hat{number}" for number in range(9)])[0][1:] == "?" * 9
    assert catch(["fox, hat"] + [f"a fox, hat{number}" for number in range(9)])[0][1:] == "?" * 9
    assert catch(["fox, wolf"] * 99 + [f"fox/wolf, hat{number}" for number in range(9)])[0][99:] == "?" * 9


@pytest.mark.parametrize(
    ("odd", "library"),
    [
        ("red_fox solo", "commas"),
        ("red fox, solo", "spaces"),
        ("red fox solo", "spaces"),
        ("hat\nred fox, solo", "lines"),
    ],
)
def test_a_list_in_another_style_makes_no_negative(odd, library):
    assert catch([odd, *LIBRARIES[library]], ["red_fox"])[0] == "?---"


def test_an_image_that_has_the_tag_raises_no_alarm():
    assert catch(["fox/wolf, fox\nA fox lies in the snow."])[1].warnings == []


def test_a_hidden_label_stands_for_its_alias_and_what_it_implies():
    assert catch(["vulpine/snow, hat"], ["canid"], {"vulpine": "fox"}, [("fox", "canid")])[0] == "?"


def read(folder, captions, tag="fox", setting=""):
    for number, caption in enumerate(captions):
        (folder / f"{number}.png").touch()
        (folder / f"{number}.txt").write_bytes(caption.encode() if isinstance(caption, str) else caption)
    (folder / "m.yaml").write_text(f"model: builtin:demo\nsources: [{{kind: captions, path: ., {setting}}}]\ntags: [a]")
    listing = read_source(load_manifest(folder / "m.yaml").sources[0], [tag], folder)
    cast_net(listing, [tag], Relations({}, []))
    return listing


@pytest.mark.parametrize("captions", [["tree/fox, hat", "wolf, snow"], ["tree/fox blue_sky", "wolf"], ["fox|hat", "a"]])
def test_the_separator_that_the_warning_names_cures_it(tmp_path, captions):
    (warning,) = read(tmp_path, captions).warnings
    cured = read(tmp_path, captions, setting=warning.split("`")[1])
    assert cured.warnings == []
    assert cured.entries[0].labels == tuple(re.findall(r"\w+", captions[0]))


@pytest.mark.parametrize(
    ("tag", "caption", "encoding"),
    [
        ("狐狸", "狐狸, 雪地", "big5"),
        ("狐狸", "一隻狐狸在雪地裡睡覺。", "big5"),
        ("狐狸", "狐狸", "gbk"),
        ("きつね", "きつね, 雪", "euc_jp"),
        ("лиса", "лиса, снег", "koi8-r"),
        ("αλεπού", "αλεπού, χιόνι", "cp1253"),
        ("liška", "liška, sníh", "cp1250"),
    ],
)
def test_a_code_page_that_is_guessed_wrongly_makes_no_negative(tmp_path, tag, caption, encoding):
    found = standings(read(tmp_path, [caption.encode(encoding), "wolf, snow", "café, hat".encode("cp1252")], tag), tag)
    assert found[0] != "-" and found[1:] == "--"
