"""Which images a tag trains on, validates on and tests on. Every choice comes from a hash of an image's content.

The library is ordered once for all tags, so that a tag costs about as much as the images that it takes.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from jtp_dist.library.catalog import NO_IMAGES, Catalog, among, union, without
from jtp_dist.library.gaps import LabelGaps, audit_of, label_gaps
from jtp_dist.library.image_table import raw_hashes
from jtp_dist.library.tag_labels import Labeller, TagImages
from jtp_dist.manifest.recipes import can_skip_validation, recipes_of
from jtp_dist.manifest.settings import Tag
from jtp_dist.sources.labels import nearest, normalise
from jtp_dist.sources.relations import Relations

SPLITS = ("train", "validation", "test")
TRAIN, VALIDATION, TEST = range(3)
_NO_TEST = "it has too few positives for test_fraction to set any aside, so its metrics use no test images"
_FEWEST_FAIR = 20  # Images of a class. With fewer, its metrics use the chosen ones too.


@dataclass(frozen=True)
class TagSplits:
    splits: list[tuple[np.ndarray, np.ndarray]]  # Positives and negatives of each of SPLITS, as sorted image numbers.
    # The images that were chosen, for being hard or by a correction, and so are no fair sample. Metrics leave them out.
    unfair: np.ndarray
    answered: np.ndarray  # Those that a correction answers.
    gaps: LabelGaps | None  # None if each of its negatives surely lacks the tag.
    digest: str
    positives: np.ndarray  # All that there are, also beyond max_positives.
    given: np.ndarray  # The negatives that a folder or a correction names.
    ignored: np.ndarray
    corrected: np.ndarray
    # A digest of the labels that folders and corrections give. Somebody chose each, so any change trains the tag.
    curated: str
    library: tuple[int, int]  # How many positives and negatives there are.
    prevalence: float | None  # The tag's share of the labelled library. Folders alone do not tell it.
    capped: bool  # Whether max_positives left some out.
    warnings: list[str]
    suggestions: list[str]  # Labels that may have been meant, if the tag has no positives.

    @property
    def sure(self) -> np.ndarray:
        return self.gaps.sure if self.gaps else NO_IMAGES


def mix(values: np.ndarray, salt: int) -> np.ndarray:
    """SplitMix64's finaliser, as a number in [0, 1)."""
    z = values + np.uint64(salt * 0x9E3779B97F4A7C15 % 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        z = (z ^ (z >> np.uint64(shift))) * np.uint64(factor)
    return ((z ^ (z >> np.uint64(31))) >> np.uint64(11)) / 2.0**53


class Order:
    """All images in the order of one value for each. Of equal values the lower image number comes first."""

    def __init__(self, values: np.ndarray) -> None:
        self.images = np.argsort(values, kind="stable").astype(np.int32)
        self.ranks = np.empty_like(self.images)
        self.ranks[self.images] = np.arange(len(values))

    def sort(self, images: np.ndarray) -> np.ndarray:
        return self.images.take(np.sort(self.ranks.take(images)))

    def where(self, mask: np.ndarray) -> np.ndarray:
        return self.images[mask[self.images]]


def draw_order(hashes: np.ndarray, seed: int) -> Order:
    """The order in which images are drawn, from their hashes as uint8 [images, 16]."""
    return Order(mix(hashes.view("<u8")[:, 1], 2 * seed + 2))


class _Shuffle:
    """Each image has two hashes in [0, 1): its place decides its split, and its draw the order in which it is drawn.

    Neither covers the tag, so tags draw the same negatives where they can, and fewer images are extracted.
    """

    def __init__(self, catalog: Catalog, seed: int) -> None:
        hashes = catalog.images.hashes
        self.places = mix(hashes.view("<u8")[catalog.groups, 0], 2 * seed + 1)  # One number for a whole group.
        self.by_place = Order(self.places)
        self.by_draw = draw_order(hashes, seed)


class _Layout:
    """The library as all tags with one seed, one pool and the same fractions see it."""

    def __init__(self, shuffle: _Shuffle, pool: np.ndarray, validation_fraction: float, test_fraction: float) -> None:
        self.by_place = shuffle.by_place
        self.by_draw = shuffle.by_draw
        self.split = np.zeros(len(pool), np.int8)  # Low places validate and high ones test.
        self.split[shuffle.places < validation_fraction] = VALIDATION
        self.split[shuffle.places >= 1 - test_fraction] = TEST
        self.pool_by_place = self.by_place.where(pool & (self.split != TEST))
        self.pool_by_draw = self.by_draw.where(pool)
        self.split_pools = self.divide(self.pool_by_draw)
        self.split_ranks = [self.by_draw.ranks[images] for images in self.split_pools]

    def divide(self, images: np.ndarray) -> list[np.ndarray]:
        """The images of each split, in their given order."""
        splits = self.split.take(images)
        return [images.compress(splits == number) for number in range(len(SPLITS))]

    def sample_end(self, size: int) -> int:
        """The rank in the draw below which lies the library sample: the first `size` images of the pool."""
        if size >= len(self.pool_by_draw):
            return len(self.split) if size else 0
        return int(self.by_draw.ranks[self.pool_by_draw[size]])


class Splitter:
    """Tags are split fastest in the order of their seeds."""

    def __init__(self, catalog: Catalog, relations: Relations) -> None:
        self._catalog = catalog
        self._labeller = Labeller(catalog, relations)
        self._shuffle = lru_cache(1)(lambda seed: _Shuffle(catalog, seed))
        self._layouts: dict[tuple[object, ...], _Layout] = {}
        self._undrawable = np.zeros(len(catalog.images), bool)  # For the tag that is being split.

    def split(self, tag: Tag) -> TagSplits:
        labels = self._labeller.label(tag)
        layout = self._layout(tag, labels)
        corrected = labels.corrected
        chosen_positives = labels.chosen[among(labels.chosen, labels.positives)]
        chosen_negatives = without(labels.chosen, chosen_positives)
        found = len(labels.positives)
        fair_counts = found - len(chosen_positives), labels.drawable_count + len(labels.given)
        # A class with too few fair images has nothing else to be measured on.
        measured = [
            chosen if len(chosen) and count < _FEWEST_FAIR else NO_IMAGES
            for chosen, count in zip((chosen_positives, chosen_negatives), fair_counts, strict=True)
        ]
        with _assigned(self._undrawable, labels.undrawable, True):
            topped_up, too_few = self._exceptions(tag, labels, layout, *measured)
            if tag.name in self._catalog.audits.tags and not all(recipe.solve for recipe in recipes_of(tag)):
                # A head without a solve has held-out scores only for its validation images.
                audited = raw_hashes(audit_of(tag.name, labels, self._catalog).counted)
                topped_up = union(topped_up, self._whole_groups([self._catalog.images.search.numbers(audited)]))
            with _assigned(layout.split, topped_up, VALIDATION), _assigned(layout.split, too_few, TRAIN):
                splits, unfair = self._draw(tag, labels, layout, union(topped_up, too_few))
        without_tag = fair_counts[1] + len(chosen_negatives)
        answers = [corrected.positives, corrected.negatives, corrected.skipped] if len(corrected.images) else []
        warnings = [_NO_TEST] if tag.test_fraction and found and not len(splits[TEST][0]) else []
        warnings += [
            f"its metrics may mislead: it has under {_FEWEST_FAIR} {name} but for its corrections, so these count too, "
            "although they are no fair sample of the library"
            for name, chosen in zip(("positives", "negatives"), measured, strict=True)
            if len(chosen)
        ]
        return TagSplits(
            splits=splits,
            unfair=without(union(*unfair, chosen_positives), union(*measured)),
            answered=union(corrected.positives, corrected.negatives),
            gaps=label_gaps(tag.name, labels, [negatives for _, negatives in splits], self._catalog),
            digest=self._digest(images for pair in splits for images in pair),
            positives=labels.positives,
            given=union(labels.given, corrected.negatives),
            ignored=labels.ignored,
            corrected=corrected.images,
            curated=self._digest([labels.in_folders, labels.given, *answers]),
            library=(found, without_tag),
            prevalence=found / (found + without_tag) if labels.drawable_count else None,
            capped=sum(len(positives) for positives, _ in splits) < found,
            warnings=labels.warnings + warnings,
            suggestions=[] if found else nearest(normalise(tag.name), self._catalog.having),
        )

    def _layout(self, tag: Tag, labels: TagImages) -> _Layout:
        fractions = tag.validation_fraction, tag.test_fraction
        key = tag.seed, labels.pool.sources, fractions
        if key not in self._layouts:
            if len(self._layouts) >= 16:  # Each takes 17 bytes for an image.
                self._layouts.clear()
            self._layouts[key] = _Layout(self._shuffle(tag.seed), labels.pool.mask, *fractions)
        return self._layouts[key]

    def _exceptions(
        self, tag: Tag, labels: TagImages, layout: _Layout, more_positives: np.ndarray, more_negatives: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The images that validate, and those that train, whatever their places. The second outrank the first.

        A class tops its validation up with its lowest places, and more images can only lower the last of these. A class
        with too few images to spare `validation_samples` all trains, and left-out scores judge the head.
        """
        wanted = tag.validation_samples
        few = 2 * wanted if can_skip_validation(tag) else 0
        positives = union(without(labels.positives, labels.chosen), more_positives)
        named = union(labels.given, more_negatives)
        lowest = []
        too_few = []
        if len(positives) < few:
            too_few.append(labels.positives)
        else:
            lowest.append(positives)
        if len(named) + labels.drawable_count < few:
            too_few += [named, labels.corrected.negatives, _first(layout.pool_by_draw, few, self._is_drawable)]
        else:
            lowest.append(np.concatenate([named, _first(layout.pool_by_place, wanted, self._is_drawable)]))
        lowest = [layout.by_place.sort(images[layout.split.take(images) != TEST])[:wanted] for images in lowest]
        return self._whole_groups(lowest), self._whole_groups(too_few)

    def _draw(
        self, tag: Tag, labels: TagImages, layout: _Layout, moved: np.ndarray
    ) -> tuple[list[tuple[np.ndarray, np.ndarray]], list[np.ndarray]]:
        """Each split's positives and negatives, and the negatives that are no fair sample."""
        by_draw = layout.by_draw
        positives = layout.divide(without(labels.positives, labels.chosen))
        if tag.max_positives is not None:
            positives = [np.sort(own) for own in _cap(tag, [by_draw.sort(own) for own in positives])]
        corrected_positives = layout.divide(labels.corrected.positives)
        corrected_negatives = layout.divide(labels.corrected.negatives)
        # These may be drawn from beyond the start of their split's pool.
        others = union(moved, labels.hard)
        others_by_split = layout.divide(others[labels.pool.mask.take(others) & self._is_drawable(others)])
        sample_end = layout.sample_end(tag.library_negatives) if tag.library_negatives else 0
        splits = []
        unfair = []
        for number, given in enumerate(layout.divide(labels.given)):
            own = union(positives[number], corrected_positives[number])
            ratio = (number == TEST and tag.test_negatives_per_positive) or tag.negatives_per_positive
            wanted = max(round(ratio * len(own)), tag.validation_samples * (number == VALIDATION)) - len(given)
            start = _first(
                layout.split_pools[number],
                wanted,
                lambda images: self._is_drawable(images) & (layout.split.take(images) == number),  # noqa: B023
                least_seen=int(layout.split_ranks[number].searchsorted(np.int32(sample_end))),
            )
            ranks = union(by_draw.ranks.take(start), np.sort(by_draw.ranks.take(others_by_split[number])))
            count = max(wanted, int(ranks.searchsorted(np.int32(sample_end))))
            most_hard = count // 2 if tag.library_negatives else count
            fair, hard = map(np.sort, _draw_negatives(by_draw.images.take(ranks), count, labels.hard, most_hard))
            added = without(without(corrected_negatives[number], fair), given)
            splits.append((own, union(given, fair, hard, added)))
            # Beside a sample of the library, a folder's negatives are images that somebody chose.
            unfair += [added, hard, given] if len(fair) >= _FEWEST_FAIR else [without(added, hard)]
        return splits, unfair

    def _is_drawable(self, images: np.ndarray) -> np.ndarray:
        return ~self._undrawable.take(images)

    def _whole_groups(self, images: list[np.ndarray]) -> np.ndarray:
        """All members of these images' groups."""
        members, groups = self._by_group
        own = np.unique(self._catalog.groups.take(np.concatenate([NO_IMAGES, *images])))
        starts = groups.searchsorted(own)
        sizes = groups.searchsorted(own, "right") - starts
        return np.sort(members[np.repeat(starts - sizes.cumsum() + sizes, sizes) + np.arange(sizes.sum())])

    @cached_property
    def _by_group(self) -> tuple[np.ndarray, np.ndarray]:
        members = np.argsort(self._catalog.groups, kind="stable").astype(np.int32)
        return members, self._catalog.groups[members]

    def _digest(self, lists: Iterable[np.ndarray]) -> str:
        digest = hashlib.sha256()
        for images in lists:
            digest.update(len(images).to_bytes(8, "little"))
            digest.update(self._catalog.images.hashes.take(images, 0).ravel().data)
        return digest.hexdigest()[:16]


@contextmanager
def _assigned(values: np.ndarray, images: np.ndarray, value: int) -> Iterator[None]:
    """Change a few of the library's `values` within the block. A copy for each tag would cost images × tags."""
    before = values.take(images)
    values[images] = value
    try:
        yield
    finally:
        values[images] = before


def _first(
    ordered: np.ndarray, count: int, allowed: Callable[[np.ndarray], np.ndarray], least_seen: int = 0
) -> np.ndarray:
    """The allowed images of a start of `ordered` that has `count` of them, if any has, and `least_seen` in all."""
    seen = max(least_seen, count + count // 4 + 16, 16)
    while True:
        found = ordered[:seen].compress(allowed(ordered[:seen]))
        if len(found) >= count or seen >= len(ordered):
            return found
        seen *= 2


def _draw_negatives(
    pool: np.ndarray, count: int, all_hard: np.ndarray, most_hard: int
) -> tuple[np.ndarray, np.ndarray]:
    """`count` negatives of `pool`, which is in the draw order: a fair sample from its start, and further hard ones."""
    hard = np.flatnonzero(among(pool, all_hard))[:most_hard]
    # The hard negatives that lie within the fair sample belong to it, and leave room for others.
    within = np.count_nonzero(hard - np.arange(len(hard)) < count - len(hard))
    return pool[: count - len(hard) + within], pool[hard[within:]]


def _cap(tag: Tag, positives: list[np.ndarray]) -> list[np.ndarray]:
    """max_positives covers all splits. Validation and test keep their share of it, and training takes the rest."""
    most = tag.max_positives
    if most is None or sum(map(len, positives)) <= most:
        return positives
    test = positives[TEST][: round(most * tag.test_fraction)]
    share = max(tag.validation_samples, round(most * tag.validation_fraction), most - len(test) - len(positives[TRAIN]))
    validation = positives[VALIDATION][: min(share, most - len(test))]
    return [positives[TRAIN][: most - len(test) - len(validation)], validation, test]
