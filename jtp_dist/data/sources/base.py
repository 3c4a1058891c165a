"""What a kind of source provides: its manifest keys, its reader, and the way `init` recognises it."""

import codecs
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, ClassVar

from pydantic import AfterValidator

from jtp_dist.data.listing import Listing
from jtp_dist.data.walk import Folder
from jtp_dist.manifest.base import Settings


def _codec_name(name: str) -> str:
    try:
        "a".encode(name)  # Unlike codecs.lookup, this also refuses codecs such as "zip".
    except (LookupError, ValueError):
        raise ValueError(f'"{name}" is not a known encoding; write for example gbk, cp1251 or shift_jis') from None
    return codecs.lookup(name).name.removesuffix("-sig")


Encoding = Annotated[str, AfterValidator(_codec_name)]
Recognised = list[tuple["Source", Listing]]


@dataclass
class Survey:
    """The folder that `init` was given, and every folder below it."""

    root: Path
    folders: list[Folder]
    images: int
    notes: list[str] = field(default_factory=list)  # These become comments in the manifest.


class Source(Settings):
    """One entry of a manifest's `sources`. A subclass's fields are the entry's keys."""

    recognition_order: ClassVar[int] = 0  # `init` asks the kinds in ascending order, and takes the first answer.

    kind: str

    @abstractmethod
    def root(self, demo_folder: Path) -> Path:
        """Return the folder that image paths are relative to. `demo_folder` is the workspace's place for drawn ones."""

    @abstractmethod
    def read(self, root: Path, tag_names: Sequence[str]) -> Listing:
        """List the images under `root` with their labels, without opening any image."""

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
