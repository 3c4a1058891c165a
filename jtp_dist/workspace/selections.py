"""A plan's images and splits. They are stored apart from it, so that nights with the same images share them.

The file is mapped, and a tag's images are decoded when they are asked for, so a rank pays only for its own tags.
"""

import dataclasses
import json
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from jtp_dist.library.image_table import ImageTable, hex_hashes, raw_hashes
from jtp_dist.library.split import SPLITS, draw_order
from jtp_dist.storage import arrays as array_files
from jtp_dist.storage import tensorfile
from jtp_dist.storage.documents import Document
from jtp_dist.workspace.plans import decode_numbers

FORMAT = 4
# A tag's lists are each split's positives and negatives, and then these fields of TagSplits. Format 3 has the first.
MARKS = ("unfair", "sure", "answered")


class _JsonSelection(Document):
    """Format 1."""

    images: list[str]
    sources: list[int]
    paths: list[str]
    splits: dict[str, list[tuple[str, str]]]
    published: dict[str, tuple[int, str]]


class Selection:
    def __init__(self, arrays: Mapping[str, np.ndarray], tags: Sequence[str]) -> None:
        self._arrays = arrays
        self._tags = {name: number for number, name in enumerate(tags)}
        self.used = _image_table(arrays, "used")  # The images that some tag uses. Splits hold their numbers.
        self.published = _image_table(arrays, "published")  # Other images that the current release names.

    @classmethod
    def of(
        cls, used: ImageTable, published: ImageTable, tags: Sequence[str], lists: Iterable[np.ndarray], seed: int
    ) -> "Selection":
        """`lists` has each tag's arrays of image numbers in turn. `seed` is that of most tags."""
        order = draw_order(used.hashes, seed)
        packed = bytearray()
        bounds = [0]
        for images in lists:
            packed += _pack(np.sort(order.ranks.take(images)))
            bounds.append(len(packed))
        arrays: dict[str, np.ndarray] = {
            "order": order.images,
            "lists": np.frombuffer(packed, np.uint8),
            "bounds": np.array(bounds, np.int64),
        }
        for name, table in (("used", used), ("published", published)):
            arrays |= {f"{name}.{field.name}": getattr(table, field.name) for field in dataclasses.fields(ImageTable)}
        return cls(arrays, tags)

    @cached_property
    def images(self) -> list[str]:
        return hex_hashes(self.used.hashes)

    def splits_of(self, tag: str) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each split's positives and negatives, as sorted image numbers."""
        return [(self._list(tag, 2 * split), self._list(tag, 2 * split + 1)) for split in range(len(SPLITS))]

    def marked(self, tag: str, mark: str) -> np.ndarray:
        return self._list(tag, 2 * len(SPLITS) + MARKS.index(mark))

    def _list(self, tag: str, number: int) -> np.ndarray:
        lists = (len(self._arrays["bounds"]) - 1) // len(self._tags)
        if number >= lists:
            return np.zeros(0, np.int32)
        at = self._tags[tag] * lists + number
        start, end = self._arrays["bounds"][at : at + 2]
        return np.sort(self._arrays["order"].take(_unpack(self._arrays["lists"][start:end])))

    def dumps(self) -> bytes:
        """Equal selections give equal bytes, since the file is named by `content_id`."""
        return tensorfile.dumps(self._arrays, {"format": str(FORMAT), "tags": json.dumps(list(self._tags))})

    @classmethod
    def read(cls, path: Path) -> "Selection":
        if path.suffix == ".json":
            return cls._convert(_JsonSelection.read(path))
        arrays, metadata = array_files.read(path, FORMAT, mapped=True)
        return cls(arrays, json.loads(metadata["tags"]))

    @classmethod
    def _convert(cls, old: _JsonSelection) -> "Selection":
        others = dict(sorted(old.published.items()))
        published = ImageTable.of(
            raw_hashes(others), (at for at, _ in others.values()), (p for _, p in others.values())
        )
        lists = (decode_numbers(side) for splits in old.splits.values() for pair in splits for side in pair)
        used = ImageTable.of(raw_hashes(old.images), old.sources, old.paths)
        return cls.of(used, published, list(old.splits), lists, seed=0)


def _image_table(arrays: Mapping[str, np.ndarray], name: str) -> ImageTable:
    return ImageTable(*(arrays[f"{name}.{field.name}"] for field in dataclasses.fields(ImageTable)))


def _pack(ranks: np.ndarray) -> bytes:
    """Sorted ranks in the draw: a count of bytes, so many bytes of a bitmap from rank 0, and the later ranks as uint32.

    A tag's negatives are most of the first images in the draw, so each takes about one bit.
    """
    saved = np.concatenate([[0], 32 * np.arange(1, len(ranks) + 1) - ranks - 8])  # Bits, by the ranks in the bitmap.
    dense = int(saved.argmax())
    bitmap = np.zeros(ranks[dense - 1] + 1 if dense else 0, bool)
    bitmap[ranks[:dense]] = True
    bits = np.packbits(bitmap).tobytes()
    return len(bits).to_bytes(4, "little") + bits + ranks[dense:].astype("<u4").tobytes()


def _unpack(packed: np.ndarray) -> np.ndarray:
    end = 4 + int.from_bytes(packed[:4].tobytes(), "little")
    return np.concatenate([np.flatnonzero(np.unpackbits(packed[4:end])), packed[end:].view("<u4")])
