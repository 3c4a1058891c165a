"""Know an image again by its pixels, after a tool has rewritten its metadata and so changed its hash."""

import time
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jtp_dist.images import decoder
from jtp_dist.library.catalog import HashedListing
from jtp_dist.library.image_table import hex_hashes
from jtp_dist.runtime import machine, stop
from jtp_dist.sources.reading import read_image
from jtp_dist.sources.walk import TIMES
from jtp_dist.storage.documents import Document

_CLOCK_SKEW = 86_400  # Seconds by which a file server's clock may differ from ours.


class Pixels(NamedTuple):
    digest: str
    shape: tuple[int, int]
    time: int  # When they were read. A file that has not changed since cannot be the rewritten one.


class _StoredPixels(Document):
    by_image: dict[str, Pixels] = {}


def read_pixels(path: Path, hashes_folder: Path) -> Pixels | None:
    """None if the file cannot be decoded."""
    stop.check()
    try:
        content = read_image(path, hashes_folder)
        return Pixels(decoder.pixel_digest(content), decoder.measure(content), int(time.time()))
    except (OSError, decoder.Rejected):
        return None


class PixelIndex:
    """The pixels of the images that have answers, and of those that were compared with a lost one, by hash."""

    def __init__(self, hashes_folder: Path) -> None:
        self._folder = hashes_folder
        self._file = hashes_folder / "pixels.json"

    def remember(self, images: Mapping[str, Path]) -> dict[str, Pixels]:
        """Read the images that are new to the index, and return all of it."""
        known = (_StoredPixels.read_if_intact(self._file) or _StoredPixels()).by_image
        new = [image for image in images if image not in known]
        with ThreadPoolExecutor(machine.cores()) as threads:
            read = zip(new, threads.map(lambda image: read_pixels(images[image], self._folder), new), strict=True)
            if found := {image: pixels for image, pixels in read if pixels}:
                known = known | found
                _StoredPixels(by_image=known).write(self._file)
        return known

    def successors(self, lost: Mapping[str, Pixels], sources: Iterable[HashedListing]) -> dict[str, str]:
        """Map the hashes of `lost` images to those of the sources' images that have the same pixels."""
        if not lost:
            return {}
        since: dict[tuple[int, int], int] = {}
        for _, shape, read_at in lost.values():
            since[shape] = min(read_at, since.get(shape, read_at))
        candidates = dict(pair for source in sources for pair in _changed_since(source, since))
        known = self.remember(candidates)
        by_digest = {known[image].digest: image for image in sorted(candidates) if image in known}
        return {image: by_digest[pixels.digest] for image, pixels in lost.items() if pixels.digest in by_digest}

    def follow(self, images: set[str], sources: list[HashedListing]) -> dict[str, str]:
        """Remember those of `images` that the sources have, and return the successors of the others."""
        if not images:
            return {}
        present = {
            image: source.listing.root / path
            for source in sources
            for image, path in zip(hex_hashes(source.hashes()), source.paths(), strict=True)
            if image in images
        }
        known = self.remember(present)
        return self.successors({image: known[image] for image in images - present.keys() if image in known}, sources)


def _changed_since(source: HashedListing, since: Mapping[tuple[int, int], int]) -> Iterator[tuple[str, Path]]:
    """The hashes and paths of the images that have one of these shapes, and have changed since its time."""
    for row in np.flatnonzero(source.files.found).tolist():
        entry = source.listing.entries[row]
        height, width = source.files.shapes[row].tolist()
        if TIMES.unpack(entry.times)[1] / 1e9 + _CLOCK_SKEW >= since.get((height, width), np.inf):
            yield source.files.hashes[row].tobytes().hex(), source.listing.root / entry.path
