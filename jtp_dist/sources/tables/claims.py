"""Decide which images each of a table's rows describes. A path or an md5 is certain, and the rest are guesses."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jtp_dist.errors import InputError
from jtp_dist.images.decoder import Rejected
from jtp_dist.runtime import stop
from jtp_dist.sources.listing import Listing
from jtp_dist.sources.reading import read_image
from jtp_dist.sources.tables.lookup import MD5, Lookup
from jtp_dist.storage import spreadsheet
from jtp_dist.storage.documents import Document, digest

# With this share of the images that rows find named by md5, a number in another name is likely no post's id.
_NAMED_BY_MD5 = 0.1
_DIGITS_OF_AN_ID = 3


class Guess(NamedTuple):
    """Images that a row may describe. The other rows decide."""

    renamed: Sequence[int]  # The row's path, with another suffix or from another machine.
    numbered: Sequence[int]  # The name is the row's id.
    within: Sequence[int]  # The name holds the row's id.
    path: str
    id: str
    md5: str | None


class _StoredMd5s(Document):
    """The md5s that a table has needed, so that an unchanged file is read only once."""

    md5s: dict[str, str]  # By the digest of a file's path, size and times.


class Claims:
    """Matches rows with a listing's entries. Images are indices into those."""

    def __init__(self, listing: Listing, table: Path, hashes_folder: Path | None) -> None:
        self._listing = listing
        self._hashes_folder = hashes_folder
        self._md5s_file = hashes_folder / "md5s" / f"{digest(table, listing.root)}.json" if hashes_folder else None
        stored = _StoredMd5s.read_if_intact(self._md5s_file) if self._md5s_file else None
        self._stored_md5s = stored.md5s if stored else {}
        self._used_md5s: dict[str, str] = {}
        self.lookup = Lookup(listing.root, [entry.path for entry in listing.entries])
        self.with_another_md5: list[int] = []  # Images that have a row's id for a name, and another md5.

    def find(self, path: Any, md5: Any, number: Any) -> tuple[Sequence[int], Guess | None]:
        """Return the images that a row surely describes, and those that it may."""
        lookup = self.lookup
        images: Sequence[int] = ()
        renamed: Sequence[int] = ()
        if path:
            path = str(path)
            images = (
                lookup.by_path(path) or (path[0] == "'" and lookup.by_path(spreadsheet.unescape_formula(path))) or ()
            )
            if images:
                return images, None
            renamed = lookup.by_path_with_another_suffix(path) or lookup.by_address(path)
        if md5:
            md5 = str(md5).strip().lower()
            images = lookup.by_stem.get(md5, ())
            if md5 in lookup.by_inner_md5:
                images = (*images, *lookup.by_inner_md5[md5])
        number = "" if number is None else str(number).strip().lower().removesuffix(".0")
        numbered = lookup.by_stem.get(number, ()) if number else ()
        within = lookup.by_inner_id.get(number, ()) if number else ()
        if not (renamed or numbered or within):
            return images, None
        return images, Guess(renamed, numbered, within, path or "", number, md5 if md5 and MD5.fullmatch(md5) else None)

    def settle(self, rows: Sequence[tuple[Sequence[int], Guess | None]]) -> list[Sequence[int]]:
        """Return each row's images, given what `find` returned for all rows."""
        guesses = [guess for _, guess in rows if guess]
        if not guesses:
            return [images for images, _ in rows]
        certain = {index for images, _ in rows for index in images}
        numbered = {index for guess in guesses for index in guess.numbered} - certain
        within = {index for guess in guesses for index in guess.within} - certain
        # `train/1.png` and `test/1.png` on another machine cannot both be the `1.png` here.
        paths = Counter(index for index, _ in {(index, guess.path) for guess in guesses for index in guess.renamed})
        renamed = {index for index, count in paths.items() if count == 1} - certain
        by_md5 = sum(map(self.lookup.has_md5_in_name, certain))
        checks_md5 = by_md5 >= _NAMED_BY_MD5 * (by_md5 + len(numbered) + len(within))
        is_usual = 2 * len(within) >= len(self._listing.entries)

        def accepted(images: Sequence[int], guess: Guess) -> Sequence[int]:
            found = [*images, *(index for index in guess.renamed if index in renamed and not images)]
            for index in guess.numbered:
                if index in numbered and not (guess.md5 and checks_md5 and self._differs(index, guess.md5)):
                    found.append(index)
            # `page_2` and `IMG_0123` hold a number too, so it takes more for a longer name to count.
            is_likely = is_usual or (len(guess.id) >= _DIGITS_OF_AN_ID and not found)
            for index in (index for index in guess.within if index in within):
                if guess.md5 and (checks_md5 or not is_usual or self.lookup.has_md5_in_name(index)):
                    if not self._differs(index, guess.md5):
                        found.append(index)
                elif is_likely:
                    found.append(index)
            return found

        return [accepted(images, guess) if guess else images for images, guess in rows]

    def _differs(self, index: int, md5: str) -> bool:
        found = self._md5(index)
        if found not in (md5, None):
            self.with_another_md5.append(index)
        return found != md5

    def _md5(self, index: int) -> str | None:
        """Return an entry's md5, or None if its file is gone, empty, too large, or may not be read."""
        stop.check()
        path, size, times = self._listing.entries[index][:3]
        key = digest(path, size, times.hex())
        md5 = self._used_md5s.get(key) or self._stored_md5s.get(key)
        try:
            if md5 is None:
                content = read_image(self._listing.root / path, self._hashes_folder)
                md5 = hashlib.md5(content, usedforsecurity=False).hexdigest()
        except (FileNotFoundError, PermissionError, Rejected):
            return None  # Hashing or extraction names the file, and leaves it out.
        except OSError as error:
            raise InputError(f"{self._listing.root / path} cannot be read: {error.strerror}. Check its disk.") from None
        self._used_md5s[key] = md5
        return md5

    def save_md5s(self) -> None:
        """Remember the md5s that were asked for, if there is a workspace, and forget the rest."""
        if self._md5s_file and self._used_md5s != self._stored_md5s:
            _StoredMd5s(md5s=self._used_md5s).write(self._md5s_file)
