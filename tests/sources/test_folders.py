import pytest

from jtp_dist.errors import InputError
from jtp_dist.sources import read_source
from jtp_dist.sources.folders import FoldersSource
from jtp_dist.sources.labels import folder_label


def read(root, *tags):
    return read_source(FoldersSource(path=root), tags, root)


@pytest.mark.parametrize(
    ("tag", "folder"),
    [
        ("dr._who", "dr._who"),
        ("dr._who", "dr__who"),
        ("male/female", "male_female"),
        ("male/female", "male/female"),
        ("arctic_fox", "Arctic Fox"),
        ("caf\xe9.x", "Cafe\u0301_x"),
        (".hack", ".hack"),
    ],
)
def test_a_tag_finds_its_folder(write, tag, folder):
    listing = read(write(f"{folder}/positive/more/a.png", f"{folder}/Negative/b.png"), tag)
    assert [(entry.labels, entry.negative_for) for entry in listing.entries] == [((), (tag,)), ((tag,), ())]
    assert not listing.exhaustive


def test_two_tags_cannot_share_a_folder(write):
    with pytest.raises(InputError, match=r'"a\.b" and "a/b" would share'):
        read(write("a_b/positive/1.png"), "a.b", "a/b")


def test_a_folder_with_the_exact_name_ends_the_sharing(write):
    listing = read(write("a.b/positive/1.png", "a_b/positive/1.png"), "a.b", "a/b")
    assert [entry.labels for entry in listing.entries] == [("a.b",), ("a/b",)]


def test_tags_that_differ_in_case_keep_their_own_folders(write):
    listing = read(write("Fox/positive/1.png", "fox/positive/1.png"), "Fox", "fox")
    assert [entry.labels for entry in listing.entries] == [(folder_label("Fox"),), (folder_label("fox"),)]


def test_other_folders_are_listed_and_stray_images_counted(write):
    listing = read(write("Wolf/positive/1.png", "Wolf/2.png"), "fox")
    assert [entry.labels for entry in listing.entries] == [("wolf",)]
    assert listing.skipped == {"images outside positive and negative": 1}


def test_one_tags_folder_is_not_a_source(write):
    with pytest.raises(InputError, match="folder that holds the tags"):
        read(write("positive/1.png", "negative/2.png"), "fox")
