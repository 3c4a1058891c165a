"""The one way in for a source whose labels are text: it adds its lists, and then asks for each image's labels."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from jtp_dist.sources.base import TextSource
from jtp_dist.sources.listing import Example, Listing, Parsed
from jtp_dist.sources.nested import Written
from jtp_dist.sources.text.lists import ListParser


class LabelReader:
    """Splits a source's lists, and records in its listing how that went. A label in `named` is never taken apart."""

    def __init__(self, listing: Listing, source: TextSource, named: Sequence[str]) -> None:
        self._listing = listing
        self._source = source
        self._named = named
        self._kinds: list[tuple[Mapping[Any, Written], ListParser]] = []
        self._only_sentences: list[Hashable] = []

    def add(self, lists: Mapping[Any, Written], usual_style: str | None) -> None:
        """Add the lists that one tool wrote, each under its place: a caption's path, or a table's row."""
        parser = ListParser.detect(lists, self._source.style, self._source.separator, self._named, usual_style)
        self._kinds.append((lists, parser))
        self._listing.separators = tuple(dict.fromkeys(self._listing.separators + parser.separators))

    def labels(self, *places: Hashable) -> Parsed:
        """Return the union of the lists at `places`. A place without a list gives nothing."""
        found = [
            (at, lists[at], parser.parse(lists[at])) for at in places for lists, parser in self._kinds if at in lists
        ]
        if not found:
            return Parsed(())
        place, written, parsed = found[0]
        shown = parsed.labels
        if len(found) > 1:
            labels = tuple(dict.fromkeys(label for *_, each in found for label in each.labels))
            parsed = Parsed(labels, tuple(label for *_, each in found for label in each.unknown if label not in labels))
        example = self._listing.example
        if not parsed.labels:
            if isinstance(written, str) and " " in written.strip(" ,"):
                self._only_sentences.append(place)
        elif example is None or len(example.labels) < 2 <= len(shown):  # A list of one shows no splitting.
            text = written if isinstance(written, str) else str(list(written))
            self._listing.example = Example(str(place), text, shown)
        return parsed

    def finish(self, where: object) -> None:
        """Add the warnings to the listing. `where` is the folder or the table that holds the lists."""
        warnings = self._listing.warnings
        warnings += [f"{where}: {warning}" for _, parser in self._kinds for warning in parser.warnings]
        if places := self._only_sentences:
            warnings.append(
                f"{self._listing.root}: {len(places):,} caption(s) hold only sentences, such as {places[0]}, so their "
                'images are unlabelled. To take each word for a label, set "style" on the source to "spaces".'
            )
