"""What a kind of source provides: its manifest keys, its reader, and the way `init` recognises it."""

import codecs
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator

from jtp_dist.errors import InputError
from jtp_dist.sources.listing import Entry, Listing, Skipped, Style
from jtp_dist.sources.masks import without_masks
from jtp_dist.sources.walk import Folder, walk
from jtp_dist.storage.documents import Settings


def _codec_name(name: str) -> str:
    try:
        "a".encode(name)  # Unlike codecs.lookup, this also refuses codecs such as "zip".
    except (LookupError, ValueError):
        raise ValueError(f'"{name}" is not a known encoding; write for example gbk, cp1251 or shift_jis') from None
    return codecs.lookup(name).name.removesuffix("-sig")


def _separators(value: Any) -> Any:
    separators = [value] if isinstance(value, str) else value
    if isinstance(separators, list | tuple) and "" in separators:
        raise ValueError('a separator is empty; put it in quotes, as in separator: "|"')
    return separators


Encoding = Annotated[str, AfterValidator(_codec_name)]
Separators = Annotated[tuple[str, ...], BeforeValidator(_separators)]
Recognised = list[tuple["Source", Listing]]


@dataclass
class Survey:
    """The folder that `init` was given, and every folder below it."""

    root: Path
    folders: list[Folder]
    images: int
    kind: str | None = None  # The kind of source that the user asked for.
    owned: Mapping[str, bytes | None] = field(default_factory=dict)  # The captions that hold our tags, without them.
    notes: list[str] = field(default_factory=list)  # These become comments in the manifest.
    used: set[Path] = field(default_factory=set)  # The tables that are read, or that a note explains.
    # Why files that describe the images could not be read. With these, folder names are no safe guess.
    unread: list[str] = field(default_factory=list)


class Source(Settings):
    """One entry of a manifest's `sources`. A subclass's fields are the entry's keys."""

    recognition_order: ClassVar[int] = 0  # `init` asks the kinds in ascending order, and takes the first answer.

    kind: str
    complete: bool = False  # Whether an absent label is a no, so that no allowance is made for missing ones.

    @abstractmethod
    def root(self, demo_folder: Path) -> Path:
        """Return the folder that image paths are relative to. `demo_folder` is the workspace's place for drawn ones."""

    @abstractmethod
    def read(self, root: Path, tag_names: Sequence[str], hashes_folder: Path | None = None) -> Listing:
        """List the images under `root` with their labels, without decoding any image.

        `hashes_folder` is the workspace's, for a kind that keeps an index of its files.
        """

    def protected_folder(self) -> Path | None:
        """Return the user's folder of images, inside which no workspace or cache may lie."""
        return None

    @classmethod
    def recognise(cls, survey: Survey) -> Recognised:
        """Return the sources of this kind that the surveyed folder holds, each with its listing."""
        return []


class PathSource(Source):
    """A source with a `path`, which is the folder of its images unless a subclass says otherwise."""

    path: Path

    def root(self, demo_folder: Path) -> Path:
        return self.path

    def protected_folder(self) -> Path | None:
        return self.path

    @classmethod
    def at(cls, path: Path) -> Recognised:
        """Read the folder `path` with default settings, as an answer of `recognise`."""
        source = cls.model_validate({"path": path})
        return [(source, source.read(path, ()))]


class TextSource(PathSource):
    """A source whose labels are written as text."""

    style: Literal["auto", "commas", "spaces", "lines"] = "auto"
    separator: Separators = ()
    encoding: Encoding | None = None  # The encoding of the files that are not UTF-8. None detects it.

    _kept: Mapping[str, Style] = {}

    @property
    def given_style(self) -> Style | None:
        """The style that the manifest sets. With only a separator, nothing else divides a line."""
        if self.style == "auto" and not self.separator:
            return None
        return Style("lines" if self.style == "auto" else self.style, self.separator)

    def keeping(self, styles: Mapping[str, Style]) -> Self:
        """Return this source with the earlier guesses of its style, by the kind of list."""
        source = self.model_copy()
        source._kept = styles
        return source

    def kept_style(self, kind: str) -> Style | None:
        return self._kept.get(kind)


def folders_with_images(root: Path, tag_names: Sequence[str]) -> tuple[list[Folder], Skipped]:
    """Walk `root`, and leave out masks. Finding no image is an error, as the disk may be unmounted."""
    folders, skipped = walk(root, tag_names)
    return with_images(root, folders, tag_names, skipped), skipped


def with_images(root: Path, folders: Sequence[Folder], tag_names: Sequence[str], skipped: Skipped) -> list[Folder]:
    if not any(folder.images for folder in folders):
        raise InputError(f"{root} holds no images. Check the path; its disk may be unmounted.")
    return without_masks(folders, tag_names, skipped)


def unlabelled(root: Path, folders: Sequence[Folder], skipped: Skipped) -> Listing:
    """List the images of `folders`, for a reader to fill in their labels."""
    entries = [
        Entry(folder.prefix + name, size, times, None) for folder in folders for name, size, times in folder.images
    ]
    return Listing(root, entries=entries, skipped=skipped)


def is_many(count: int, total: int) -> bool:
    """Whether so many rows or images lack their counterpart that the user should hear of it."""
    return count > 1 and count >= 0.1 * total
