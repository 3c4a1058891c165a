"""The md5s of a listing's files, remembered so that an unchanged file is read only once."""

import hashlib
from collections.abc import Callable
from pathlib import Path

from jtp_dist.errors import InputError
from jtp_dist.runtime import stop
from jtp_dist.sources.listing import Listing
from jtp_dist.storage.documents import Document, digest


class StoredMd5s(Document):
    md5s: dict[str, str]  # By the digest of a file's path, size and times.


class Md5s:
    """`store` is the file that remembers them, if there is a workspace. `read` replaces the disk."""

    def __init__(self, listing: Listing, store: Path | None, read: Callable[[str], bytes] | None) -> None:
        self._listing = listing
        self._store = store
        self._read = read or (lambda path: (listing.root / path).read_bytes())
        stored = StoredMd5s.read_if_intact(store) if store else None
        self._stored = stored.md5s if stored else {}
        self._used: dict[str, str] = {}

    def of(self, index: int) -> str | None:
        """Return an entry's md5, or None if its file is gone or may not be read."""
        stop.check()
        path, size, times = self._listing.entries[index][:3]
        key = digest(path, size, times.hex())
        try:
            known = self._used.get(key) or self._stored.get(key)
            self._used[key] = known or hashlib.md5(self._read(path), usedforsecurity=False).hexdigest()
        except (FileNotFoundError, PermissionError):
            return None  # Hashing names the file, and leaves it out.
        except OSError as error:
            raise InputError(f"{self._listing.root / path} cannot be read: {error.strerror}. Check its disk.") from None
        return self._used[key]

    def save(self) -> None:
        """Remember the md5s that were asked for, and forget the rest."""
        if self._store and self._used != self._stored:
            StoredMd5s(md5s=self._used).write(self._store)
