"""Change captions together with their record, so that a kill at any moment leaves the two in step."""

import os
import shutil
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from jtp_dist.inference.captions.locator import Refused, read_caption
from jtp_dist.library.pixels import PixelIndex, read_pixels
from jtp_dist.library.written.finder import Caption, CaptionedFolder, Finder
from jtp_dist.library.written.record import Record, WrittenCaption, WrittenTag, checksum, draft_of
from jtp_dist.library.written.text import after_edits, owned_bytes
from jtp_dist.manifest.settings import Manifest
from jtp_dist.sources import walk
from jtp_dist.sources.relations import Relations
from jtp_dist.storage import files
from jtp_dist.workspace.paths import Workspace

BATCH = 1000  # Captions that are changed under one journal.
_WRITERS = 16  # Each mostly waits for the disk's flush.

# Called with a caption, the tags that it gained, and those that it lost.
Changed = Callable[[Path, list[str], list[str]], object]
TagCounts = dict[str, dict[int, int]]  # By tag, and by the release that wrote it.


class CaptionChange(NamedTuple):
    image: Path
    caption: Path
    before: bytes | None  # None for a file that does not exist.
    after: bytes | None
    written: WrittenCaption
    added: list[str]
    withdrawn: dict[str, WrittenTag]


class Ledger:
    """An entry for each caption that has been written, from all records. Only the locked records are changed."""

    def __init__(
        self, manifest: Manifest, folders: list[CaptionedFolder], homes: list[Path], roots: set[Path], locked: set[Path]
    ) -> None:
        """`homes` are the libraries being written, and `roots` those with records. A dry run has none `locked`."""
        self._workspace = Workspace.of(manifest)
        self._homes = homes
        self._dry_run = not locked
        self.relations = Relations.load(manifest.aliases, manifest.implications)
        self.folders = folders
        self.pixels = PixelIndex(self._workspace.hashes)
        self.finder = Finder(roots, self._workspace.written, self.pixels, self.relations.canonical)
        self.matches = [self.finder.match(folder) for folder in folders]
        self._records = [record for record in self.finder.near if record.root in locked]
        self._unsaved = {record for record in self._records if record.journals()}
        self._entries = self.finder.newest()
        self._deleted = {path: self._entries.pop(path) for path in list(self._entries) if not os.path.exists(path)}

    def entry(self, caption: Path, content: bytes | None, encoding: str | None) -> WrittenCaption | None:
        """What is ours in a caption that now holds `content`."""
        written = self._entries.get(str(caption))
        if written is None or content is None:
            return None
        return after_edits(written, content, encoding, self.relations.canonical)

    def encoding_of(self, caption: Path) -> str | None:
        sources = (folder.source for folder in self.folders if folder.source.encoding)
        return next((source.encoding for source in sources if caption.is_relative_to(source.path.resolve())), None)

    def read_owned(self, caption: Path) -> bytes | None:
        content = read_caption(caption)
        written = self.entry(caption, content, self.encoding_of(caption))
        return owned_bytes(written, content) if written else content

    def under(self, paths: Sequence[Path]) -> dict[Path, WrittenCaption]:
        """The entries of the captions in these folders or beside these images."""
        given = {path.resolve() if path.is_dir() else path.parent.resolve() / path.name for path in paths}

        def is_given(path: Path) -> bool:
            return path in given or not given.isdisjoint(path.parents)

        found = set(filter(is_given, map(Path, self._entries)))
        for folder in self.folders:
            root = folder.source.path.resolve()
            found.update(Path(caption.path) for caption in folder.captions if is_given(root / caption.image_name))
        return {path: self._entries[str(path)] for path in sorted(found) if str(path) in self._entries}

    def counts(self, paths: Sequence[Path]) -> TagCounts:
        entries = self.under(paths).values()
        return count_tags((label, tag.release) for entry in entries for label, tag in entry.tags.items())

    def settle(self) -> None:
        """Record each edit, move and copy, so that it is still understood once the captions change."""
        surveyed = zip(self.folders, self.matches, strict=True)
        matches = {match.caption.path: (folder, match) for folder, found in surveyed for match in found}
        for origin in (match.origin for _, match in matches.values()):
            if origin.record in self._records and not os.path.exists(origin.path):
                origin.record.captions.pop(origin.path, None)
                self._unsaved.add(origin.record)
        for path, (folder, (caption, origin, written, _)) in matches.items():
            if written.image != caption.image or (written.tags and not written.pixels):
                pixels = read_pixels(folder.source.path / caption.image_name, self._workspace.hashes)
                written = written._replace(image=caption.image, pixels=pixels)
            self.put(path, written._replace(mirrored=False), elsewhere=origin.record)

        for caption in (caption for folder in self.folders for caption in folder.captions):
            if caption.path in self._entries and caption.path not in matches:  # Another image has taken the name.
                self._mark_as_owned(caption)

    def mark_identical_images(self) -> None:
        """Give their own captions entries too, or they would later pass for copies of a caption that we wrote."""
        images = {folder.real_path(name): image for folder in self.folders for name, image in folder.images.items()}
        copies = Counter(images.values())
        repeated = {image for path, image in images.items() if copies[image] > 1 and self._home_of(path)}
        for caption in (caption for folder in self.folders for caption in folder.captions):
            if caption.image in repeated and caption.path not in self._entries:
                self._mark_as_owned(caption)

    def _mark_as_owned(self, caption: Caption) -> None:
        with suppress(Refused):
            content = read_caption(Path(caption.path)) or b""
            self.put(caption.path, WrittenCaption(caption.image, {}, {}, checksum(content)))

    def put(self, path: str, written: WrittenCaption, elsewhere: Record | None = None) -> None:
        """Set the entry of a caption that stays as it is. One outside the libraries being written goes `elsewhere`."""
        self._entries[path] = written
        record = self._record_for(path) if self._home_of(path) or elsewhere is None else elsewhere
        if record in self._records and record.captions.get(path) != written:
            self._entries[path] = record.captions[path] = written._replace(time=time.time())
            self._unsaved.add(record)

    def forget_deleted(self, caption: Path, image: str) -> None:
        """The owner has deleted this image's caption, so a later one is all the owner's."""
        if (written := self._deleted.get(str(caption))) and written.image == image and written.tags:
            self.put(str(caption), WrittenCaption(image, {}, written.removed))

    def commit(self, changes: Sequence[CaptionChange]) -> list[str | None]:
        """Make the changes. Returns, for each one, the reason why its caption was left alone, or None."""
        if self._dry_run:
            self._entries.update((str(change.caption), change.written) for change in changes)
            return [None] * len(changes)
        with ThreadPoolExecutor(_WRITERS) as threads:
            entries = list(threads.map(self._with_pixels, changes))
            refusals = list(threads.map(_store_draft, changes))
            journals = defaultdict[Record, dict[str, WrittenCaption]](dict)
            for change, written, refusal in zip(changes, entries, refusals, strict=True):
                if not refusal:
                    journals[self._record_for(str(change.caption))][str(change.caption)] = written
            for record, journal in journals.items():
                if not record.file.exists():
                    record.save(self._workspace.written)
                record.journal(journal)
                self._unsaved.add(record)
            refusals = list(threads.map(lambda change, refusal: refusal or _replace(change), changes, refusals))
        for change, written, refusal in zip(changes, entries, refusals, strict=True):
            if not refusal:
                path = str(change.caption)
                self._entries[path] = self._record_for(path).captions[path] = written
        return refusals

    def save(self) -> None:
        """Store the records, and only then delete the drafts, which tell what their journals did not change."""
        if self._dry_run:
            return
        while self._unsaved:
            self._unsaved.pop().save(self._workspace.written)
        for real in {real for folder in self.folders for real in folder.real.values() if self._home_of(real)}:
            for draft in Path(real).glob(f"{walk.CAPTION_DRAFT}*"):
                draft.unlink()

    def _with_pixels(self, change: CaptionChange) -> WrittenCaption:
        written = change.written._replace(time=time.time())
        if written.pixels or not change.added:
            return written
        return written._replace(pixels=read_pixels(change.image, self._workspace.hashes))

    def _home_of(self, path: str) -> Path | None:
        return next((home for home in self._homes if f"{path}/".startswith(os.path.join(home, ""))), None)

    def _record_for(self, path: str) -> Record:
        for record in self._records:
            if path in record.captions and Path(path).is_relative_to(record.root):
                return record
        home = self._home_of(path) or self._homes[0]
        if not any(record.root == home for record in self._records):
            self._records.append(Record(home))
        return next(record for record in self._records if record.root == home)


def count_tags(tags: Iterable[tuple[str, int]]) -> TagCounts:
    counts = defaultdict[str, dict[int, int]](dict)
    for (label, release), count in sorted(Counter(tags).items()):
        counts[label][release] = count
    return dict(counts)


def _store_draft(change: CaptionChange) -> str | None:
    caption = change.caption
    draft = draft_of(str(caption))
    if change.before is not None and not os.access(caption, os.W_OK):
        return f"{caption} is read-only"
    try:
        caption.parent.mkdir(parents=True, exist_ok=True)
        draft.unlink(missing_ok=True)
        with draft.open("xb") as file:
            file.write(change.after or b"")
        files.sync(draft)
    except PermissionError:
        return f"{caption.parent} may not be written to"
    except OSError as error:
        error.filename = error.filename or str(caption)
        raise
    with suppress(PermissionError, FileNotFoundError):  # Only root may give a file away, and some disks have no modes.
        shutil.copymode(caption, draft)
        os.chown(draft, -1, caption.stat().st_gid)
        os.chown(draft, caption.stat().st_uid, -1)
    return None


def _replace(change: CaptionChange) -> str | None:
    caption = change.caption
    try:
        if read_caption(caption) != change.before:
            return f"{caption} changed in the meantime. Run the command again"
    except Refused as reason:
        return str(reason)
    if change.after is None:
        caption.unlink()
        draft_of(str(caption)).unlink()
    else:
        files.publish(draft_of(str(caption)), caption)
    return None
