import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jtp_dist.sources.labels import nearest, normalise


@pytest.mark.parametrize(
    ("written", "label"),
    [
        (" Arctic \xa0Fox ", "arctic_fox"),
        (r"bow \(weapon\)", "bow_(weapon)"),
        ("Species: red fox", "red_fox"),
        ("series:re:zero", "re:zero"),
        ("meta:16:9", "16:9"),
        ("Tom &amp; Jerry", "tom_&_jerry"),
        ("&gt;_&lt;", ">_<"),
        ("girls&amp;#039; frontline", "girls'_frontline"),
        ("rock&reggae", "rock&reggae"),
        ("CAFE\u0301", "caf\xe9"),
        *((label, label) for label in ["^_^", ">_<", "._.", ":3", "rating:safe", "meta:", r"\m/", "猫耳", "_a_"]),
    ],
)
def test_spellings_of_a_label_meet(written, label):
    assert normalise(written) == label


@given(st.text())
def test_normalising_twice_or_after_decomposing_changes_nothing(text):
    assert normalise(normalise(text)) == normalise(text) == normalise(unicodedata.normalize("NFD", text))


def test_near_labels_are_suggested():
    known = ["arctic_fox", "red_fox", "wolf", "loona_(helluva_boss)"]
    assert nearest("Artic Fox", known)[0] == "arctic_fox"
    assert nearest("loona", known) == ["loona_(helluva_boss)"]
    assert nearest("table", known) == []
