"""Find the captions that hold our tags, wherever they have been moved or copied to."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from jtp_dist.errors import InputError
from jtp_dist.library.catalog import HashedListing
from jtp_dist.library.hashes import Hashes
from jtp_dist.library.image_table import hex_hashes
from jtp_dist.library.pixels import PixelIndex
from jtp_dist.library.written.record import Record, WrittenCaption, checksum, read_copies, read_format_3
from jtp_dist.library.written.text import CaptionText, after_edits, owned_bytes
from jtp_dist.runtime import stop
from jtp_dist.sources.base import unlabelled
from jtp_dist.sources.captions import CaptionsSource
from jtp_dist.sources.listing import Skipped, Style
from jtp_dist.sources.sidecars import is_caption, sidecars_of
from jtp_dist.sources.text.splitter import Splitter
from jtp_dist.sources.text.styles import guess
from jtp_dist.sources.walk import RECORD_FOLDER, Folder
from jtp_dist.storage import decoding, files

_WHOLESALE = 3  # The fewest captions that make a change wholesale, if they are also half of all.
_SAMPLE = 1000


class Caption(NamedTuple):
    name: str  # Its path within the source.
    path: str  # Its real path.
    image: str
    image_name: str


class Recorded(NamedTuple):
    record: Record
    path: str
    written: WrittenCaption


class Match(NamedTuple):
    caption: Caption
    origin: Recorded
    written: WrittenCaption  # Up to date with the caption's edits.
    gained: set[str]  # The labels that the owner has added since.

    @property
    def is_exact(self) -> bool:
        return self.written is self.origin.written


def records_above(folders: Iterable[Path]) -> set[Path]:
    """Those of `folders` and their parents that hold a record."""
    around = {root for folder in folders for root in (folder, *folder.parents)}
    return {root for root in around if os.path.isdir(root / RECORD_FOLDER)}


class CaptionedFolder:
    """A folder as a captions source walks it. Its images are hashed only if something asks for them."""

    def __init__(self, source: CaptionsSource, folders: Sequence[Folder], hashes: Hashes) -> None:
        self.source = source
        self._folders = folders
        self._hashes = hashes
        self.real = {folder.prefix: os.path.realpath(source.path / folder.prefix) for folder in folders}

    def record_roots(self) -> set[Path]:
        """The folders that hold a record, within this one and above it."""
        return records_above(map(Path, self.real.values()))

    def real_path(self, name: str) -> str:
        prefix, slash, file = name.rpartition("/")
        return os.path.join(self.real[prefix + slash], file)

    @cached_property
    def hashed(self) -> HashedListing:
        listing = unlabelled(self.source.path, self._folders, Skipped())
        listing.kind = self.source.kind  # It then shares the source's stored hashes.
        return HashedListing(listing, self._hashes.identify(listing))

    @cached_property
    def images(self) -> dict[str, str]:
        """The hashes, by path within the source."""
        return dict(zip(self.hashed.paths(), hex_hashes(self.hashed.hashes()), strict=True))

    @cached_property
    def captions(self) -> list[Caption]:
        found = []
        for prefix, images, others in self._folders:
            for image, (name, *_) in sidecars_of((file.name for file in images), others).items():
                if is_caption(name):
                    path = self.real_path(prefix + name)
                    path = os.path.realpath(path) if os.path.islink(path) else path
                    found.append(Caption(prefix + name, path, self.images.get(prefix + image, ""), prefix + image))
        return found

    @cached_property
    def splitter(self) -> Splitter:
        texts = {}
        for caption in islice(self.captions, _SAMPLE):
            with suppress(InputError):
                texts[caption.name] = decoding.decode(_read(caption.path), caption.path, self.source.encoding).text
        return Splitter(self.source.given_style or guess(texts.values())[0] or Style("commas"))


class Finder:
    """Knows the records in `roots`, and those that the workspace has met, since captions move between libraries."""

    def __init__(self, roots: Iterable[Path], copies: Path, pixels: PixelIndex, canonical: Callable[[str], str]):
        self._pixels = pixels
        self._canonical = canonical
        self.near = [record for root in sorted(roots) for record in Record.all_in(root)]
        self.records = [*self.near, read_format_3(copies)]
        for copy in read_copies(copies):
            found = [record for record in self.near if record.id == copy.id]
            if not found:
                found = [record for record in Record.all_in(copy.root) if record.id == copy.id]
                self.records += found
            if not found or any(record.root == copy.root and record.serial < copy.serial for record in found):
                self.records.append(copy)
        self._by_path = defaultdict[str, list[Recorded]](list)
        for record in self.records:
            for path, written in record.captions.items():
                self._by_path[path].append(Recorded(record, path, written))

    def newest(self) -> dict[str, WrittenCaption]:
        return {path: max(entries, key=_age).written for path, entries in self._by_path.items()}

    def match(self, folder: CaptionedFolder) -> list[Match]:
        if not self._by_path:
            return []
        present = set(folder.images.values())
        image_at = {caption.path: caption.image for caption in folder.captions}

        def has_left(entry: Recorded) -> bool:
            if entry.path in image_at:
                return image_at[entry.path] != entry.written.image
            return not entry.written.mirrored and not os.path.exists(entry.path)

        entries = [entry for entries in self._by_path.values() for entry in entries]
        absent = (entry for entry in entries if entry.written.image not in present and has_left(entry))
        lost = {written.image: written.pixels for *_, written in absent if written.pixels}
        successors = self._pixels.successors(lost, [folder.hashed])
        by_image = defaultdict[str, list[Recorded]](list)
        for entry in entries:
            by_image[successors.get(entry.written.image, entry.written.image)].append(entry)

        matches = []
        for caption in folder.captions:
            stop.check()
            # An image that was edited or converted is known only by its caption's path.
            unknown = [
                entry
                for entry in self._by_path.get(caption.path, ())
                if entry.written.image not in present and entry.written.image not in successors
            ]
            candidates = by_image.get(caption.image, []) + unknown
            if candidates and (match := self._best(caption, candidates, folder, has_left)):
                matches.append(match)
        return matches

    def _best(
        self,
        caption: Caption,
        candidates: list[Recorded],
        folder: CaptionedFolder,
        has_left: Callable[[Recorded], bool],
    ) -> Match | None:
        """The match with the entry that the caption most likely stems from, if any fits."""
        content = _read(caption.path)
        here = []
        elsewhere = []
        for entry in sorted(candidates, key=_age, reverse=True):
            match, overlap = self._compare(caption, content, entry, folder)
            is_here = entry.path == caption.path
            is_certain = entry.written.image == caption.image if is_here else has_left(entry)
            # The same image may also arrive a second time, with a caption of its own.
            resembles = bool(match.written.tags) and overlap > 0.5
            if match.is_exact or resembles or (is_certain and (match.written.tags or not entry.record.lost)):
                if is_here:
                    here.append(match)
                else:
                    elsewhere.append(((match.is_exact, is_certain, overlap), match))
        others = [match for _, match in sorted(elsewhere, key=lambda ranked: ranked[0], reverse=True)]
        if here and here[0].origin.record.lost:  # The caption may have come back from a backup, with its record.
            here.sort(key=lambda match: not match.is_exact)
        if here and here[0].is_exact:
            return here[0]
        # A caption under --out is meant to be copied over the image's own.
        copied_back = [match for match in others if match.is_exact and match.written.mirrored]
        return next(iter(copied_back + here + others), None)

    def _compare(
        self, caption: Caption, content: bytes, entry: Recorded, folder: CaptionedFolder
    ) -> tuple[Match, float]:
        """Read a caption as an edit of an entry's. Also returns the share of the entry's labels that it has."""
        encoding = folder.source.encoding
        before = entry.written
        if checksum(content) == before.checksum:
            return Match(caption, entry, before, set()), 1
        if before.tags and not before.separator:
            before = before._replace(separator=folder.splitter.separator_in(CaptionText(content, "", encoding).text))
        after = after_edits(before, content, encoding, self._canonical)
        now, then = (
            set(map(self._canonical, CaptionText(text, before.separator, encoding).labels()))
            for text in (content, owned_bytes(before, b"") or b"")
        )
        then.update(map(self._canonical, before.tags))
        gained = now - then if before.checksum else set()
        return Match(caption, entry, after, gained), len(now & then) / max(len(then), 1)


def _age(entry: Recorded) -> tuple[float, bool]:
    return entry.written.time, not entry.record.lost


def _read(path: str) -> bytes:
    try:
        return files.read_bytes(Path(path))
    except OSError as error:
        raise decoding.unreadable(path, error) from None


def check_lost(matches: Iterable[Match], root: Path) -> None:
    if lost := [match for match in matches if match.origin.record.lost and match.written.tags]:
        raise InputError(
            f"{len(lost):,} caption(s), such as {lost[0].caption.path}, hold tags that predict wrote, but their record "
            f"{lost[0].origin.record.file} is lost or outdated. Put it back, or rebuild it from the workspace's copy "
            f"with `jtp-dist predict MANIFEST {root} --write captions`, or take the tags out with `jtp-dist unwrite`."
        )


def check_replaced(matches: Sequence[Match], root: Path, accepted: Collection[str] = ()) -> None:
    """Refuse captions in which one of our labels was replaced by another, wholesale. That one would be our guess."""
    totals = Counter(label for match in matches for label in match.origin.written.tags)
    replaced = Counter(
        (old, new)
        for match in matches
        for new in match.gained
        for old in match.origin.written.tags.keys() - match.written.tags.keys()
        if old not in accepted
    )
    for (old, new), count in replaced.most_common():
        if count >= max(_WHOLESALE, totals[old] / 2):
            raise InputError(
                f'{root}: "{new}" has replaced "{old}", which predict wrote, in {count:,} captions. If that is a new '
                f'name, list "{old}" as an alias of "{new}" in the manifest\'s "aliases" table. If these are labels of '
                f"your own, run `jtp-dist unwrite MANIFEST {root} --tags {old}`."
            )


def dangling(finder: Finder, folder: CaptionedFolder, matches: Sequence[Match]) -> list[Recorded]:
    """The entries of a record that has lost most of its images, while their texts lie beside other images."""
    root = os.path.join(folder.source.path.resolve(), "")
    matched = {path for match in matches for path in (match.origin.path, match.caption.path)}
    for record in finder.near:
        ours = [
            Recorded(record, *item) for item in record.captions.items() if item[1].tags and item[0].startswith(root)
        ]
        gone = [entry for entry in ours if entry.path not in matched and not os.path.exists(entry.path)]
        least = max(_WHOLESALE, len(ours) / 2)
        if len(gone) >= least:
            texts = Counter(checksum(_read(caption.path)) for caption in folder.captions if caption.path not in matched)
            if (texts & Counter(entry.written.checksum for entry in gone)).total() >= least:
                return gone
    return []


def check_dangling(finder: Finder, folder: CaptionedFolder, matches: Sequence[Match]) -> None:
    if gone := dangling(finder, folder, matches):
        raise InputError(
            f"{gone[0].record.file} names {len(gone):,} captions that are gone, such as {gone[0].path}, and the texts "
            "that predict wrote into them lie beside other images. If the images were both renamed and edited, give "
            f"them their old names back. If they were deleted, run `jtp-dist unwrite MANIFEST {folder.source.path}`."
        )
