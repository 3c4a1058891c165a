import hashlib
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jtp_dist.library.catalog import HashedListing, build_catalog, index_unknown
from jtp_dist.library.hashes import HashedFiles
from jtp_dist.library.image_table import raw_hashes
from jtp_dist.library.split import Splitter
from jtp_dist.manifest.settings import Tag
from jtp_dist.sources.listing import Entry, Listing
from jtp_dist.sources.relations import Relations

NONE = Relations({}, [])
seeds = st.integers(0, 2**32)


def listing(numbers, labels=lambda n: ("fox",) if n % 4 == 0 else ("other",), family=None):
    entries = [Entry(str(n), 0, 0, labels(n), (), *((str(n), family(n)) if family else ())) for n in numbers]
    return Listing(Path(), entries=entries)


def catalog_of(*listings):
    sources = []
    for one in listings:
        hashes = raw_hashes(hashlib.md5(entry.path.encode()).hexdigest() for entry in one.entries)
        files = HashedFiles(hashes, np.full((len(hashes), 2), 16, np.int32), np.ones(len(hashes), bool))
        sources.append(HashedListing(one, files))
    catalog = build_catalog(sources, NONE)
    return replace(catalog, unknown=index_unknown(sources, catalog.images, NONE))


def split(*listings, corrections=None, **settings):
    """Each side's positives and negatives, as sets of the images' own numbers, which `unfair` then holds too."""
    answers = {hashlib.md5(b"%d" % number).hexdigest(): answer for number, answer in (corrections or {}).items()}
    catalog = replace(catalog_of(*listings), corrections={"fox": answers})
    found = Splitter(catalog, NONE).split(Tag(name="fox", **{"library_negatives": 0} | settings))

    def numbers(images):
        return {int(catalog.images.path(image)) for image in images}

    return [[numbers(images) for images in side] for side in found.splits], replace(found, unfair=numbers(found.unfair))


def varied_job(seed):
    """Sources and tags that reach every branch of the split."""
    chance = random.Random(seed)
    count = chance.choice([30, 200, 900])
    shares = {label: chance.choice([0.02, 0.2, 0.9]) for label in ("fox", "wolf", "sketch", "other")}

    def labels(_):
        return None if chance.random() < 0.1 else tuple(x for x, share in shares.items() if chance.random() < share)

    family = (lambda n: chance.choice([None, None, str(n // 3 * 3), f"p{n // 7}"])) if seed % 2 else None
    listings = [listing(range(count), labels, family), listing(range(count - 9, count + 60), lambda n: ("other",))]
    if seed % 3 == 0:
        sides = [(("fox",), ()), ((), ("fox",))]
        entries = [Entry(str(n), 0, 0, *chance.choice(sides)) for n in chance.sample(range(2 * count), 25)]
        listings.append(Listing(Path(), exhaustive=False, entries=entries))
    choices = {
        "name": ["fox", "wolf", "absent"],
        "seed": [1, 2],
        "positive": [(), (), ("fox", "wolf")],
        "ignore": [(), (), "sketch"],
        "hard_negatives": [(), "wolf", "sketch"],
        "library_negatives": [0, 60, 5000],
        "negatives_per_positive": [0.5, 2, 9],
        "max_positives": [None, None, 30],
        "validation_samples": [3, 20],
        "validation_fraction": [0, 0.1, 0.4],
        "test_fraction": [0, 0.2],
        "candidates": [None, ()],
    }
    return listings, [Tag(**{key: chance.choice(values) for key, values in choices.items()}) for _ in range(12)]


def digest_of_varied_jobs(count, catalog_of=catalog_of):
    facts = []
    for listings, tags in map(varied_job, range(count)):
        splitter = Splitter(catalog_of(*listings), NONE)
        for found in map(splitter.split, tags):
            facts.append((found.digest, found.curated, found.unfair.tolist(), found.library, found.warnings))
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def test_the_splits_are_those_of_the_last_release():
    """Otherwise an upgrade would train every tag again. The digest was recorded with 8e8d18a."""
    assert digest_of_varied_jobs(60) == "2ea785ce4da4539d"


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


def test_a_few_images_in_a_negative_folder_join_the_library_sample():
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


def members(sides, kind):
    return set().union(*(side[kind] for side in sides))


@settings(max_examples=8)
@given(seeds, st.sampled_from([0, 100]), st.sampled_from([None, 60]))
def test_corrections_override_the_source_and_leave_the_fair_sample_as_it_was(seed, size, most):
    library = listing(range(3000), lambda n: None if n >= 2990 else rare(n) if n % 50 != 25 else ("fox",))
    settings = {"seed": seed, "library_negatives": size, "max_positives": most}
    plain, _ = split(library, **settings)
    inside = min(members(plain, 1))
    outside = [n for n in range(2990) if n % 25 and n not in members(plain, 1)]
    confirmed = max(members(plain, 0))
    answers = {inside: "0", outside[0]: "0", 0: "0", 2990: "0", outside[1]: "1", 2991: "1", confirmed: "1", 25: "skip"}
    sides, found = split(library, corrections=answers, **settings)
    assert {n for n, answer in answers.items() if answer == "0"} <= members(sides, 1) - members(sides, 0)
    assert {n for n, answer in answers.items() if answer == "1"} <= members(sides, 0) - members(sides, 1)
    assert 25 not in members(sides, 0) | members(sides, 1)
    assert found.unfair - {outside[0]} == {0, 2990, outside[1], 2991}
    assert found.library == (120, 2871) and not found.warnings


def test_a_tag_of_corrections_alone_is_measured_on_them_and_says_so():
    answers = dict.fromkeys(range(50), "1") | dict.fromkeys(range(50, 200), "0")
    library = listing(range(2000), lambda n: ("other",) if n >= 100 else None)
    sides, found = split(library, corrections=answers, library_negatives=300)
    assert members(sides, 0) == set(range(50)) and len(sides[1][0]) == 20
    assert set(range(50, 100)) < found.unfair < set(range(50, 200))
    assert 300 <= len(members(sides, 1) - found.unfair) <= 340  # The sample, and two for each validating positive.
    assert "under 20 positives but for its corrections" in found.warnings[-1]


def test_an_unknown_label_is_neither_positive_nor_negative_until_a_copy_or_a_correction_says():
    first = listing(range(400))
    first.entries[1:8] = [entry._replace(unknown=("fox",)) for entry in first.entries[1:8]]
    sides, found = split(first, listing([1], lambda n: ("fox",)), corrections={2: "1", 3: "0"}, library_negatives=5000)
    assert (members(sides, 0) & set(range(1, 9)), members(sides, 1) & set(range(1, 9))) == ({1, 2, 4, 8}, {3})
    assert found.unfair == {2}
