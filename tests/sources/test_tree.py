import pytest

from jtp_dist.sources import read_source
from jtp_dist.sources.captions import CaptionsSource
from jtp_dist.sources.folders import FoldersSource
from jtp_dist.sources.tree import TreeSource


@pytest.mark.parametrize(
    ("folders", "named", "labels"),
    [
        (["img/10_red fox", "img/3_wolf"], [], ["red_fox", "wolf"]),
        (["10_fox", "wolf"], ["fox"], ["fox", "wolf"]),
        (["101_dalmatians", "wolf"], [], ["101_dalmatians", "wolf"]),
        (["3_toes", "4_toes"], ["3_toes"], ["3_toes", "4_toes"]),
        (["10_3_toes", "5_1girl"], ["3_toes"], ["3_toes", "1girl"]),
        (["2_tails", "9_tails"], [], ["2_tails", "9_tails"]),
        (["2023_trip", "2024_trip"], [], ["2023_trip", "2024_trip"]),
        (["01_05", "02_11"], [], ["01_05", "02_11"]),
    ],
)
def test_a_repeat_count_is_no_part_of_the_label(write, folders, named, labels):
    root = write(*(f"{folder}/a.png" for folder in folders))
    assert [entry.labels[-1] for entry in read_source(TreeSource(path=root), named, root).entries] == labels


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        (["fox/1.jpg", "fox/2.jpg"], ["fox/1-masklabel.png", "fox/2-condlabel.png"]),
        (["fox/1.jpg", "fox/2.jpg"], ["fox/1_mask.png", "fox/2.mask.png"]),
        (["fox/1.jpg"], ["fox/mask/1.png"]),
        (["images/fox/1.jpg"], ["Masks/fox/1.png"]),
        (["a/gas.png", "a/gas_mask.png", "a/hat.png", "a/fox_mask.png"], []),
        (["fox/1.png", "mask/1.png"], []),
    ],
)
def test_masks_are_not_images(write, images, masks):
    root = write(*images, *masks)
    listing = read_source(TreeSource(path=root), [], root)
    assert sorted(entry.path for entry in listing.entries) == sorted(images)
    assert list(listing.skipped.named()) == [("masks", name) for name in masks]


@pytest.mark.parametrize("kind", [FoldersSource, CaptionsSource])
def test_other_kinds_skip_masks_too(write, kind):
    root = write("fox/positive/1.png", "fox/positive/1-masklabel.png", content={"fox/positive/1.txt": "fox"})
    assert [entry.path for entry in read_source(kind(path=root), ["fox"], root).entries] == ["fox/positive/1.png"]
