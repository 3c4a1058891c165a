"""What the sources and the corrections say of each image for one tag. The cost follows the tag, and not the library."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jtp_dist.library.catalog import NO_IMAGES, Catalog, among, union, without
from jtp_dist.manifest.settings import Tag
from jtp_dist.sources.labels import folder_label, normalise
from jtp_dist.sources.relations import Relations


@dataclass(frozen=True)
class Pool:
    """The labelled images of some sources, from which negatives are drawn. Positives are among them."""

    sources: tuple[int, ...]
    mask: np.ndarray

    @cached_property
    def size(self) -> int:
        return int(np.count_nonzero(self.mask))


@dataclass(frozen=True)
class Corrected:
    """A tag's corrections, as sorted image numbers."""

    positives: np.ndarray
    negatives: np.ndarray
    skipped: np.ndarray

    @classmethod
    def of(cls, tag: str, catalog: Catalog) -> "Corrected":
        if not (answers := catalog.corrections.get(tag)):
            return cls(NO_IMAGES, NO_IMAGES, NO_IMAGES)
        images = catalog.images.search.numbers(list(answers)).astype(np.int32)
        labels = np.array(list(answers.values()))
        return cls(*(np.sort(images[(labels == answer) & (images >= 0)]) for answer in ("1", "0", "skip")))

    @cached_property
    def images(self) -> np.ndarray:
        return union(self.positives, self.negatives, self.skipped)


@dataclass(frozen=True, kw_only=True)
class TagImages:
    """One tag's labels, as sorted image numbers."""

    names: set[str]  # The labels that make a positive.
    positives: np.ndarray
    in_folders: np.ndarray  # Positives that a folder names.
    given: np.ndarray  # Negatives that a folder names. All are used.
    corrected: Corrected
    chosen: np.ndarray  # The positives and negatives that only a correction makes so.
    hard: np.ndarray
    ignored: np.ndarray  # By `ignore`, by a correction, or for being unknown.
    unknown: np.ndarray
    settled: np.ndarray  # The images that the sources make positive, negative, ignored or unknown.
    pool: Pool
    undrawable: np.ndarray  # The images that may not be drawn as negatives, even if they are in the pool.
    drawable_count: int
    warnings: list[str]


def labels_used(tag: Tag, relations: Relations) -> list[set[str]]:
    """The tag's positive, ignored and hard-negative labels, in the catalog's form."""
    settings = (tag.positive, tag.ignore, tag.hard_negatives)
    positive, *others = ({relations.canonical(normalise(label)) for label in labels} for labels in settings)
    return [positive or own_labels(tag, relations), *others]


def own_labels(tag: Tag, relations: Relations) -> set[str]:
    return {relations.canonical(normalise(tag.name)), folder_label(tag.name)}


def resolve_names(tags: Iterable[Tag], relations: Relations) -> Callable[[str], str]:
    """Return a function that gives one result for a tag's normalised name, for its aliases, and for its former name.

    A tag whose `positive` is a single label was called by that label, unless another tag could be meant.
    """
    meanings = defaultdict[str, set[str]](set)
    for tag in tags:
        name = relations.canonical(normalise(tag.name))
        meanings[name].add(name)
        if len(tag.positive) == 1:
            meanings[relations.canonical(normalise(tag.positive[0]))].add(name)
    former = {label: names.pop() for label, names in meanings.items() if len(names) == 1}
    return lambda label: former.get(relations.canonical(label), relations.canonical(label))


class Labeller:
    """Labels tags one after another, and shares their pools."""

    def __init__(self, catalog: Catalog, relations: Relations) -> None:
        self._catalog = catalog
        self._relations = relations
        self._pools: dict[tuple[int, ...], Pool] = {}
        self._unions: dict[frozenset[str], np.ndarray] = {}

    def label(self, tag: Tag) -> TagImages:
        catalog = self._catalog
        names, ignore, hard = labels_used(tag, self._relations)
        all_names = names | own_labels(tag, self._relations)
        corrected = Corrected.of(tag.name, catalog)
        ignored = self._having(ignore)
        said_positive = without(catalog.having.any_of(names), ignored)
        said_negative = without(catalog.negatives.any_of(all_names), ignored)
        said = union(said_positive, said_negative)
        unknown = without(catalog.unknown.any_of(all_names), said)
        settled = union(said, ignored, unknown)
        unknown = without(unknown, corrected.images)
        both = said_negative[among(said_negative, said_positive)]
        said_positive = without(said_positive, both)
        said_negative = without(said_negative, both)
        overruled = union(corrected.negatives, corrected.skipped)
        positives = union(without(said_positive, overruled), corrected.positives)
        given = without(said_negative, union(corrected.positives, corrected.skipped))
        undrawable = union(said, ignored, unknown, corrected.positives, corrected.skipped)
        # A few images in a `negative` folder must not cost a tag its sample of the library.
        may_borrow = bool(len(positives) and (tag.library_negatives or not len(given)))
        pool, drawable_count, warnings = self._choose_pool(names, undrawable, may_borrow)
        if len(both := without(both, corrected.images)):
            paths = ", ".join(map(catalog.images.path, both[:5].tolist()))
            warnings.insert(0, f"{len(both)} images are both positive and negative, and are left out: {paths}")
        warnings += [f'no image has the label "{x}"' for x in sorted(ignore | hard) if x not in catalog.having]
        added = without(corrected.negatives, given)
        added = added[~pool.mask[added] | among(added, undrawable)]
        return TagImages(
            names=names,
            positives=positives,
            in_folders=catalog.in_folders.any_of(names),
            given=given,
            corrected=corrected,
            chosen=union(without(corrected.positives, said_positive), added),
            hard=self._having(hard),
            ignored=union(without(ignored, corrected.images), unknown, corrected.skipped),
            unknown=unknown,
            settled=settled,
            pool=pool,
            undrawable=undrawable,
            drawable_count=drawable_count,
            warnings=warnings,
        )

    def _having(self, labels: set[str]) -> np.ndarray:
        """Labels that `defaults` names are the same for every tag, so their union is made once."""
        key = frozenset(labels)
        if key not in self._unions:
            self._unions[key] = self._catalog.having.any_of(labels)
        return self._unions[key]

    def _choose_pool(self, names: set[str], undrawable: np.ndarray, may_borrow: bool) -> tuple[Pool, int, list[str]]:
        """The sources that use the tag or, if they have no negatives, all. Also how many negatives they have."""

        def counted(sources: tuple[int, ...]) -> tuple[Pool, int]:
            if sources not in self._pools:
                masks = [np.zeros(len(self._catalog.images), bool), *(self._catalog.labelled[at] for at in sources)]
                self._pools[sources] = Pool(sources, np.logical_or.reduce(masks))
            pool = self._pools[sources]
            return pool, pool.size - int(np.count_nonzero(pool.mask[undrawable]))

        vocabularies = self._catalog.vocabularies
        pool, count = counted(tuple(at for at, labels in enumerate(vocabularies) if not labels.isdisjoint(names)))
        if count or not may_borrow:
            return pool, count, []
        pool, count = counted(tuple(range(len(vocabularies))))
        warnings = ["its negatives come from sources that never use the tag, so some may show it"] if count else []
        return pool, count, warnings


@dataclass(frozen=True, kw_only=True)
class TagLabels:
    """One tag's labels, as masks over the catalog."""

    positive: np.ndarray
    given: np.ndarray  # Negatives that a folder or a correction names.
    drawable: np.ndarray  # Other images that may be drawn as negatives.
    ignored: np.ndarray  # By `ignore`, by a correction, or for being unknown.
    unknown: np.ndarray
    warnings: list[str]


def label(tag: Tag, catalog: Catalog, relations: Relations) -> TagLabels:
    """This costs a pass over the library. For many tags use `Labeller`."""

    def mask(*members: np.ndarray) -> np.ndarray:
        found = np.zeros(len(catalog.images), bool)
        found[np.concatenate(members)] = True
        return found

    images = Labeller(catalog, relations).label(tag)
    return TagLabels(
        positive=mask(images.positives),
        given=mask(images.given, images.corrected.negatives),
        drawable=images.pool.mask & ~mask(images.undrawable, images.corrected.negatives),
        ignored=mask(images.ignored),
        unknown=mask(images.unknown),
        warnings=images.warnings,
    )
