"""Identify images by the hash of their bytes. Hashes are stored, so that an unchanged file is not read again."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from jtp_dist.data.images import decoder
from jtp_dist.data.listing import Entry, Listing
from jtp_dist.runtime import machine, progress, stop
from jtp_dist.storage import files
from jtp_dist.storage.documents import Document, digest

_DIGITS = 32
_CHUNK = 256


class HashedFile(NamedTuple):
    """An image's hash and upright size, which stay valid while the file keeps its size and modification time."""

    size: int
    mtime_ns: int
    hash: str
    height: int
    width: int


class HashIndex(Document):
    files: dict[str, HashedFile]  # By path within one source.


class RehashMarker(Document):
    """Records that a file no longer matched this hash during extraction, so the next plan hashes the file again."""


def hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:_DIGITS]


def hash_file(path: Path) -> str:
    def read() -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:_DIGITS]

    return files.retried(read, path)


class Hashes:
    """A workspace's stored hashes, with one index for each source."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._rehash_markers = {Path(name).stem: folder / "doubts" / name for name in files.names_in(folder / "doubts")}

    def mark_for_rehash(self, image: str) -> None:
        RehashMarker().write(self._folder / "doubts" / f"{image}.json")

    def clear_rehash_markers(self) -> None:
        for path in self._rehash_markers.values():
            path.unlink(missing_ok=True)

    def of(self, listing: Listing, kind: str) -> dict[str, HashedFile]:
        """Return a listing's hashed files by path, reading only new and changed ones.

        A file that has vanished or may not be read is left out, and a warning is added to the listing.
        """
        path = self._folder / f"{digest(kind, listing.root)}.json"
        stored = HashIndex.read_if_intact(path)
        before = stored.files if stored else {}
        known = {}
        new = []
        for entry in listing.entries:
            old = before.get(entry.path)
            if (
                old
                and (old.size, old.mtime_ns) == (entry.size, entry.mtime_ns)
                and old.hash not in self._rehash_markers
            ):
                known[entry.path] = old
            else:
                new.append(entry)
        progress.expect("files hashed", len(new))
        try:
            with ThreadPoolExecutor(min(32, 2 * machine.cores())) as threads:
                for start in range(0, len(new), _CHUNK):
                    stop.check()
                    chunk = new[start : start + _CHUNK]
                    for entry, found in zip(chunk, threads.map(lambda e: _hash_entry(listing, e), chunk), strict=True):
                        if isinstance(found, HashedFile):
                            known[entry.path] = found
                        else:
                            listing.warnings.append(f"{listing.root / entry.path} is left out: {found.strerror}")
                    progress.advance("files hashed", len(chunk))
        finally:  # Save after a signal too, because hashing a library can take hours.
            if known != before:
                HashIndex.model_construct(files=known).write(path)
        return known


def _hash_entry(listing: Listing, entry: Entry) -> HashedFile | OSError:
    path = listing.root / entry.path
    try:
        return HashedFile(entry.size, entry.mtime_ns, hash_file(path), *decoder.measure(path))
    except (FileNotFoundError, PermissionError) as error:
        return error
