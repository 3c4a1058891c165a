"""Merge all sources into one list of distinct images, each with the union of its labels."""

import array
import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from jtp_dist.library.audit import Audits
from jtp_dist.library.corrections import Answer
from jtp_dist.library.hashes import HashedFiles
from jtp_dist.library.image_table import ImageTable, hash_keys, hex_hashes
from jtp_dist.runtime import stop
from jtp_dist.sources.listing import Entry, Listing
from jtp_dist.sources.relations import Relations

NO_IMAGES = np.zeros(0, np.int32)
_CHUNK = 4096  # Entries whose labels are held as objects at once.


def union(*images: np.ndarray) -> np.ndarray:
    """The union of sorted, distinct image numbers. If only one array has any, it is returned and not copied."""
    present = [own for own in images if len(own)]
    if len(present) < 2:
        return present[0] if present else NO_IMAGES
    merged = np.sort(np.concatenate(present))
    return merged[np.diff(merged, prepend=-1) > 0]


def among(images: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Which of `images` are in the sorted array `others`."""
    if not len(others):
        return np.zeros(len(images), bool)
    return others.take(others.searchsorted(images), mode="clip") == images


def without(images: np.ndarray, others: np.ndarray) -> np.ndarray:
    return images[~among(images, others)] if len(images) and len(others) else images


class LabelIndex:
    """The sorted numbers of the images that have each label, in one array."""

    def __init__(self, labelled: Iterable[tuple[int, Collection[str]]] = ()) -> None:
        """`labelled` holds images by number, each with labels. An image may come more than once."""
        numbers = defaultdict[str, int](itertools.count().__next__)
        collected = array.array("q")  # A label's number in the upper half of each value, and an image's in the lower.
        rest = iter(labelled)
        while chunk := list(itertools.islice(rest, _CHUNK)):
            stop.check()
            images, labels = zip(*chunk, strict=True)
            own = np.fromiter(map(numbers.__getitem__, itertools.chain.from_iterable(labels)), np.int64)
            collected.frombytes((own << 32 | np.repeat(images, list(map(len, labels)))).tobytes())
        pairs = np.frombuffer(collected, np.int64)
        pairs.sort()
        repeats = np.flatnonzero(pairs[1:] == pairs[:-1]) + 1
        bounds = pairs.searchsorted(np.arange(len(numbers) + 1) << 32)
        self._numbers = dict(numbers)
        self._bounds = bounds - repeats.searchsorted(bounds)
        self._images = pairs.astype(np.int32)
        del pairs, collected  # They are twice the size of the result.
        self._images = np.delete(self._images, repeats)

    def __contains__(self, label: str) -> bool:
        return label in self._numbers

    def __iter__(self) -> Iterator[str]:
        return iter(self._numbers)

    def counts(self) -> dict[str, int]:
        return dict(zip(self._numbers, np.diff(self._bounds).tolist(), strict=True))

    def any_of(self, labels: Iterable[str]) -> np.ndarray:
        """The sorted numbers of the images that have any of `labels`."""
        numbers = (self._numbers[label] for label in labels if label in self._numbers)
        return union(*(self._images[self._bounds[number] : self._bounds[number + 1]] for number in numbers))


@dataclass(frozen=True)
class ExplicitAnswers:
    """The labels on which one source says yes or no of each image. Images share these, as a table's rows do."""

    sets: np.ndarray  # For each image, the number of its set of labels, or -1.
    having: LabelIndex  # The numbers of the sets that hold each label.

    @classmethod
    def of(cls, answered: Mapping[int, tuple[str, ...]], images: int, relations: Relations) -> "ExplicitAnswers":
        # Hashing a tuple costs its length, so they are told apart by identity.
        distinct = {id(labels): labels for labels in answered.values()}
        numbers = {key: number for number, key in enumerate(distinct)}
        sets = np.full(images, -1, np.int32)
        sets[list(answered)] = [numbers[id(labels)] for labels in answered.values()]
        return cls(sets, LabelIndex(enumerate([*map(relations.canonical, own)] for own in distinct.values())))

    def cover(self, images: np.ndarray, labels: Iterable[str]) -> np.ndarray:
        """Which of `images` the source answers all of these labels for, as far as it answers them at all."""
        covered = [among(self.sets.take(images), self.having.any_of([x])) for x in labels if x in self.having]
        return np.logical_and.reduce(covered) if covered else np.zeros(len(images), bool)


@dataclass(frozen=True, kw_only=True)
class Catalog:
    """The distinct images, numbered in hash order so that neither paths nor the order of sources affect a split."""

    images: ImageTable  # Each in the first source that has it.
    shapes: np.ndarray  # int32 [images, 2]: height and width.
    groups: np.ndarray  # For each image, the number of the image that represents its group.
    labelled: list[np.ndarray]  # By source, a mask of the possible negatives.
    vocabularies: list[set[str]]  # By source, every label that the source uses.
    having: LabelIndex
    in_folders: LabelIndex  # From `positive` folders.
    negatives: LabelIndex  # From `negative` folders.
    unknown: LabelIndex = field(default_factory=LabelIndex)  # Neither positive nor negative, unless a source says.
    corrections: Mapping[str, Mapping[str, Answer]] = field(default_factory=dict)  # By tag and image hash.
    audits: Audits = field(default_factory=Audits)
    complete: frozenset[int] = frozenset()  # The sources in which an absent label is a no.
    explicit: Sequence[ExplicitAnswers] = ()  # Of the sources that have any.

    @cached_property
    def hashes(self) -> list[str]:
        return hex_hashes(self.images.hashes)


@dataclass(frozen=True)
class HashedListing:
    listing: Listing
    files: HashedFiles

    def paths(self) -> Iterator[str]:
        """Those of the files that could be read."""
        return (entry.path for entry in itertools.compress(self.listing.entries, self.files.found.tolist()))

    def hashes(self) -> np.ndarray:
        return self.files.hashes[self.files.found]

    def numbered(self, images: ImageTable) -> Iterator[tuple[int, Entry]]:
        """The entries whose files could be read, each with its image's number."""
        entries = itertools.compress(self.listing.entries, self.files.found.tolist())
        return zip(images.search.numbers(self.hashes()).tolist(), entries, strict=True)


def build_catalog(sources: Sequence[HashedListing], relations: Relations) -> Catalog:
    """Merge the sources' listings by image hash."""
    images, shapes = _distinct_images(sources)
    labelled = [np.zeros(len(images), bool) for _ in sources]
    vocabularies = [set[str]() for _ in sources]
    in_folders = []
    negatives = []
    posts = []
    explicit = []

    def labels_of_all() -> Iterator[tuple[int, frozenset[str]]]:
        for source, mask, vocabulary in zip(sources, labelled, vocabularies, strict=True):
            exhaustive = source.listing.exhaustive
            answered = {}
            for image, entry in source.numbered(images):
                if entry.answered:
                    answered[image] = entry.answered
                if entry.post or entry.parent:
                    posts.append((image, entry.post, entry.parent))
                if entry.negative_for:
                    negatives.append((image, [relations.canonical(label) for label in entry.negative_for]))
                if entry.labels is not None:
                    mask[image] = exhaustive
                    labels = relations.expand(entry.labels)
                    vocabulary |= labels
                    if not exhaustive:
                        in_folders.append((image, labels))
                    yield image, labels
            if answered:
                explicit.append(ExplicitAnswers.of(answered, len(images), relations))

    having = LabelIndex(labels_of_all())
    return Catalog(
        images=images,
        shapes=shapes,
        groups=_families(len(images), posts),
        labelled=labelled,
        vocabularies=vocabularies,
        having=having,
        in_folders=LabelIndex(in_folders),
        negatives=LabelIndex(negatives),
        complete=frozenset(number for number, source in enumerate(sources) if source.listing.complete),
        explicit=explicit,
    )


def index_unknown(sources: Sequence[HashedListing], images: ImageTable, relations: Relations) -> LabelIndex:
    """An unknown label leaves unknown all that it implies."""
    entries = itertools.chain.from_iterable(source.numbered(images) for source in sources)
    return LabelIndex((image, relations.expand(entry.unknown)) for image, entry in entries if entry.unknown)


def _distinct_images(sources: Sequence[HashedListing]) -> tuple[ImageTable, np.ndarray]:
    """The images with their shapes. Of several copies, the one in the first source with the least path is kept."""
    hashes = np.concatenate([source.hashes() for source in sources])
    shapes = np.concatenate([source.files.shapes[source.files.found] for source in sources])
    owners = np.repeat(np.arange(len(sources)), [source.files.found.sum() for source in sources])
    paths = [path for source in sources for path in source.paths()]
    _, first, numbers = np.unique(hash_keys(hashes), return_index=True, return_inverse=True)
    for copy in np.flatnonzero(first[numbers] != np.arange(len(paths))).tolist():
        kept = first[numbers[copy]]
        if owners[copy] == owners[kept] and paths[copy] < paths[kept]:
            first[numbers[copy]] = copy
    return ImageTable.of(hashes[first], owners[first], (paths[file] for file in first.tolist())), shapes[first]


def _families(count: int, posts: list[tuple[int, str | None, str | None]]) -> np.ndarray:
    """Put posts that parent links connect into one group. Each post is (image, id, parent's id).

    The image of the oldest post represents the group, so that a new child does not move the group to another split.
    """
    mentions = Counter(name for _, *names in posts for name in names if name)
    linked = {image for image, post, parent in posts if mentions[post or ""] > 1 or mentions[parent or ""] > 1}
    posts = [post for post in posts if post[0] in linked]  # Most posts have no family.
    parents: dict[int | str, int | str] = {}  # A union-find forest over image numbers and post ids.

    def find(node: int | str) -> int | str:
        while (parent := parents.get(node, node)) != node:
            parents[node] = parents.get(parent, parent)
            node = parents[node]
        return node

    for image, *names in posts:
        for name in filter(None, names):
            parents[find(name)] = find(image)
    groups = np.arange(count, dtype=np.int32)
    oldest: dict[int | str, int] = {}
    for image, _, _ in sorted(posts, key=lambda post: (len(post[1] or ""), post[1] or "", post[0])):
        groups[image] = oldest.setdefault(find(image), image)
    return groups
