import re
from pathlib import Path

import pytest

from jtp_dist.manifest.load import load_manifest
from jtp_dist.sources import read_source
from jtp_dist.sources.captions import CaptionsSource
from jtp_dist.sources.listing import Entry, Listing
from jtp_dist.sources.relations import Relations
from jtp_dist.sources.text.hidden import catch_hidden_labels


def catch(labels, wanted=("fox",), aliases=None, implications=()):
    listing = Listing(Path("set"), entries=[Entry(f"{n}.png", 0, b"", own) for n, own in enumerate(labels)])
    catch_hidden_labels(listing, wanted, Relations(aliases or {}, implications))
    assert [entry.labels for entry in listing.entries] == list(labels)
    return [entry.unknown for entry in listing.entries], listing.warnings


@pytest.mark.parametrize(
    "label",
    [
        *("fox|snow", "tree/fox/snow", "snow;fox", "fox,", "fox._schön", "animal:fox", "#fox", "'fox'", "**fox**"),
        *("fox_0.93", "fox+snow", "fox_&_wolf", "fox—snow", "（fox:1.2）", "photo_of_a_fox", "a_fox_in_snow"),
        *(
            "fox:0.93",
            "fox_(0.93)",
            "(fox)",
            "hat_(fox:1.2)",
            "-_fox",
            "tree_-_fox",
            "fox!",
            "species:wolf|species:fox",
        ),
    ],
)
def test_a_hidden_tag_makes_no_negative(label):
    unknown, (warning,) = catch([("fox",), (label, "snow"), ("wolf",), None])
    assert unknown == [(), ("fox",), (), ()]
    assert f'"{label}" for 1.png' in warning


@pytest.mark.parametrize(
    "label",
    [
        *("flying_fox", "fox_tail", "fox-girl", "fox's_den", "fox_(studio)", "vixen_(fox)", "fox.com", "red_fox|snow"),
        *("a_flying_fox", "tails_the_fox"),
    ],
)
def test_a_longer_label_is_another_label(label):
    assert catch([("fox",), (label,)]) == ([(), ()], [])


@pytest.mark.parametrize("captions", [["tree/fox, hat", "wolf, snow"], ["tree/fox blue_sky", "wolf"], ["fox|hat", "a"]])
def test_the_separator_that_the_warning_names_cures_it(tmp_path, captions):
    for number, text in enumerate(captions):
        (tmp_path / f"{number}.png").touch()
        (tmp_path / f"{number}.txt").write_text(text)

    def read(setting):
        text = f"model: builtin:demo\nsources: [{{kind: captions, path: ., {setting}}}]\ntags: [fox]"
        (tmp_path / "m.yaml").write_text(text)
        listing = read_source(load_manifest(tmp_path / "m.yaml").sources[0], ["fox"], tmp_path)
        catch_hidden_labels(listing, ["fox"], Relations({}, []))
        return listing

    (warning,) = read("").warnings
    cured = read(warning.split("`")[1])
    assert cured.warnings == []
    assert cured.entries[0].labels == tuple(re.findall(r"\w+", captions[0]))


def test_a_list_without_its_commas_makes_no_negative(tmp_path):
    captions = ["fox snow", "deep snow fox solo", "flying fox", "fox tail", "fox tail, tail", "snow, deep snow"]
    for number, text in enumerate(captions):
        (tmp_path / f"{number}.png").touch()
        (tmp_path / f"{number}.txt").write_text(text)
    listing = read_source(CaptionsSource(path=tmp_path), ["fox"], tmp_path)
    catch_hidden_labels(listing, ["fox"], Relations({}, []))
    assert [entry.path for entry in listing.entries if entry.unknown == ("fox",)] == ["0.png", "1.png"]
    assert "write commas" in listing.warnings[0]


def test_a_label_with_an_unknown_namespace_is_cured_by_naming_it():
    assert '"positive"' in catch([("animal:fox",)])[1][0]


def test_a_tag_with_punctuation_is_found_whole():
    wanted = ["bow_(weapon)", "dr._who"]
    assert catch([("bow_(weapon)/dr._who/snow",)], wanted)[0] == [("bow_(weapon)", "dr._who")]


def test_a_wanted_label_is_never_taken_apart():
    assert catch([("steins;gate",), ("gate",)], ["gate", "steins;gate"]) == ([(), ()], [])


def test_a_rare_case_or_an_image_that_has_the_tag_raises_no_alarm():
    assert catch([("fox/wolf",), *[("fox",)] * 100])[1] == []
    assert catch([("fox/wolf", "fox")])[1] == []


def test_a_hidden_label_stands_for_its_alias_and_what_it_implies():
    assert catch([("vulpine/snow",)], ["canid"], {"vulpine": "fox"}, [("fox", "canid")])[0] == [("canid",)]
