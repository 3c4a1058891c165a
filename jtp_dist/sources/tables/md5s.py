"""The md5s of a listing's files, remembered so that an unchanged file is read only once."""

import hashlib
from pathlib import Path

from jtp_dist.errors import InputError
from jtp_dist.images.decoder import Rejected
from jtp_dist.runtime import stop
from jtp_dist.sources.listing import Listing
from jtp_dist.sources.reading import read_image
from jtp_dist.storage.documents import Document, digest


class StoredMd5s(Document):
    md5s: dict[str, str]  # By the digest of a file's path, size and times.


class Md5s:
    """The md5s that `table` needs. They are remembered in `hashes_folder`, if there is a workspace."""

    def __init__(self, listing: Listing, table: Path, hashes_folder: Path | None) -> None:
        self._listing = listing
        self._hashes_folder = hashes_folder
        self._store = hashes_folder / "md5s" / f"{digest(table, listing.root)}.json" if hashes_folder else None
        stored = StoredMd5s.read_if_intact(self._store) if self._store else None
        self._stored = stored.md5s if stored else {}
        self._used: dict[str, str] = {}

    def of(self, index: int) -> str | None:
        """Return an entry's md5, or None if its file is gone, empty, too large, or may not be read."""
        stop.check()
        path, size, times = self._listing.entries[index][:3]
        key = digest(path, size, times.hex())
        try:
            known = self._used.get(key) or self._stored.get(key)
            self._used[key] = known or self._md5(self._listing.root / path)
        except (FileNotFoundError, PermissionError, Rejected):
            return None  # Hashing or extraction names the file, and leaves it out.
        except OSError as error:
            raise InputError(f"{self._listing.root / path} cannot be read: {error.strerror}. Check its disk.") from None
        return self._used[key]

    def _md5(self, path: Path) -> str:
        return hashlib.md5(read_image(path, self._hashes_folder), usedforsecurity=False).hexdigest()

    def save(self) -> None:
        """Remember the md5s that were asked for, and forget the rest."""
        if self._store and self._used != self._stored:
            StoredMd5s(md5s=self._used).write(self._store)
