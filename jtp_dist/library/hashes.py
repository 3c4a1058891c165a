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


class HashedFile(NamedTuple):
    size: int
    mtime_ns: int
    hash: str
    height: int
    width: int


class Chunk(NamedTuple):
    """Files that one rank hashes together. They are neighbours, so they share folders and tars."""

    hashes_folder: Path
    paths: list[Path]


Hashed = tuple[bytes, tuple[int, int]] | OSError  # A file's hash and shape, or why it cannot be read.
ShareOut = Callable[[Iterable[Chunk]], Iterator[Hashed]]  # Maps `hash_chunk` over chunks in order, on all ranks.


class _Format1Index(Document):
    files: dict[str, HashedFile]  # By path within one source.


class RehashMarker(Document):
    """Records that a file no longer matched this hash during extraction, so the next plan hashes the file again."""


def hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).digest()[:_BYTES].hex()


def hash_file(path: Path) -> str:
    def read() -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()[:_BYTES].hex()

    return files.retried(read, path)


class Hashes:
    """A workspace's stored hashes. A file's key covers its path, size, mtime and ctime, so a change makes a new key.

    Each source has a folder of array files. Hashing adds files to it as it goes, and `identify` merges them into one.
    """

    def __init__(self, folder: Path, share_out: ShareOut | None = None) -> None:
        self._folder = folder
        self._share_out = share_out
        self._rehash_markers = {Path(name).stem: folder / "doubts" / name for name in files.names_in(folder / "doubts")}

    def mark_for_rehash(self, image: str) -> None:
        RehashMarker().write(self._folder / "doubts" / f"{image}.json")

    def clear_rehash_markers(self) -> None:
        for path in self._rehash_markers.values():
            path.unlink(missing_ok=True)

    def identify(self, listing: Listing, kind: str) -> HashedFiles:
        """Return the hash and shape of each entry, reading only new and changed files.

        For a file that has vanished or may not be read, a warning is added to the listing.
        """
        store = self._folder / digest(kind, listing.root)
        keys = _rows(_key(*entry[:3]) for entry in listing.entries)
        _convert_format_1(store, listing, keys)
        search = _Search(store, keys, self._rehash_markers)
        new = search.unknown()
        paths = [listing.entries[entry].path for entry in new]
        faults = _hash_into(store, listing.root, paths, keys[new], self._share_out)
        listing.skipped.add("files that could not be read", *faults)
        listing.warnings += [f"{listing.root / path} is left out: {fault}" for path, fault in faults.items()]
        search.load()
        search.merge()
        return search.hashed

    def remembered(self, kind: str, root: Path, paths: Iterable[str]) -> HashedFiles:
        """Return the stored hashes that still hold for these paths within a source. Nothing is hashed or written."""

        def key(path: str) -> bytes:
            try:
                location = locate(root / path, self._folder)
            except OSError:
                return bytes(_BYTES)
            return _key(path, location.size, location.times)

        return _Search(self._folder / digest(kind, root), _rows(map(key, paths)), self._rehash_markers).hashed


class _Search:
    """Looks keys up in a source's store, to which other processes may add. Stored `doubted` hashes do not count."""

    def __init__(self, store: Path, keys: np.ndarray, doubted: Collection[str]) -> None:
        self._store = store
        self._keys = keys
        self._loaded: dict[str, int] = {}  # The number of rows in each file.
        self.hashed = HashedFiles(np.zeros_like(keys), np.zeros((len(keys), 2), np.int32), np.zeros(len(keys), bool))
        self.load()
        if doubted:
            images = _rows(bytes.fromhex(image) for image in doubted if re.fullmatch("[0-9a-f]{32}", image))
            self.hashed.found[HashSearch(images).numbers(self.hashed.hashes) >= 0] = False

    def unknown(self) -> np.ndarray:
        return np.flatnonzero(~self.hashed.found)

    def load(self) -> None:
        """Take in the files that are new in the store. Of two rows with one key, the later counts."""
        parts = []
        for name in reversed(files.names_in(self._store)):
            if name not in self._loaded and name.endswith(_SUFFIX):
                part = arrays.read_if_intact(self._store / name, _FORMAT)
                self._loaded[name] = len(part["keys"]) if part else 0
                if part and len(part["keys"]):
                    parts.append(part)
        if not parts:
            return
        keys, hashes, shapes = (np.concatenate([part[name] for part in parts]) for name in ("keys", "hashes", "shapes"))
        rows = HashSearch(keys).numbers(self._keys)
        matches = rows >= 0
        self.hashed.hashes[matches] = hashes[rows[matches]]
        self.hashed.shapes[matches] = shapes[rows[matches]]
        self.hashed.found[matches] = True

    def merge(self) -> None:
        """Replace the loaded files with one that holds just the rows that were found."""
        found = self.hashed.found
        if list(self._loaded.values()) != [found.sum()]:
            _save(self._store, self._keys[found], self.hashed.hashes[found], self.hashed.shapes[found])
            for name in self._loaded:
                (self._store / name).unlink(missing_ok=True)


def hash_chunk(chunk: Chunk) -> list[Hashed]:
    stop.check()
    with ThreadPoolExecutor(min(_MOST_THREADS, 2 * machine.cores())) as threads:
        return list(threads.map(partial(_hash_picture, chunk.hashes_folder), chunk.paths))


def _hash_into(
    store: Path, root: Path, paths: Sequence[str], keys: np.ndarray, share_out: ShareOut | None
) -> dict[str, str | None]:
    """Hash files and add them to a source's store. Returns why a file cannot be read, by path."""
    faults = {}
    unsaved: list[tuple[int, bytes, tuple[int, int]]] = []

    def save() -> None:
        if unsaved:
            numbers, hashes, shapes = zip(*unsaved, strict=True)
            unsaved.clear()
            _save(store, keys[list(numbers)], _rows(hashes), np.array(shapes, np.int32))

    progress.expect(_HASHED, len(paths))
    starts = range(0, len(paths), _CHUNK)
    chunks = (Chunk(store.parent, [root / path for path in paths[start : start + _CHUNK]]) for start in starts)
    results = share_out(chunks) if share_out else chain.from_iterable(map(hash_chunk, chunks))
    saved_at = time.monotonic()
    try:
        for number, found in enumerate(results):
            if isinstance(found, OSError):
                faults[paths[number]] = found.strerror
            else:
                unsaved.append((number, *found))
            progress.advance(_HASHED)
            if time.monotonic() - saved_at >= SAVE_SECONDS:
                save()
                saved_at = time.monotonic()
    finally:  # Save after a signal too, because hashing a library can take hours.
        save()
    return faults


def _hash_picture(hashes_folder: Path, path: Path) -> Hashed:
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


def _save(store: Path, keys: np.ndarray, hashes: np.ndarray, shapes: np.ndarray) -> None:
    # Later files sort last, and so win when a doubted file has been hashed again.
    name = f"{time.time_ns():020d}-{uuid.uuid4().hex[:8]}{_SUFFIX}"
    arrays.write(store / name, _FORMAT, {"keys": keys, "hashes": hashes, "shapes": shapes})


def _convert_format_1(store: Path, listing: Listing, keys: np.ndarray) -> None:
    """Format 1 has no ctimes. Its hashes are trusted as before, by size and mtime, and stored under today's ctimes."""
    path = store.with_suffix(".json")
    if index := _Format1Index.read_if_intact(path):
        kept = {
            number: old
            for number, (name, size, times) in enumerate(entry[:3] for entry in listing.entries)
            if (old := index.files.get(name)) and (old.size, old.mtime_ns % 2**64) == (size, TIMES.unpack(times)[0])
        }
        shapes = np.array([(old.height, old.width) for old in kept.values()], np.int32).reshape(-1, 2)
        _save(store, keys[list(kept)], _rows(bytes.fromhex(old.hash) for old in kept.values()), shapes)
    path.unlink(missing_ok=True)


def _key(path: str, size: int, times: bytes) -> bytes:
    return xxhash.xxh3_128_digest(b"%b\0%d\0%b" % (os.fsencode(path), size, times))


def _rows(values: Iterable[bytes]) -> np.ndarray:
    """Stack hashes or keys as uint8 [values, 16]."""
    return np.fromiter(values, f"S{_BYTES}").view(np.uint8).reshape(-1, _BYTES)
