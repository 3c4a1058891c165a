"""Images by hash with the paths of their files, as arrays, since a million of them as objects take half a gigabyte."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

_HASH_BYTES = 16

Images = Sequence[str] | np.ndarray  # In hex, or raw as S16 or as uint8 [images, 16].


def raw_hashes(images: Iterable[str]) -> np.ndarray:
    """Hex hashes as uint8 [images, 16]."""
    return np.frombuffer(bytes.fromhex("".join(images)), np.uint8).reshape(-1, _HASH_BYTES)


def hex_hashes(raw: np.ndarray) -> list[str]:
    return raw.tobytes().hex(" ", _HASH_BYTES).split()


def hash_keys(images: Images) -> np.ndarray:
    """Each hash as one value, which NumPy can sort and search: S16 [images]."""
    raw = images if isinstance(images, np.ndarray) else raw_hashes(images)
    return np.ascontiguousarray(raw).view(f"S{_HASH_BYTES}").ravel()


class HashSearch:
    """Finds the rows of hashes among `hashes`. Of equal rows, the first is found."""

    def __init__(self, hashes: Images, is_sorted: bool = False) -> None:
        strings = hash_keys(hashes)
        self._order = None if is_sorted else np.argsort(strings, kind="stable")
        self._sorted = strings if is_sorted else strings[self._order]

    def number(self, image: str) -> int | None:
        """The row of one hash in hex."""
        wanted = bytes.fromhex(image)
        at = int(self._sorted.searchsorted(wanted))
        if self._sorted[at : at + 1].tobytes() != wanted:
            return None
        return at if self._order is None else int(self._order[at])

    def numbers(self, hashes: Images) -> np.ndarray:
        """The row of each of `hashes`, or -1."""
        wanted = hash_keys(hashes)
        if not len(self._sorted):
            return np.full(len(wanted), -1)
        firsts, seconds = self._halves
        wanted_firsts, wanted_seconds = _halves(wanted)
        in_order = np.argsort(wanted_firsts)  # Searching in order misses the cache far less.
        at = np.empty(len(wanted), np.int64)
        at[in_order] = firsts.searchsorted(wanted_firsts[in_order])
        found = firsts.take(at, mode="clip") == wanted_firsts
        alike = np.flatnonzero(found & (seconds.take(at, mode="clip") != wanted_seconds))  # In the first half only.
        at[alike] = self._sorted.searchsorted(wanted[alike])
        found[alike] = self._sorted.take(at[alike], mode="clip") == wanted[alike]
        return np.where(found, at if self._order is None else self._order.take(at, mode="clip"), -1)

    @cached_property
    def _halves(self) -> np.ndarray:
        return _halves(self._sorted)


def _halves(strings: np.ndarray) -> np.ndarray:
    """Hashes as uint64 [2, images], which sort as the hashes do, and much faster."""
    return strings.view(">u8").reshape(-1, 2).T.astype(np.uint64, order="C")


@dataclass(frozen=True, eq=False)
class ImageTable:
    """Distinct images in the order of their hashes. An image's number is its place in that order."""

    hashes: np.ndarray  # uint8 [images, 16]
    sources: np.ndarray  # int32 [images]: the number of the source that has the file.
    path_bytes: np.ndarray  # uint8: the paths within their sources, end to end.
    path_bounds: np.ndarray  # int64 [images + 1]

    @classmethod
    def of(cls, hashes: np.ndarray, sources: Iterable[int] | np.ndarray, paths: Iterable[str]) -> "ImageTable":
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
        return HashSearch(self.hashes, is_sorted=True)

    def number(self, image: str) -> int | None:
        return self.search.number(image)

    def path(self, number: int) -> str:
        start, end = self.path_bounds[number : number + 2].tolist()
        return self.path_bytes[start:end].tobytes().decode(errors="surrogatepass")

    def where(self, mask: np.ndarray) -> "ImageTable":
        lengths = np.diff(self.path_bounds)
        bounds = np.concatenate([[0], lengths[mask].cumsum()])
        return ImageTable(self.hashes[mask], self.sources[mask], self.path_bytes[mask.repeat(lengths)], bounds)
