"""What every kind of source gives: image files, and what it says of each."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple


class Entry(NamedTuple):
    """One path of an image. Labels are in the form that `labels.normalise` gives."""

    path: str  # Relative to the listing's root.
    size: int
    mtime_ns: int
    labels: tuple[str, ...] | None  # None: the source says nothing of this image, so it is never a negative.
    negative_for: tuple[str, ...] = ()  # Labels that the image is said not to have.
    post: str | None = None
    parent: str | None = None  # Posts linked by parents form one group, also through a post that has no image.


@dataclass
class Listing:
    root: Path
    # Whether a labelled image that lacks a label may be drawn as a negative for it. Not so in `folders`.
    exhaustive: bool = True
    entries: list[Entry] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)  # By reason, such as "system files" or "videos".
    warnings: list[str] = field(default_factory=list)
