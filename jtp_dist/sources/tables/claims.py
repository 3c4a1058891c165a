"""Decide which images each of a table's rows describes. A path or an md5 is certain, and the rest are guesses."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jtp_dist.sources.listing import Listing
from jtp_dist.sources.tables.lookup import MD5, Lookup
from jtp_dist.sources.tables.md5s import Md5s
from jtp_dist.storage import spreadsheet

# With this share of the images that rows find named by md5, a number in another name is likely no post's id.
_NAMED_BY_MD5 = 0.1
_DIGITS_OF_AN_ID = 3


class Guess(NamedTuple):
    """Images that a row may describe. The other rows decide."""

    renamed: Sequence[int]  # The row's path, with another suffix.
    numbered: Sequence[int]  # The name is the row's id.
    within: Sequence[int]  # The name holds the row's id.
    id: str
    md5: str | None


class Claims:
    """Matches rows with a listing's entries. Images are indices into those."""

    def __init__(self, listing: Listing, md5s: Md5s) -> None:
        self._listing = listing
        self._md5s = md5s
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
            renamed = lookup.by_path_with_another_suffix(path)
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
        return images, Guess(renamed, numbered, within, number, md5 if md5 and MD5.fullmatch(md5) else None)

    def settle(self, rows: Sequence[tuple[Sequence[int], Guess | None]]) -> list[Sequence[int]]:
        """Return each row's images, given what `find` returned for all rows."""
        guesses = [guess for _, guess in rows if guess]
        if not guesses:
            return [images for images, _ in rows]
        certain = {index for images, _ in rows for index in images}
        numbered = {index for guess in guesses for index in guess.numbered} - certain
        within = {index for guess in guesses for index in guess.within} - certain
        by_md5 = sum(map(self.lookup.has_md5_in_name, certain))
        checks_md5 = by_md5 >= _NAMED_BY_MD5 * (by_md5 + len(numbered) + len(within))
        is_usual = 2 * len(within) >= len(self._listing.entries)

        def accepted(images: Sequence[int], guess: Guess) -> Sequence[int]:
            found = [*images, *(index for index in guess.renamed if index not in certain and not images)]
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
        found = self._md5s.of(index)
        if found not in (md5, None):
            self.with_another_md5.append(index)
        return found != md5
