import pytest

from jtp_dist.errors import InputError
from jtp_dist.sources.relations import Relations


@pytest.fixture
def load(tmp_path):
    def load(aliases, implications=""):
        for name, rows in (("a.csv", aliases), ("i.csv", implications)):
            (tmp_path / name).write_text("antecedent_name,consequent_name,status\n" + rows)
        return Relations.load(tmp_path / "a.csv", tmp_path / "i.csv")

    return load


def test_without_tables_labels_stay_as_they_are():
    assert Relations.load(None, None).expand(["a", "b"]) == {"a", "b"}


def test_implications_follow_aliases_and_only_active_rows_count(load):
    relations = load(
        "Snow Fox,white_fox,active\nwhite_fox,arctic_fox,Active\ndog,wolf,deleted\n",
        "white_fox,fox,processing\nfox,canid,queued\nfox,cat,pending\n",
    )
    assert relations.canonical("snow_fox") == "arctic_fox"
    assert relations.expand(["snow_fox", "dog"]) == {"arctic_fox", "fox", "canid", "dog"}


def test_cycles_end(load):
    relations = load("x,c,active\nc,b,active\nb,c,active\n", "b,d,active\nd,e,active\ne,c,active\n")
    assert {relations.canonical(label) for label in "xbc"} == {"b"}
    assert relations.expand(["e"]) == relations.expand(["x"]) == {"b", "d", "e"}


def test_a_long_chain_is_followed_to_its_end(load):
    chain = "".join(f"{n},{n + 1},active\n" for n in range(5000))
    assert load(chain).canonical("0") == "5000"
    assert len(load("", chain).expand(["0"])) == 5001


def test_an_alias_with_two_meanings_names_both_lines(load):
    with pytest.raises(InputError, match=r"a\.csv:3: .* line 2"):
        load("a,b,active\na,c,active\n")


def test_an_unknown_status_is_not_taken_for_inactive(load):
    with pytest.raises(InputError, match=r'a\.csv:2: the status "activ"'):
        load("a,b,activ\n")
