"""What every kind of source returns: its image files, and their labels."""

import json
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

_MOST_NAMED = 3


def some_of(names: Sequence[str]) -> str:
    """Name the first few things in a message, and count the rest."""
    first = ", ".join(names[:_MOST_NAMED])
    return f"{first} and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else first


class Entry(NamedTuple):
    """One path of an image. Labels are in the form that `labels.normalise` gives."""

    path: str  # Relative to the listing's root.
    size: int
    times: bytes  # As `walk.times_of` packs them.
    labels: tuple[str, ...] | None  # None marks an unlabelled image, which is never drawn as a negative.
    negative_for: tuple[str, ...] = ()  # Labels for which the source names the image as a negative.
    post: str | None = None  # The id of the booru post, made unique across sources.
    parent: str | None = None  # The parent post's id. Linked posts form one group, even if the parent has no image.
    unknown: tuple[str, ...] = ()  # Labels for which the image is neither a positive nor a possible negative.
    # Labels that the source answers with an explicit yes or no, as a table's 1 and 0 or a score do. One that is not
    # among `labels` or `unknown` is surely absent. Unlike `negative_for`, this does not choose the image as a negative.
    # Images with the same answered labels share one tuple.
    answered: tuple[str, ...] = ()

    def saying(self, said: "Parsed") -> "Entry":
        """Return the entry with what its sidecars or rows say. A no alone makes it labelled, but emptiness does not."""
        labels = said.labels if said.labels or said.answered else None
        return self._replace(labels=labels, unknown=said.unknown, answered=_shared(said.answered))


@lru_cache(maxsize=1024)
def _shared(labels: tuple[str, ...]) -> tuple[str, ...]:
    return labels


class Parsed(NamedTuple):
    """What one caption or row says."""

    labels: tuple[str, ...]
    unknown: tuple[str, ...] = ()  # Labels, and `Unclear` texts in which the net will look for tags.
    answered: tuple[str, ...] = ()  # As in `Entry`.

    @classmethod
    def union(cls, parts: Sequence["Parsed"]) -> "Parsed":
        if len(parts) == 1:
            return parts[0]
        return cls(*(tuple(dict.fromkeys(name for part in parts for name in part[field])) for field in range(3)))


class Style(NamedTuple):
    """How lists are split: a source's `style` and `separator`."""

    name: str  # "auto" if all lists came as items, which need no style.
    separators: tuple[str, ...] = ()

    def settings(self) -> dict[str, str | list[str]]:
        both: dict[str, str | list[str]] = {"style": self.name, "separator": list(self.separators)}
        return {key: value for key, value in both.items() if value not in ("auto", [])}

    def __str__(self) -> str:
        separator = f"separator: {json.dumps(self.separators, ensure_ascii=False)}"
        return ", ".join(separator if key == "separator" else f"style: {self.name}" for key in self.settings())


class Example(NamedTuple):
    """How one list of labels was split, for the user to check."""

    where: str  # A caption's path, or a table's line.
    text: str
    labels: tuple[str, ...]
    style: str = ""  # As the source's settings.


class Skipped(Counter[str]):
    """Counts the files and rows that were skipped by reason, such as "videos", and can name each of them."""

    def __init__(self) -> None:
        super().__init__()
        self._names: dict[str, list[str]] = {}
        self._on_demand: dict[str, Callable[[], Iterable[str]]] = {}

    def add(self, reason: str, *names: str) -> None:
        """Record files by their paths relative to the listing's root."""
        if names:
            self[reason] += len(names)
            self._names.setdefault(reason, []).extend(names)

    def add_on_demand(self, reason: str, count: int, names: Callable[[], Iterable[str]]) -> None:
        """Record things that are too many to keep, such as a table's rows. `names` finds them again."""
        if count:
            self[reason] = count
            self._on_demand[reason] = names

    def mention(self, reason: str, names: Sequence[str]) -> None:
        """Record images that stay in the listing, and so do not count, but that the user may look for."""
        self._on_demand[reason] = lambda: names

    def discard(self, reason: str, used: Collection[str]) -> None:
        """Take back the files that turned out to be of use, such as captions. `used` should be a set or a dict."""
        names = self._names.pop(reason, [])
        del self[reason]
        self.add(reason, *(name for name in names if name not in used))

    def named(self) -> Iterator[tuple[str, str]]:
        """Yield the reason and the name of everything that was skipped. This may read a table again."""
        for reason in dict.fromkeys([*self, *self._on_demand]):
            yield from ((reason, name) for name in self.names(reason))

    def names(self, reason: str) -> Iterable[str]:
        return self._on_demand[reason]() if reason in self._on_demand else self._names.get(reason, ())


@dataclass
class Listing:
    """The images of one source, with what was skipped and warnings for the user."""

    root: Path
    kind: str = ""  # Of its source.
    # Whether a labelled image that lacks a label may be drawn as a negative for it. False for `folders`.
    exhaustive: bool = True
    complete: bool = False  # Whether such an image surely lacks it.
    entries: list[Entry] = field(default_factory=list)
    skipped: Skipped = field(default_factory=Skipped)
    warnings: list[str] = field(default_factory=list)
    # Both have an item for each kind of list, such as caption files. A source whose labels are folder names has none.
    examples: list[Example] = field(default_factory=list)
    styles: dict[str, Style] = field(default_factory=dict)
