"""Which images a tag trains on, validates on and tests on. Every choice comes from a hash of an image's content."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from jtp_dist.data.catalog import Catalog
from jtp_dist.data.labels import folder_label, nearest, normalise
from jtp_dist.data.relations import Relations
from jtp_dist.manifest.recipes import can_skip_validation
from jtp_dist.manifest.settings import Tag

SPLITS = ("train", "validation", "test")
TRAIN, VALIDATION, TEST = range(3)
_NO_TEST = "it has too few positives for test_fraction to set any aside, so its metrics use no test images"
_FEWEST_FAIR = 20  # Negatives of a split. With fewer, its metrics use the chosen ones too.


@dataclass(frozen=True)
class TagSplits:
    splits: list[tuple[np.ndarray, np.ndarray]]  # Positives and negatives of each of SPLITS, as sorted image numbers.
    # The negatives that were chosen for being hard, and so are no fair sample of the library. Metrics leave them out.
    unfair: np.ndarray
    digest: str
    positives: np.ndarray  # All that the sources have, also beyond max_positives.
    given: np.ndarray  # The negatives that a folder names.
    ignored: np.ndarray
    curated: str  # A digest of the labels that folders give. Somebody chose each, so any change trains the tag.
    library: tuple[int, int]  # How many positives and negatives the sources have.
    prevalence: float | None  # The tag's share of the labelled library. Folders alone do not tell it.
    capped: bool  # Whether max_positives left some out.
    warnings: list[str]
    suggestions: list[str]  # Labels that may have been meant, if the tag has no positives.


@dataclass(frozen=True)
class TagLabels:
    """What the sources say of one tag, as masks over the catalog."""

    positive: np.ndarray
    in_folders: np.ndarray  # Positives that a folder names.
    given: np.ndarray  # Negatives that a folder names. All are used.
    drawable: np.ndarray  # Other images that may be drawn as negatives.
    hard: np.ndarray
    ignored: np.ndarray
    library: np.ndarray  # All images of the sources that negatives are drawn from, positives too.
    warnings: list[str]


def labels_used(tag: Tag, relations: Relations) -> list[set[str]]:
    """The tag's positive, ignored and hard-negative labels, in the catalog's form."""
    settings = (tag.positive, tag.ignore, tag.hard_negatives)
    positive, *others = ({relations.canonical(normalise(label)) for label in labels} for labels in settings)
    return [positive or own_labels(tag, relations), *others]


def own_labels(tag: Tag, relations: Relations) -> set[str]:
    return {relations.canonical(normalise(tag.name)), folder_label(tag.name)}


def label(tag: Tag, catalog: Catalog, relations: Relations) -> TagLabels:
    names, ignored, hard = labels_used(tag, relations)
    warnings = []
    kept = ~catalog.mask(catalog.having, ignored)
    positive = catalog.mask(catalog.having, names) & kept
    given = catalog.mask(catalog.negatives, names | own_labels(tag, relations)) & kept
    if (both := positive & given).any():
        warnings.append(
            f"{both.sum()} images are both positive and negative, and are left out: "
            + ", ".join(catalog.places[image][1] for image in np.flatnonzero(both)[:5])
        )
    free = kept & ~positive & ~given
    library = np.zeros_like(positive)
    for labelled, vocabulary in zip(catalog.labelled, catalog.vocabularies, strict=True):
        if not vocabulary.isdisjoint(names):
            library |= labelled
    # A few pictures in a `negative` folder must not cost a tag its sample of the library.
    if positive.any() and not (library & free).any() and (tag.library_negatives or not given.any()):
        library = np.logical_or.reduce(catalog.labelled)
        if (library & free).any():
            warnings.append("its negatives come from sources that never use the tag, so some may show it")
    warnings += [f'no image has the label "{name}"' for name in sorted(ignored | hard) if name not in catalog.having]
    return TagLabels(
        positive=positive & ~both,
        in_folders=catalog.mask(catalog.in_folders, names),
        given=given & ~both,
        drawable=library & free,
        hard=catalog.mask(catalog.having, hard),
        ignored=~kept,
        library=library,
        warnings=warnings,
    )


def _mix(values: np.ndarray, salt: int) -> np.ndarray:
    """SplitMix64's finaliser, as a number in [0, 1)."""
    z = values + np.uint64(salt * 0x9E3779B97F4A7C15 % 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        z = (z ^ (z >> np.uint64(shift))) * np.uint64(factor)
    return ((z ^ (z >> np.uint64(31))) >> np.uint64(11)) / 2.0**53


class Splitter:
    """Each image has two hashes in [0, 1): its place decides its split, and its draw the order in which it is drawn.

    Neither covers the tag, so tags draw the same negatives where they can, and fewer images are extracted.
    """

    def __init__(self, catalog: Catalog, relations: Relations) -> None:
        self._catalog, self._relations = catalog, relations
        self._bits = np.frombuffer(bytes.fromhex("".join(catalog.hashes)), "<u8").reshape(-1, 2)
        self._seed: int | None = None

    def split(self, tag: Tag) -> TagSplits:
        self._use_seed(tag.seed)
        labels = label(tag, self._catalog, self._relations)
        negative = labels.given | labels.drawable
        split = self._assign_splits(tag, labels.positive, negative)
        positives = _cap(tag, list(self._in_order(labels.positive, split)))
        drawable = list(self._in_order(labels.drawable, split))
        sample_end = self._sample_end(labels.library, tag.library_negatives)
        splits, unfair = [], []
        for number, given in enumerate(self._in_order(labels.given, split)):
            ratio = (number == TEST and tag.test_negatives_per_positive) or tag.negatives_per_positive
            wanted = max(round(ratio * len(positives[number])), tag.validation_samples * (number == VALIDATION))
            pool = drawable[number]
            count = max(wanted - len(given), int(np.searchsorted(self._draw.take(pool), sample_end)))
            fair, hard = _draw_negatives(pool, count, labels.hard, most_hard=count // 2 if sample_end else count)
            splits.append((np.sort(positives[number]), np.sort(np.concatenate([given, fair, hard]))))
            # Beside a sample of the library, a folder's negatives are pictures that somebody chose.
            unfair += [hard, given] if len(fair) >= _FEWEST_FAIR else []
        named = [np.flatnonzero(mask) for mask in (labels.in_folders, labels.given)]
        found = int(np.count_nonzero(labels.positive))
        without = int(np.count_nonzero(negative))
        return TagSplits(
            splits=splits,
            unfair=np.sort(np.concatenate([self._by_draw[:0], *unfair])),
            digest=self._digest(images for pair in splits for images in pair),
            positives=np.flatnonzero(labels.positive),
            given=named[1],
            ignored=np.flatnonzero(labels.ignored),
            curated=self._digest(named),
            library=(found, without),
            prevalence=found / (found + without) if labels.drawable.any() else None,
            capped=sum(map(len, positives)) < found,
            warnings=labels.warnings + [_NO_TEST] * bool(tag.test_fraction and found and not len(splits[TEST][0])),
            suggestions=[] if found else nearest(normalise(tag.name), set[str]().union(*self._catalog.vocabularies)),
        )

    def _digest(self, lists: Iterable[np.ndarray]) -> str:
        digest = hashlib.sha256()
        for images in lists:
            digest.update(len(images).to_bytes(8, "little") + self._bits[images].tobytes())
        return digest.hexdigest()[:16]

    def _sample_end(self, library: np.ndarray, size: int) -> float:
        """The draw below which lies the library sample: the first `size` images of `library`."""
        if size == 0:
            return 0.0
        draws = self._draw.compress(library)
        return float(np.partition(draws, size)[size]) if len(draws) > size else 1.0

    def _use_seed(self, seed: int) -> None:
        if seed != self._seed:
            self._seed = seed
            self._place = _mix(self._bits[self._catalog.groups, 0], 2 * seed + 1)  # One number for a whole group.
            self._by_place = np.argsort(self._place, kind="stable")
            self._draw = _mix(self._bits[:, 1], 2 * seed + 2)
            self._by_draw = np.argsort(self._draw, kind="stable")

    def _assign_splits(self, tag: Tag, *classes: np.ndarray) -> np.ndarray:
        """Low places validate and high ones test. More images can only lower the place up to which a class tops up.

        A class with too few images to spare `validation_samples` all trains, and left-out scores judge the head.
        """
        place, groups = self._place, self._catalog.groups
        split = np.zeros(len(place), np.int8)
        split[self._by_place[: np.searchsorted(place, tag.validation_fraction, sorter=self._by_place)]] = VALIDATION
        tested = np.searchsorted(place, 1 - tag.test_fraction, sorter=self._by_place)
        split[self._by_place[tested:]] = TEST
        topped_up = np.zeros(len(place), bool)
        too_few = np.zeros(len(place), bool)
        for members in classes:
            lowest = self._by_place[np.flatnonzero(members.take(self._by_place[:tested]))[: tag.validation_samples]]
            if can_skip_validation(tag) and np.count_nonzero(members) < 2 * tag.validation_samples:
                too_few[groups[members]] = True
            else:
                topped_up[groups[lowest]] = True
        split[topped_up.take(groups)] = VALIDATION
        split[too_few.take(groups)] = TRAIN
        return split

    def _in_order(self, mask: np.ndarray, split: np.ndarray) -> Iterator[np.ndarray]:
        """The masked images of each split, in the order in which they are drawn."""
        images = self._by_draw.compress(mask.take(self._by_draw)) if mask.any() else self._by_draw[:0]
        splits = split.take(images)
        return (images.compress(splits == number) for number in range(len(SPLITS)))


def _draw_negatives(pool: np.ndarray, count: int, is_hard: np.ndarray, most_hard: int) -> tuple[np.ndarray, np.ndarray]:
    """`count` negatives of `pool`, which is in the draw order: a fair sample from its start, and further hard ones."""
    hard = np.flatnonzero(is_hard.take(pool))[:most_hard]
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
