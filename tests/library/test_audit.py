from collections import Counter

import pytest

from jtp_dist.errors import InputError
from jtp_dist.library import audit
from jtp_dist.library.audit import Audits, Question

IMAGES = [f"{number:032x}" for number in range(40)]


def test_a_draw_is_kept_with_its_chances_and_asks_nothing_twice(tmp_path):
    table = tmp_path / "tags.corrections.csv"
    audit.draw(table, "fox", IMAGES, 30)
    audit.draw(table, "wolf", IMAGES[:2], 20)
    audit.draw(table, "fox", IMAGES, 30)
    tags = Audits.beside(table).tags
    assert sorted(question.image for question in tags["fox"]) == IMAGES
    assert Counter(question.chance for question in tags["fox"]) == {1 / 40: 30, 1 / 10: 10}
    assert len(tags["wolf"]) == 2


def test_answers_count_up_to_the_first_open_question():
    audits = Audits(tags={"fox": [Question(image=image, chance=0.1) for image in "abcdefg"]})
    found = audits.of("fox", {"a": "1", "b": "skip", "d": "0", "f": "1"}, lambda image: image != "c")
    assert (found.counted, found.open) == ({"a": 0.1, "d": 0.1}, ["e", "g"])


def test_a_damaged_audit_is_named_and_not_replaced(tmp_path):
    table = tmp_path / "tags.corrections.csv"
    audit.audits_path(table).write_text("<<<<<<< ours")
    with pytest.raises(InputError, match=r"tags\.corrections\.audit\.json is damaged"):
        audit.draw(table, "fox", IMAGES, 1)
    assert audit.audits_path(table).read_text() == "<<<<<<< ours"


def test_the_more_of_its_tags_lack_a_label_the_more_answers_a_tag_needs():
    needed = [audit.answers_to_settle(10_000, unanswered, 0, 0) for unanswered in (0, 500, 5000, 9000)]
    assert needed == [0, 0, 22, 76]
    assert audit.answers_to_settle(10_000, 5000, 12, 11) == 0
    assert audit.answers_to_settle(6, 5, 0, 0) == 5
