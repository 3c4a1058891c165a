import hashlib
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jtp_dist.data.catalog import build_catalog
from jtp_dist.data.hashes import HashedFile
from jtp_dist.data.listing import Entry, Listing
from jtp_dist.data.relations import Relations
from jtp_dist.data.split import Splitter
from jtp_dist.manifest.settings import Tag

NONE = Relations({}, [])
seeds = st.integers(0, 2**32)


def listing(numbers, labels=lambda n: ("fox",) if n % 4 == 0 else ("other",), family=None):
    entries = [Entry(str(n), 0, 0, labels(n), (), *((str(n), family(n)) if family else ())) for n in numbers]
    return Listing(Path(), entries=entries)


def split(*listings, **settings):
    """Each side's positives and negatives, as sets of the images' own numbers."""
    known = [
        {e.path: HashedFile(0, 0, hashlib.md5(e.path.encode()).hexdigest(), 16, 16) for e in one.entries}
        for one in listings
    ]
    catalog = build_catalog(listings, known, NONE, {"fox", "other", "wolf", "sketch"})
    found = Splitter(catalog, NONE).split(Tag(name="fox", **{"library_negatives": 0} | settings))
    return [[{int(catalog.places[i][1]) for i in images} for images in side] for side in found.splits], found


@given(seeds, st.integers(100, 400), st.integers(1, 200), st.sampled_from([0, 0.1, 0.3]))
def test_adding_images_moves_none_into_validation(seed, count, more, fraction):
    settings = {"seed": seed, "validation_fraction": fraction, "test_fraction": 0.1}
    (train, _, _), _ = split(listing(range(count)), **settings)
    (_, validation, test), _ = split(listing(range(count + more)), **settings)
    assert not set().union(*train) & set().union(*validation, *test)


@given(seeds, st.integers(100, 400))
def test_no_group_is_on_two_sides(seed, count):
    sides, _ = split(listing(range(count), family=lambda n: f"p{n // 3}"), seed=seed, test_fraction=0.2)
    families = [{n // 3 for images in side for n in images} for side in sides]
    assert sum(map(len, families)) == len(set().union(*families))


@given(seeds)
def test_one_new_negative_changes_one_choice_at_most(seed):
    before, after = (split(listing([*range(800), *more]), seed=seed)[0] for more in ([], [801]))
    assert len(before[0][1] - after[0][1]) <= 1


@given(seeds)
def test_the_order_of_files_does_not_matter(seed):
    assert split(listing(range(200)), seed=seed)[1].digest == split(listing(range(200)[::-1]), seed=seed)[1].digest


@given(seeds, st.integers(45, 200))
def test_max_positives_covers_all_sides_and_negatives_follow(seed, most):
    sides, found = split(listing(range(4000)), seed=seed, max_positives=most, negatives_per_positive=3)
    assert sum(len(yes) for yes, _ in sides) == most
    assert len(sides[1][0]) >= 20
    assert all(len(no) == 3 * len(yes) for yes, no in sides)
    assert found.prevalence == 0.25


def test_ignored_and_unknown_images_are_left_out_and_hard_negatives_come_first():
    kinds = [("fox",), ("fox", "sketch"), ("wolf",), ("wolf",), None, ("other",), ("other",), ("sketch",)]
    sides, _ = split(
        listing(range(1600), lambda n: kinds[n % 8]), ignore="sketch", hard_negatives="wolf", negatives_per_positive=1
    )
    assert {n % 8 for yes, _ in sides for n in yes} == {0}
    assert {n % 8 for _, no in sides for n in no} == {2, 3}


def test_a_source_that_never_uses_the_tag_gives_negatives_only_when_no_other_does():
    silent = listing(range(1000, 1200), lambda n: ("other",))
    sides, found = split(listing(range(400)), silent)
    assert max(sides[0][1]) < 1000 and not found.warnings
    sides, found = split(listing(range(100), lambda n: ("fox",)), silent)
    assert min(sides[0][1]) >= 1000 and "never use the tag" in found.warnings[0]


def test_a_few_pictures_in_a_negative_folder_join_the_library_sample():
    examples = [Entry(str(n), 0, 0, ("fox",) * (n < 12), ("fox",) * (n >= 12)) for n in range(16)]
    sources = Listing(Path(), exhaustive=False, entries=examples), listing(range(1000, 1400), lambda n: ("other",))
    splits, found = split(*sources, library_negatives=5000)
    assert (sum(len(negatives) for _, negatives in splits), found.library) == (404, (12, 404))


def rare(n):
    return ("fox",) if n % 50 == 0 else ("wolf",) if n % 10 == 1 else ("other",)


@settings(max_examples=10)
@given(seeds, st.integers(300, 1500))
def test_tags_share_one_sample_of_the_library_which_each_split_has_in_proportion(seed, size):
    settings = {"seed": seed, "library_negatives": size, "validation_fraction": 0.25}
    fox, found = split(listing(range(2500), rare), **settings)
    wolf, _ = split(listing(range(2500), rare), positive="wolf", negatives_per_positive=0.1, **settings)
    of_fox, of_wolf = (set().union(*(no for _, no in splits)) for splits in (fox, wolf))
    assert len(of_fox | of_wolf) == size
    assert {rare(n) for n in of_fox - of_wolf} == {("wolf",)}
    assert len(fox[1][1]) / len(of_fox) == pytest.approx(0.25, abs=0.1)
    assert (found.library, len(found.unfair)) == ((50, 2450), 0)


@settings(max_examples=10)
@given(seeds, st.integers(300, 1000))
def test_hard_negatives_take_at_most_half_and_the_others_are_the_samples_start(seed, size):
    settings = {"seed": seed, "library_negatives": size}
    plain, _ = split(listing(range(4000), rare), **settings)
    splits, found = split(listing(range(4000), rare), hard_negatives="wolf", **settings)
    for (_, negatives), (_, sample) in zip(splits, plain, strict=True):
        assert len(negatives) == len(sample)
        assert {rare(n) for n in negatives - sample} <= {("wolf",)}
        assert len(negatives - sample) <= len(negatives) / 2
    hard = sum(rare(n) == ("wolf",) for _, negatives in splits for n in negatives)
    assert 0.2 * size < len(found.unfair) < hard <= 0.6 * size


@given(seeds, st.integers(3, 39))
def test_a_few_positives_all_train(seed, count):
    labels = lambda n: ("fox",) if n < count else ("other",)  # noqa: E731
    splits, _ = split(listing(range(400), labels), seed=seed, library_negatives=5000, test_fraction=0.1)
    assert [len(positives) for positives, _ in splits] == [count, 0, 0]
