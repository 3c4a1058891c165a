"""Identify images by the hash of their bytes. Hashes are stored, so that an unchanged file is not read again."""

import hashlib
import os
import re
import time
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from jtp_dist.images import formats, memory
from jtp_dist.library.image_table import HashSearch
from jtp_dist.runtime import machine, progress, stop
from jtp_dist.sources.listing import Listing
from jtp_dist.sources.reading import Location, locate
from jtp_dist.sources.walk import TIMES
from jtp_dist.storage import arrays, files
from jtp_dist.storage.documents import Document, digest

SAVE_SECONDS = 30  # The most hashing that a kill loses.

_FORMAT = 2
_BYTES = 16  # Of a hash, and of a key.
_SUFFIX = ".safetensors"
_CHUNK = 256
_PIECE_BYTES = 1 << 20
_MOST_THREADS = 32
_HASHED = "files hashed"


@dataclass(frozen=True)
class HashedFiles:
    """A row for each entry of a listing."""

    hashes: np.ndarray  # uint8 [entries, 16]
    shapes: np.ndarray  # int32 [entries, 2]: the upright height and width, or zeros if the header cannot be read.
    found: np.ndarray  # bool [entries]. False for a file that has vanished or may not be read.


class Chunk(NamedTuple):
    """Files that one rank hashes together. They are neighbours, so they share folders and tars."""

    hashes_folder: Path
    paths: list[Path]


Hashed = tuple[bytes, tuple[int, int]] | OSError  # A file's hash and shape, or why it cannot be read.
ShareOut = Callable[[Iterable[Chunk]], Iterator[Hashed]]  # Maps `hash_chunk` over chunks in order, on all ranks.


class _Format1Index(Document):
    files: dict[str, tuple[int, int, str, int, int]]  # By path within one source: size, mtime, hash, height and width.


class RehashMarker(Document):
    """Records that a file no longer matched this hash during extraction, so the next plan hashes the file again."""


def hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).digest()[:_BYTES].hex()


def hash_file(path: Path) -> str:
    return files.sha256(path)[: 2 * _BYTES]


class Hashes:
    """A workspace's stored hashes. A file's key covers its path, size, mtime and ctime, so a change makes a new key.

    Each source has a folder of array files. Hashing adds files to it as it goes, and `identify` merges them into one.
    """

    def __init__(self, folder: Path, share_out: ShareOut | None = None) -> None:
        self.folder = folder
        self._share_out = share_out
        self._rehash_markers = {Path(name).stem: folder / "doubts" / name for name in files.names_in(folder / "doubts")}

    def mark_for_rehash(self, image: str) -> None:
        RehashMarker().write(self.folder / "doubts" / f"{image}.json")

    def clear_rehash_markers(self) -> None:
        for path in self._rehash_markers.values():
            path.unlink(missing_ok=True)

    def identify(self, listing: Listing) -> HashedFiles:
        """Return the hash and shape of each entry, reading only new and changed files.

        For a file that has vanished or may not be read, a warning is added to the listing.
        """
        folder = self.folder / digest(listing.kind, listing.root)
        keys = _stacked(_key(*entry[:3]) for entry in listing.entries)
        _convert_format_1(folder, listing, keys)
        store = _Store(folder, keys, self._rehash_markers)
        new = np.flatnonzero(~store.hashed.found).tolist()
        paths = [listing.entries[row].path for row in new]
        progress.expect(_HASHED, len(new))
        try:
            for row, path, found in zip(new, paths, self._hash(listing.root, paths), strict=True):
                if isinstance(found, OSError):
                    listing.skipped.add("files that could not be read", path)
                    listing.warnings.append(f"{listing.root / path} is left out: {found.strerror}")
                else:
                    store.add(row, *found)
                progress.advance(_HASHED)
        finally:  # Save after a signal too, because hashing a library can take hours.
            store.save()
        store.merge()
        return store.hashed

    def _hash(self, root: Path, paths: Sequence[str]) -> Iterator[Hashed]:
        starts = range(0, len(paths), _CHUNK)
        chunks = (Chunk(self.folder, [root / path for path in paths[start : start + _CHUNK]]) for start in starts)
        return self._share_out(chunks) if self._share_out else chain.from_iterable(map(hash_chunk, chunks))

    def remembered(self, kind: str, root: Path, paths: Iterable[str]) -> HashedFiles:
        """Return the stored hashes that still hold for these paths within a source. Nothing is hashed or written."""

        def key(path: str) -> bytes:
            try:
                location = locate(root / path, self.folder)
            except OSError:
                return bytes(_BYTES)
            return _key(path, location.size, location.times)

        return _Store(self.folder / digest(kind, root), _stacked(map(key, paths)), self._rehash_markers).hashed


class _Store:
    """A source's stored hashes for the files with these `keys`. Stored `doubted` hashes do not count."""

    def __init__(self, folder: Path, keys: np.ndarray, doubted: Collection[str]) -> None:
        self.hashed = HashedFiles(np.zeros_like(keys), np.zeros((len(keys), 2), np.int32), np.zeros(len(keys), bool))
        self._folder = folder
        self._keys = keys
        self._unsaved: list[int] = []
        self._saved_at = time.monotonic()
        # The newest file comes first, and so wins when a doubted image has been hashed again.
        paths = [folder / name for name in reversed(files.names_in(folder)) if name.endswith(_SUFFIX)]
        parts = {path: arrays.read_if_intact(path, _FORMAT) for path in paths}
        self._row_counts = {path: len(part["keys"]) if part else 0 for path, part in parts.items()}
        if intact := [part for part in parts.values() if part]:
            stored = {name: np.concatenate([part[name] for part in intact]) for name in ("keys", "hashes", "shapes")}
            rows = HashSearch(stored["keys"]).numbers(keys)
            found = rows >= 0
            self.hashed.found[found] = True
            self.hashed.hashes[found] = stored["hashes"][rows[found]]
            self.hashed.shapes[found] = stored["shapes"][rows[found]]
        if images := [image for image in doubted if re.fullmatch("[0-9a-f]{32}", image)]:
            self.hashed.found[HashSearch(images).numbers(self.hashed.hashes) >= 0] = False

    def add(self, row: int, image: bytes, shape: tuple[int, int]) -> None:
        self.hashed.hashes[row] = np.frombuffer(image, np.uint8)
        self.hashed.shapes[row] = shape
        self.hashed.found[row] = True
        self._unsaved.append(row)
        if time.monotonic() - self._saved_at >= SAVE_SECONDS:
            self.save()

    def save(self) -> None:
        if self._unsaved:
            rows = np.array(self._unsaved)
            self._unsaved.clear()
            self._row_counts[self._write(rows)] = len(rows)
        self._saved_at = time.monotonic()

    def merge(self) -> None:
        """Replace the files that this process knows with one that holds just today's rows."""
        if list(self._row_counts.values()) != [self.hashed.found.sum()]:
            self._write(self.hashed.found)
            for path in self._row_counts:
                path.unlink(missing_ok=True)

    def _write(self, rows: np.ndarray) -> Path:
        path = self._folder / f"{time.time_ns():020d}-{uuid.uuid4().hex[:8]}{_SUFFIX}"  # Later files sort last.
        stored = {"keys": self._keys[rows], "hashes": self.hashed.hashes[rows], "shapes": self.hashed.shapes[rows]}
        arrays.write(path, _FORMAT, stored)
        return path


def hash_chunk(chunk: Chunk) -> list[Hashed]:
    stop.check()
    with ThreadPoolExecutor(min(_MOST_THREADS, 2 * machine.cores())) as threads:
        return list(threads.map(partial(_hash_image, chunk.hashes_folder), chunk.paths))


def _hash_image(hashes_folder: Path, path: Path) -> Hashed:
    try:
        location = locate(path, hashes_folder)
        if location.size > formats.MAX_FILE_BYTES:  # It is still told from other files, and then rejected by name.
            return files.retried(partial(_hash_in_pieces, location), path), (0, 0)
        with memory.for_files.admit(location.size):
            content = location.read() if location.size else b""
            return hashlib.sha256(content).digest()[:_BYTES], formats.measure(content)
    except (FileNotFoundError, PermissionError) as error:
        return error


def _hash_in_pieces(location: Location) -> bytes:
    sha256 = hashlib.sha256()
    with location.file.open("rb") as file:
        file.seek(location.offset)
        for start in range(0, location.size, _PIECE_BYTES):
            sha256.update(file.read(min(_PIECE_BYTES, location.size - start)))
    return sha256.digest()[:_BYTES]


def _convert_format_1(folder: Path, listing: Listing, keys: np.ndarray) -> None:
    """Format 1 has no ctimes. Its hashes are trusted by size and mtime, and stored under today's ctimes."""
    path = folder.with_suffix(".json")
    if index := _Format1Index.read_if_intact(path):
        store = _Store(folder, keys, doubted=())
        for row, (name, size, times, *_) in enumerate(listing.entries):
            if (old := index.files.get(name)) and (old[0], old[1] % 2**64) == (size, TIMES.unpack(times)[0]):
                store.add(row, bytes.fromhex(old[2]), old[3:])
        store.save()
    path.unlink(missing_ok=True)


def _key(path: str, size: int, times: bytes) -> bytes:
    return xxhash.xxh3_128_digest(b"%b\0%d\0%b" % (os.fsencode(path), size, times))


def _stacked(keys: Iterable[bytes]) -> np.ndarray:
    """uint8 [keys, 16]"""
    return np.fromiter(keys, f"S{_BYTES}").view(np.uint8).reshape(-1, _BYTES)
