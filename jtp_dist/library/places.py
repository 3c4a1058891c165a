"""Images by hash with the places of their files, as arrays, since a million of them as objects take half a gigabyte."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

_HASH_BYTES = 16


def raw_hashes(images: Iterable[str]) -> np.ndarray:
    """Hex hashes as uint8 [images, 16]."""
    return np.frombuffer(bytes.fromhex("".join(images)), np.uint8).reshape(-1, _HASH_BYTES)


def hex_hashes(raw: np.ndarray) -> list[str]:
    return raw.tobytes().hex(" ", _HASH_BYTES).split()


class HashSearch:
    """Finds hashes among sorted ones, which are uint8 [images, 16]."""

    def __init__(self, hashes: np.ndarray) -> None:
        self._firsts, self._seconds = _halves(hashes)
        # Hashes are spread evenly, so their first bits nearly give their places. A binary search misses the cache more.
        bits = len(hashes).bit_length() + 1
        self._shift = np.uint64(64 - bits)
        self._starts = self._firsts.searchsorted(np.arange(2**bits, dtype=np.uint64) << self._shift).astype(np.int32)

    def numbers(self, hashes: np.ndarray) -> np.ndarray:
        """The place of each of `hashes`, or -1."""
        if not len(self._firsts):
            return np.full(len(hashes), -1)
        firsts, seconds = _halves(hashes)
        numbers = self._starts.take((firsts >> self._shift).view(np.int64)).astype(np.int64)
        later = np.flatnonzero(self._firsts.take(numbers, mode="clip") != firsts)
        numbers[later] = self._firsts.searchsorted(firsts[later])
        found = self._firsts.take(numbers, mode="clip") == firsts
        for row in np.flatnonzero(found & (self._seconds.take(numbers, mode="clip") != seconds)):
            matches = np.flatnonzero((self._firsts == firsts[row]) & (self._seconds == seconds[row]))
            numbers[row] = matches[0] if len(matches) else -1
        return np.where(found, numbers, -1)


def _halves(hashes: np.ndarray) -> np.ndarray:
    """Hashes as uint64 [2, images], which sort as the hashes do, and much faster."""
    return hashes.view(">u8").T.astype(np.uint64, order="C")


@dataclass(frozen=True, eq=False)
class Places:
    """Distinct images in the order of their hashes. An image's number is its place in that order."""

    hashes: np.ndarray  # uint8 [images, 16]
    sources: np.ndarray  # int32 [images]: the number of the source that has the file.
    path_bytes: np.ndarray  # uint8: the paths within their sources, end to end.
    path_bounds: np.ndarray  # int64 [images + 1]

    @classmethod
    def of(cls, hashes: np.ndarray, sources: Iterable[int] | np.ndarray, paths: Iterable[str]) -> "Places":
        text = bytearray()
        bounds = [0]
        for path in paths:
            text += path.encode(errors="surrogatepass")
            bounds.append(len(text))
        return cls(hashes, np.fromiter(sources, np.int32), np.frombuffer(text, np.uint8), np.array(bounds, np.int64))

    def __len__(self) -> int:
        return len(self.hashes)

    def __contains__(self, image: object) -> bool:
        return self.number(str(image)) is not None

    @cached_property
    def search(self) -> HashSearch:
        return HashSearch(self.hashes)

    def number(self, image: str) -> int | None:
        wanted = bytes.fromhex(image)
        number = int(self.hashes.view(f"S{_HASH_BYTES}").ravel().searchsorted(wanted))
        return number if self.hashes[number : number + 1].tobytes() == wanted else None

    def path(self, number: int) -> str:
        start, end = self.path_bounds[number : number + 2].tolist()
        return self.path_bytes[start:end].tobytes().decode(errors="surrogatepass")

    def where(self, mask: np.ndarray) -> "Places":
        lengths = np.diff(self.path_bounds)
        bounds = np.concatenate([[0], lengths[mask].cumsum()])
        return Places(self.hashes[mask], self.sources[mask], self.path_bytes[mask.repeat(lengths)], bounds)
