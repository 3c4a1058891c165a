"""What every kind of source returns: its image files, and their labels."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple


class Entry(NamedTuple):
    """One path of an image. Labels are in the form that `labels.normalise` gives."""

    path: str  # Relative to the listing's root.
    size: int
    mtime_ns: int
    labels: tuple[str, ...] | None  # None marks an unlabelled image, which is never drawn as a negative.
    negative_for: tuple[str, ...] = ()  # Labels for which the source names the image as a negative.
    post: str | None = None  # The id of the booru post, made unique across sources.
    parent: str | None = None  # The parent post's id. Linked posts form one group, even if the parent has no image.


@dataclass
class Listing:
    """The images of one source, with counts of what was skipped and warnings for the user."""

    root: Path
    # Whether a labelled image that lacks a label may be drawn as a negative for it. False for `folders`.
    exhaustive: bool = True
    entries: list[Entry] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)  # By reason, such as "system files" or "videos".
    warnings: list[str] = field(default_factory=list)
