import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jtp_dist.data.labels import detect_style, nearest, normalise, split


@pytest.mark.parametrize(
    ("written", "label"),
    [
        (" Arctic \xa0Fox ", "arctic_fox"),
        (r"bow \(weapon\)", "bow_(weapon)"),
        ("Species: red fox", "red_fox"),
        ("series:re:zero", "re:zero"),
        ("meta:16:9", "16:9"),
        ("CAFE\u0301", "caf\xe9"),
        *((label, label) for label in ["^_^", ">_<", "._.", ":3", "rating:safe", "meta:", r"\m/", "猫耳", "_a_"]),
    ],
)
def test_spellings_of_a_label_meet(written, label):
    assert normalise(written) == label


@given(st.text())
def test_normalising_twice_or_after_decomposing_changes_nothing(text):
    assert normalise(normalise(text)) == normalise(text) == normalise(unicodedata.normalize("NFD", text))


@pytest.mark.parametrize(
    ("texts", "style"),
    [
        (["arctic fox, snow", "red fox", "a,b"], "commas"),
        (["arctic fox, snow,\nred fox, tree", "fox"], "commas"),
        (["arctic fox, snow\ntree"], "commas"),
        (["arctic fox; snow", "red fox"], "commas"),
        (["arctic_fox snow", "fox solo", "hello,_world 10,000_followers"], "spaces"),
        (["arctic_fox snow\nred_fox tree"], "spaces"),
        (["red fox\n^_^\ntitle:one, two", "red fox"], "lines"),
    ],
)
def test_styles_are_told_apart(texts, style):
    assert detect_style(dict(zip("abc", texts, strict=False)), []) == (style, [])


def test_the_manifest_decides_between_one_label_and_two():
    assert detect_style({"a.txt": "arctic fox"}, ["arctic_fox"]) == ("commas", [])
    style, (warning,) = detect_style({"a.txt": "fox solo"}, ["fox"])
    assert style == "spaces" and "a.txt" in warning


def test_mixed_styles_are_reported():
    style, (warning,) = detect_style({"a.txt": "a, b", "b.txt": "a, c", "odd.txt": "red_fox solo"}, [])
    assert style == "commas" and "odd.txt" in warning


def test_semicolons_in_labels_do_not_split_them():
    assert split(";), steins;gate, ;_; ,a、b", "commas") == (";)", "steins;gate", ";_;", "a", "b")


def test_near_labels_are_suggested():
    known = ["arctic_fox", "red_fox", "wolf", "loona_(helluva_boss)"]
    assert nearest("Artic Fox", known)[0] == "arctic_fox"
    assert nearest("loona", known) == ["loona_(helluva_boss)"]
    assert nearest("table", known) == []
