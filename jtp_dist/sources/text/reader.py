"""The one way in for a source whose labels are text: it adds its lists, and then asks for each image's labels."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from jtp_dist.sources.base import TextSource
from jtp_dist.sources.labels import normalise
from jtp_dist.sources.listing import Example, Listing, Parsed, Style
from jtp_dist.sources.nested import ASIDE, BY_CATEGORY, Written
from jtp_dist.sources.text.pieces import Sentence, Unclear
from jtp_dist.sources.text.splitter import Splitter
from jtp_dist.sources.text.styles import guess

_LONGEST_QUOTE = 200  # Characters.
# The boorus put spaces between labels, and Hydrus line ends.
_USUAL_STYLES = {"tag_string": "spaces", BY_CATEGORY: "spaces", ".tags.txt": "lines"}
_WORDS_AS_LABELS = 'To take each word for a label, set "style" on the source to "spaces".'


class LabelReader:
    """Splits a source's lists, and records in its listing how that went. A label in `named` is never taken apart."""

    def __init__(self, listing: Listing, source: TextSource, named: Sequence[str]) -> None:
        self._listing = listing
        self._source = source
        self._named = named
        self._kinds: dict[str, tuple[Mapping[Any, Written], Splitter]] = {}
        self._asides: Mapping[Any, Written] = {}
        self._examples: dict[str, Example] = {}
        self._doubts: list[str] = []
        self._without_labels: list[Hashable] = []

    def add(self, lists: Mapping[Any, Written], kind: str) -> None:
        """Add the lists that one tool wrote, each under its place: a caption's path, or a table's row.

        `kind` names these lists among the source's others, such as by their column. The guess is kept under it.
        """
        if kind == ASIDE:
            self._asides = lists
            return
        style = self._source.given_style or self._guess(lists, kind)
        if style:
            self._listing.styles[kind] = style
        self._kinds[kind] = lists, Splitter(style or Style("commas"), self._named)

    def _guess(self, lists: Mapping[Any, Written], kind: str) -> Style | None:
        """Return the style that was kept, or else today's guess. That only advises once there is a kept one."""
        today, doubtful = guess(lists.values(), _USUAL_STYLES.get(kind), self._named)
        kept = self._source.kept_style(kind)
        if not today:
            return kept
        style = today if not kept else kept if kept.name != "auto" else kept._replace(name=today.name)
        if doubtful and style.name == today.name:
            self._doubts.append(
                f'"{doubtful[:_LONGEST_QUOTE]}" is read as several labels. Set "style" on the source: '
                '"spaces" if that is right, or "commas" if it is one label.'
            )
        elif today.name not in (style.name, "auto") or not set(today.separators) <= set(style.separators):
            self._doubts.append(
                f"its lists are split as they were at first, by `{style}`, but they now look different. "
                f"If they have changed, write `{today}` into the source, and otherwise `{style}`."
            )
        return style

    def labels(self, *places: Hashable) -> Parsed:
        """Return the union of the lists at `places`. A place without a list gives nothing."""
        parsed = Parsed.union(
            [self._split(kind, at) for at in places for kind, (lists, _) in self._kinds.items() if at in lists]
        )
        if not (parsed.labels or parsed.answered) and any(isinstance(text, Unclear) for text in parsed.unknown):
            self._without_labels.append(places[0])
        if asides := [text for at in places for text in self._asides.get(at, ())]:
            return parsed._replace(unknown=(*parsed.unknown, *(_beyond(text, parsed.labels) for text in asides)))
        return parsed

    def _split(self, kind: str, place: Hashable) -> Parsed:
        lists, splitter = self._kinds[kind]
        written = lists[place]
        parsed = splitter.split(written)
        example = self._examples.get(kind)
        # A list of one shows no splitting.
        if parsed.labels and (example is None or len(example.labels) < 2 <= len(parsed.labels)):
            text = written if isinstance(written, str) else str(list(written))
            self._examples[kind] = Example(str(place), text, parsed.labels, str(self._listing.styles.get(kind, "")))
        return parsed

    def finish(self, where: object) -> None:
        """Add the examples and the warnings to the listing. `where` is the folder or the table that holds the lists."""
        self._listing.examples += self._examples.values()
        self._listing.warnings += [f"{where}: {doubt}" for doubt in self._doubts]
        if places := self._without_labels:
            cure = "Add lists like the others." if self._examples else _WORDS_AS_LABELS
            self._listing.warnings.append(
                f"{where}: {len(places):,} caption(s) hold only sentences, such as {places[0]}, or lists in another "
                f"style, so their images are unlabelled. {cure}"
            )


def _beyond(text: str, labels: Sequence[str]) -> Sentence:
    """Return what a text says beyond an image's labels. A caption often just repeats them."""
    mark = " " if "_" in text and "," not in text else ","
    return Sentence(mark.join(piece for piece in text.split(mark) if normalise(piece) not in labels))
