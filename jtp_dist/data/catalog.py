"""Merge all sources into one list of distinct images, each with the union of its labels."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from jtp_dist.data.hashes import HashedFile
from jtp_dist.data.listing import Listing
from jtp_dist.data.relations import Relations


@dataclass
class Catalog:
    """The distinct images, numbered in hash order so that neither paths nor the order of sources affect a split."""

    hashes: list[str]
    places: list[tuple[int, str]]  # The first source that has the image, by number, and the path in that source.
    shapes: list[tuple[int, int]]  # Height and width.
    groups: np.ndarray  # For each image, the number of the image that represents its group.
    labelled: list[np.ndarray] = field(default_factory=list)  # By source, a mask of the possible negatives.
    vocabularies: list[set[str]] = field(default_factory=list)  # By source, every label that the source uses.
    having: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))  # By label, the images with it.
    negatives: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))  # From `negative` folders.

    in_folders: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))  # From `positive` folders.

    def mask(self, by_label: dict[str, list[int]], labels: Iterable[str]) -> np.ndarray:
        """Return bool [images], which is true where `by_label` lists an image under any of `labels`."""
        found = np.zeros(len(self.hashes), bool)
        for label in labels:
            found[by_label.get(label, [])] = True
        return found


def build_catalog(
    listings: Sequence[Listing], known: Sequence[dict[str, HashedFile]], relations: Relations, wanted: Collection[str]
) -> Catalog:
    """Merge the sources' listings by image hash.

    `known` holds each source's hashed files by path. Only the labels in `wanted` get a list of their images.
    """
    first: dict[str, tuple[tuple[int, str], tuple[int, int]]] = {}
    for source, files in enumerate(known):
        for path, file in sorted(files.items()):
            first.setdefault(file.hash, ((source, path), (file.height, file.width)))
    hashes = sorted(first)
    numbers = {image: number for number, image in enumerate(hashes)}
    places = [first[image][0] for image in hashes]
    shapes = [first[image][1] for image in hashes]
    catalog = Catalog(hashes, places, shapes, np.arange(len(hashes)))
    posts = []
    wanted = frozenset(wanted)
    for listing, files in zip(listings, known, strict=True):
        labelled = np.zeros(len(hashes), bool)
        vocabulary = set[str]()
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
                    if not listing.exhaustive:
                        catalog.in_folders[label].append(image)
            for label in entry.negative_for:
                catalog.negatives[relations.canonical(label)].append(image)
        catalog.labelled.append(labelled)
        catalog.vocabularies.append(vocabulary)
    _join_families(catalog.groups, posts)
    return catalog


def _join_families(groups: np.ndarray, posts: list[tuple[int, str | None, str | None]]) -> None:
    """Put posts that parent links connect into one group, in place. Each post is (image, id, parent's id).

    The image of the oldest post represents the group, so that a new child does not move the group to another split.
    """
    parents: dict[int | str, int | str] = {}  # A union-find forest over image numbers and post ids.

    def find(node: int | str) -> int | str:
        while (parent := parents.get(node, node)) != node:
            parents[node] = parents.get(parent, parent)
            node = parents[node]
        return node

    for image, *names in posts:
        for name in filter(None, names):
            parents[find(name)] = find(image)
    oldest: dict[int | str, int] = {}
    for image, _, _ in sorted(posts, key=lambda post: (len(post[1] or ""), post[1] or "", post[0])):
        groups[image] = oldest.setdefault(find(image), image)
