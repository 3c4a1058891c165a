"""All sources as one list of distinct images, each with the union of its labels."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from jtp_dist.data.hashes import HashedFile
from jtp_dist.data.listing import Listing
from jtp_dist.data.relations import Relations


@dataclass
class Catalog:
    """Images are numbered in the order of their hashes, so no path or source order shows in a split."""

    hashes: list[str]
    places: list[tuple[int, str]]  # A source's number and a path within it: the first that has the image.
    shapes: list[tuple[int, int]]  # Height and width.
    groups: np.ndarray  # For each image, the image that stands for its group.
    labelled: list[np.ndarray] = field(default_factory=list)  # By source: the images that it can give as negatives.
    vocabularies: list[set[str]] = field(default_factory=list)  # By source.
    having: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    negatives: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))  # By `negative` folders.

    def mask(self, by_label: dict[str, list[int]], labels: Iterable[str]) -> np.ndarray:
        found = np.zeros(len(self.hashes), bool)
        for label in labels:
            found[by_label.get(label, [])] = True
        return found


def build_catalog(
    listings: Sequence[Listing], known: Sequence[dict[str, HashedFile]], relations: Relations, wanted: Collection[str]
) -> Catalog:
    """Only the `wanted` labels keep their lists of images."""
    first: dict[str, tuple[tuple[int, str], tuple[int, int]]] = {}
    for source, files in enumerate(known):
        for path, file in sorted(files.items()):
            first.setdefault(file.hash, ((source, path), (file.height, file.width)))
    hashes = sorted(first)
    numbers = {image: number for number, image in enumerate(hashes)}
    places, shapes = ([first[image][side] for image in hashes] for side in (0, 1))
    catalog = Catalog(hashes, places, shapes, np.arange(len(hashes)))  # type: ignore[arg-type]
    posts, wanted = [], frozenset(wanted)
    for listing, files in zip(listings, known, strict=True):
        labelled, vocabulary = np.zeros(len(hashes), bool), set[str]()
        for entry in listing.entries:
            if entry.path not in files:
                continue
            image = numbers[files[entry.path].hash]
            if entry.post or entry.parent:
                posts.append((image, entry.post, entry.parent))
            if entry.labels is not None:
                labelled[image] = listing.exhaustive
                labels = relations.expand(entry.labels)
                vocabulary |= labels
                for label in labels & wanted:
                    catalog.having[label].append(image)
            for label in entry.negative_for:
                catalog.negatives[relations.canonical(label)].append(image)
        catalog.labelled.append(labelled)
        catalog.vocabularies.append(vocabulary)
    _join_families(catalog.groups, posts)
    return catalog


def _join_families(groups: np.ndarray, posts: list[tuple[int, str | None, str | None]]) -> None:
    """A family stands under its oldest post's image, so that a new child does not move it."""
    above: dict[int | str, int | str] = {}

    def top(node: int | str) -> int | str:
        while (parent := above.get(node, node)) != node:
            above[node] = above.get(parent, parent)
            node = above[node]
        return node

    for image, *names in posts:
        for name in filter(None, names):
            above[top(name)] = top(image)
    oldest: dict[int | str, int] = {}
    for image, _, _ in sorted(posts, key=lambda post: (len(post[1] or ""), post[1] or "", post[0])):
        groups[image] = oldest.setdefault(top(image), image)
