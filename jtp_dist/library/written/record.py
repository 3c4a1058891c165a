"""The record of written tags, which lies in a dot folder of the library, and its copy in the workspace.

A write stores each new caption as a draft beside the old one, then a journal of those changes, and then renames the
drafts. So after a kill, a change was made exactly if its draft is gone. `save` folds the journals into the record.
"""

import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

import xxhash

from jtp_dist.errors import Damaged, InputError
from jtp_dist.library.pixels import Pixels
from jtp_dist.sources.walk import CAPTION_DRAFT, RECORD_FOLDER
from jtp_dist.storage import files
from jtp_dist.storage.documents import Document, digest

D = TypeVar("D", bound=Document)
Reason = Literal["head", "answer", "implied"]


class WrittenTag(NamedTuple):
    release: int
    reason: Reason
    seen: bool = False  # Whether somebody has edited the caption since, and left the tag in it.


class WrittenCaption(NamedTuple):
    """What is ours in one caption. Labels are normalised."""

    image: str  # The image's hash.
    tags: dict[str, WrittenTag]
    removed: dict[str, WrittenTag]  # Tags that the owner took out again.
    checksum: str = ""  # Of the caption as we last saw it.
    owned: str | None = None  # Its bytes without `tags`, as Latin-1. None if it has no tags, or if we created it.
    separator: str = ""  # The one before our tags. Format 3 did not record it.
    mirrored: bool = False  # Whether it lies under --out, without its image.
    pixels: Pixels | None = None
    time: float = 0


class StoredRecord(Document):
    serial: int  # It grows with each change, so that an outdated record is noticed.
    captions: dict[str, WrittenCaption]  # By the path from the library's folder.


class _Journal(Document):
    captions: dict[str, WrittenCaption]


class _Whereabouts(Document):
    """Lies beside a copy, and says where its record was last seen."""

    root: Path


class _Format3Batch(Document):
    release: int
    mirrored: bool
    finished: bool
    # An image's hash, its caption's real path, the labels written, and those that the owner had given a copy.
    additions: list[tuple[str, str, str, str]]


def checksum(content: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(content)


def draft_of(caption: str) -> Path:
    folder, name = os.path.split(caption)
    return Path(folder, CAPTION_DRAFT + digest(name))


def lock_of(root: Path) -> Path:
    return root / RECORD_FOLDER / "lock"


@dataclass(eq=False)
class Record:
    """Its file is named after its ID, so that one library can be copied into another, and both records last."""

    root: Path
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    serial: int = 0
    captions: dict[str, WrittenCaption] = field(default_factory=dict)  # By real path.
    lost: bool = False  # Whether only the workspace's copy has this.

    @classmethod
    def all_in(cls, root: Path) -> Iterator["Record"]:
        for name in files.names_in(root / RECORD_FOLDER):
            if name.endswith(".json") and name.count(".") == 1:
                stored = _read(StoredRecord, root / RECORD_FOLDER / name)
                record = cls(root, name.removesuffix(".json"), stored.serial, _absolute(root, stored.captions))
                record._replay()
                yield record

    @property
    def file(self) -> Path:
        return self.root / RECORD_FOLDER / f"{self.id}.json"

    def journal(self, changes: Mapping[str, WrittenCaption]) -> None:
        """Announce changes whose drafts are on the disk."""
        self.serial += 1
        _Journal(captions=self._relative(changes)).write(self._journal_file(self.serial))

    def save(self, copies: Path) -> None:
        self.serial += 1
        self._stored().write(self.file)
        for journal in self.journals():
            journal.unlink()
        self.keep_copy(copies)

    def journals(self) -> list[Path]:
        return list(self.file.parent.glob(f"{self.id}.*.json"))

    def keep_copy(self, copies: Path) -> None:
        for name, document in (("record.json", self._stored()), ("root.json", _Whereabouts(root=self.root))):
            path = copies / self.id / name
            content = document.dumps()
            if not path.exists() or files.read_bytes(path) != content:
                files.write_bytes(path, content)

    def _stored(self) -> StoredRecord:
        return StoredRecord.model_construct(serial=self.serial, captions=self._relative(self.captions))

    def _relative(self, captions: Mapping[str, WrittenCaption]) -> dict[str, WrittenCaption]:
        return {os.path.relpath(path, self.root): written for path, written in captions.items()}

    def _journal_file(self, serial: int) -> Path:
        return self.file.with_name(f"{self.id}.{serial}.json")

    def _replay(self) -> None:
        while (journal := self._journal_file(self.serial + 1)).exists():
            self.serial += 1
            for path, after in _absolute(self.root, _read(_Journal, journal).captions).items():
                if draft_of(path).exists():
                    continue
                before = self.captions.get(path)
                if before and before.tags.keys() - after.tags.keys() and _may_be_unchanged(path, before):
                    after = before._replace(tags=before.tags | after.tags, checksum="")
                self.captions[path] = after


def _may_be_unchanged(caption: str, before: WrittenCaption) -> bool:
    """A draft is also gone if somebody has deleted it, or moved its folder. Withdrawn tags may then still stand."""
    with suppress(FileNotFoundError):
        return checksum(files.read_bytes(Path(caption))) == before.checksum
    return not Path(caption).parent.is_dir()


def read_copies(copies: Path) -> Iterator[Record]:
    """The workspace's copies, each as the lost record that it stands for."""
    for name in files.names_in(copies):
        if (copies / name).is_dir():
            stored = StoredRecord.read_if_intact(copies / name / "record.json")
            place = _Whereabouts.read_if_intact(copies / name / "root.json")
            if stored and place:
                yield Record(place.root, name, stored.serial, _absolute(place.root, stored.captions), lost=True)


def read_format_3(copies: Path) -> Record:
    """Format 3 kept batches in the workspace alone. A write takes their captions over into the library's record."""
    record = Record(copies)
    batches = [_read(_Format3Batch, copies / name) for name in files.names_in(copies) if name.endswith(".json")]
    for batch in sorted(batches, key=lambda batch: batch.release):
        for image, path, labels, in_copies in batch.additions:
            earlier = record.captions[path].tags if path in record.captions else {}
            ours = [label for label in labels.split() if label not in in_copies.split()]
            tags = earlier | dict.fromkeys(ours, WrittenTag(batch.release, "head"))
            record.captions[path] = WrittenCaption(image, tags, {}, mirrored=batch.mirrored)
    return record


def _absolute(root: Path, captions: Mapping[str, WrittenCaption]) -> dict[str, WrittenCaption]:
    return {os.path.normpath(os.path.join(root, path)): written for path, written in captions.items()}


def _read(kind: type[D], path: Path) -> D:
    try:
        return kind.read(path)
    except Damaged:
        raise InputError(
            f"{path} is damaged. It names tags that predict wrote into captions, which are no labels. Restore it from "
            "a backup, or delete it. Tags that the workspace has no other record of then become labels."
        ) from None
