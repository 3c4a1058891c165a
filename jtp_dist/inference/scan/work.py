"""What rank 0 hands to the ranks of a scan, as files in a temporary folder.

At a million images and 10,000 tags the labels take 2.5 GB, so they are written a band of tags at a time, and read a
chunk of images at a time.
"""

import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import IntEnum
from pathlib import Path

import numpy as np

from jtp_dist.errors import Damaged
from jtp_dist.library.image_table import ImageTable, hex_hashes, raw_hashes
from jtp_dist.library.tag_labels import Labeller, TagImages
from jtp_dist.manifest.settings import Tag
from jtp_dist.runtime import stop
from jtp_dist.storage import arrays, files
from jtp_dist.workspace.library import Library

# Chunks are cut before they are dealt out, so the number of ranks changes no batch.
CHUNK = 128
BAND = 256  # Tags.
FORMAT = 1
TRAINING_IMAGE = np.dtype([("image", "<i4"), ("state", "u1"), ("corrected", "?")])
_TILE_BYTES = 2 * CHUNK // 8  # One tag's states in one chunk, as two planes of bits.
_IMAGES, _STATES, _TRAINING = "images.safetensors", "states", "training"


class LabelState(IntEnum):
    UNTAGGED = 0  # No source gives the image this tag.
    POSITIVE = 1
    NEGATIVE = 2  # The image is in the tag's `negative` folder.
    IGNORED = 3


def write_work(
    folder: Path, library: Library, tags: Sequence[Tag], trained_on: Callable[[str], list[str]], extractors: np.ndarray
) -> None:
    """`trained_on` gives a tag's images that a refit judges, and `extractors` the rank to extract each image, or -1."""
    images = library.catalog.images
    labeller = Labeller(library.catalog, library.relations)
    chunks = -(-len(images) // CHUNK)
    bounds = [0]
    with (folder / _STATES).open("wb") as states_file, (folder / _TRAINING).open("wb") as training_file:
        for band in (tags[at : at + BAND] for at in range(0, len(tags), BAND)):
            tiles = np.empty((chunks, len(band), 2, CHUNK // 8), np.uint8)
            for number, tag in enumerate(band):
                stop.check()
                refitted = images.search.numbers(raw_hashes(trained_on(tag.name)))
                states, training = _states(labeller.label(tag), chunks * CHUNK, np.sort(refitted[refitted >= 0]))
                for bit in (0, 1):
                    tiles[:, number, bit] = np.packbits(states & (1 << bit)).reshape(chunks, -1)
                training_file.write(training.tobytes())
                bounds.append(training_file.tell())
            states_file.write(tiles.data)
    places = {field.name: getattr(images, field.name) for field in dataclasses.fields(ImageTable)}
    arrays.write(folder / _IMAGES, FORMAT, places | {"extractors": extractors, "bounds": np.array(bounds, np.int64)})


def _states(labels: TagImages, count: int, refitted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every image's state for the head, and the training images for the refit. A corrected label is never doubted."""
    states = np.zeros(count, np.uint8)
    states[labels.positives] = LabelState.POSITIVE
    states[labels.given] = LabelState.NEGATIVE
    states[labels.ignored] = LabelState.IGNORED
    training = np.empty(len(refitted), TRAINING_IMAGE)
    training["image"] = refitted
    training["state"] = states[refitted]
    training["corrected"] = np.isin(refitted, labels.corrected.images)
    states[refitted] = LabelState.IGNORED
    states[labels.corrected.images] = LabelState.IGNORED
    return states, training[training["state"] != LabelState.IGNORED]


class ScanWork(Mapping[str, str]):
    """One rank's view of the folder. As a mapping, it gives each image's file by hash."""

    def __init__(self, folder: Path, tags: Sequence[str], roots: Sequence[Path]) -> None:
        stored = read_arrays(folder / _IMAGES)
        self.folder = folder
        self.tags = tags
        self.images = ImageTable(*(stored[field.name] for field in dataclasses.fields(ImageTable)))
        self._roots = roots
        self._extractors = stored["extractors"]
        self._bounds = stored["bounds"]
        self.chunks = -(-len(self.images) // CHUNK)

    def __getitem__(self, image: str) -> str:
        if (number := self.images.number(image)) is None:
            raise KeyError(image)
        return self.path(number)

    def __iter__(self) -> Iterator[str]:
        return iter(hex_hashes(self.images.hashes))

    def __len__(self) -> int:
        return len(self.images)

    def path(self, number: int) -> str:
        return os.path.join(self._roots[self.images.sources[number]], self.images.path(number))

    def to_extract(self, rank: int) -> list[str]:
        return hex_hashes(self.images.hashes[self._extractors == rank])

    def chunk(self, chunk: int) -> tuple[np.ndarray, np.ndarray]:
        """The numbers of a chunk's images, and their LabelStates [images, tags]."""
        tiles = []
        for first in range(0, len(self.tags), BAND):
            count = min(BAND, len(self.tags) - first)
            start = first * self.chunks + chunk * count
            tiles.append(self._read(_STATES, start * _TILE_BYTES, count * _TILE_BYTES))
        planes = np.unpackbits(np.concatenate(tiles)).reshape(-1, 2, CHUNK)
        numbers = np.arange(chunk * CHUNK, min((chunk + 1) * CHUNK, len(self.images)))
        return numbers, (planes[:, 0] + 2 * planes[:, 1]).T[: len(numbers)]

    def refitted_tags(self) -> list[int]:
        return list(np.flatnonzero(np.diff(self._bounds)).tolist())

    def training_images(self, tag: int) -> np.ndarray:
        """Of TRAINING_IMAGE, in the order of the images."""
        start, end = self._bounds[tag : tag + 2].tolist()
        return self._read(_TRAINING, start, end - start).view(TRAINING_IMAGE)

    def _read(self, name: str, start: int, size: int) -> np.ndarray:
        return np.frombuffer(files.read_range(self.folder / name, start, size), np.uint8, size)


def read_arrays(path: Path) -> arrays.Arrays:
    if (stored := arrays.read_if_intact(path, FORMAT)) is None:
        raise Damaged(f"{path}, which this scan has just written, is lost or damaged. Check its disk, and scan again.")
    return stored
