"""The record of the tags that `predict` wrote into captions, which must never come back as labels.

A batch is stored before any of its captions is touched, so a kill can leave a recorded tag unwritten, and never the
reverse. Each batch is a file of its own. A reader needs no lock, if it takes the captions first and the record second.
"""

import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from jtp_dist.errors import Damaged, InputError
from jtp_dist.library.hashes import HashedFiles
from jtp_dist.runtime import stop
from jtp_dist.sources.listing import Listing
from jtp_dist.storage import files
from jtp_dist.storage.documents import Document


class Addition(NamedTuple):
    """What was added to one caption. Labels are normalised, and joined by spaces."""

    image: str  # The image's hash, which finds it after a move.
    caption: str  # The caption's real path, which finds the image after an edit or a conversion.
    labels: str
    # Those of `labels` that the caption of a copy of the image had already. They stay labels of that copy.
    in_copies: str = ""


class WrittenBatch(Document):
    release: int
    mirrored: bool  # Whether the captions went under --out.
    finished: bool  # False until the captions are on the disk.
    additions: list[Addition]


def read_batches(folder: Path) -> Iterator[WrittenBatch]:
    for name in files.names_in(folder):
        stop.check()
        try:
            if name.endswith(".json"):
                yield WrittenBatch.read(folder / name)
        except Damaged:
            raise InputError(
                f"{folder / name} is damaged. It names tags that predict wrote into captions, which are no labels. "
                "Restore it from a backup, or delete it to accept those tags as labels."
            ) from None


def set_aside_written_tags(listing: Listing, hashed: HashedFiles, folder: Path) -> int:
    """Move the tags that we wrote from a captions source's `labels` to `unknown`, in place, and return their number.

    `hashed` has a row for each entry, and `folder` holds the record. An image with no other label becomes
    unlabelled. A tag that the user has taken out of the caption again is absent like any other.
    """
    if not files.names_in(folder):
        return 0
    root = os.path.join(os.path.realpath(listing.root), "")
    by_hash = defaultdict[str, list[int]](list)
    by_stem = defaultdict[str, list[int]](list)
    for number, entry in enumerate(listing.entries):
        if entry.labels:
            by_stem[_stem(entry.path)].append(number)
            if hashed.found[number]:
                by_hash[hashed.hashes[number].tobytes().hex()].append(number)

    def beside(caption: str) -> list[int]:
        """The images that the caption is named after, as img.txt or as img.png.txt."""
        if not caption.startswith(root):
            return []
        name = _stem(caption.removeprefix(root))
        return [*by_stem.get(name, ()), *(n for n in by_stem.get(_stem(name), ()) if listing.entries[n].path == name)]

    count = 0
    for batch in read_batches(folder):
        for addition in batch.additions:
            written = set(addition.labels.split())
            for number in beside(addition.caption):
                count += _set_aside(listing, number, written)
            for number in by_hash.get(addition.image, ()):
                count += _set_aside(listing, number, written.difference(addition.in_copies.split()))
    return count


def _stem(path: str) -> str:
    return os.path.splitext(path)[0]


def _set_aside(listing: Listing, number: int, written: set[str]) -> int:
    entry = listing.entries[number]
    ours = tuple(label for label in entry.labels or () if label in written)
    if ours:
        own = tuple(label for label in entry.labels or () if label not in written)
        listing.entries[number] = entry._replace(labels=own or None, unknown=entry.unknown + ours)
    return len(ours)
