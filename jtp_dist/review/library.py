"""The library under review, with the answers that the table of corrections holds at this moment."""

import re
import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import Field, ValidationError

from jtp_dist.errors import InputError
from jtp_dist.images import decoder
from jtp_dist.library import corrections
from jtp_dist.library.catalog import Catalog
from jtp_dist.library.corrections import Answer, Answers, Corrections
from jtp_dist.library.hashes import hash_bytes
from jtp_dist.library.image_table import raw_hashes
from jtp_dist.library.pixels import PixelIndex
from jtp_dist.library.tag_labels import TagLabels, label, resolve_names
from jtp_dist.library.written.record import read_copies
from jtp_dist.manifest.settings import Manifest, Tag
from jtp_dist.sources.labels import normalise
from jtp_dist.sources.reading import read_image
from jtp_dist.storage.documents import FrozenModel
from jtp_dist.workspace.library import read_library
from jtp_dist.workspace.paths import Workspace
from jtp_dist.workspace.releases import StoredRelease, listed_tags

Given = Literal["1", "0", "skip"] | None  # None is no answer.
_HASH = "^[0-9a-f]{32}$"
Hash = Annotated[str, Field(pattern=_HASH)]


class AnswerChange(FrozenModel):
    image: Hash
    label: Given
    # The answer that the page showed. If the table has another by now, only a repeat of this one is written.
    was: Given


def stamp_of(path: Path) -> tuple[int, ...]:
    """What changes whenever the file does."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class ReviewedLibrary:
    """Threads may share it."""

    def __init__(self, manifest: Manifest, release: StoredRelease | None) -> None:
        if manifest.corrections is None:
            raise InputError('the manifest names no table for the answers. Set "corrections".')
        self.table = manifest.corrections
        self._manifest = manifest
        self._workspace = Workspace.of(manifest)
        self.listed = listed_tags(manifest, release)
        self.library = read_library(manifest)
        self.images = self.library.catalog.images
        self._image_at = cache(self.library.image_at)
        self.resolve = resolve_names(self.listed.values(), self.library.relations)
        self._written = self._read_written()
        self._lock = threading.RLock()
        self._stamp: tuple[int, ...] | None = None
        self._answers = Answers()

    def tag(self, name: str, known: Iterable[str] = ()) -> Tag:
        """The tag that rows with this name are for.

        If none fits it is a new one with the manifest's defaults, spelt as in `known` if that has it.
        """
        name = "_".join(name.split())
        if name not in self.listed:
            others = (*self.listed, *self.answers().by_tag, *known)
            name = next((other for other in others if self._meaning(other) == self._meaning(name)), name)
        if name in self.listed:
            return self.listed[name]
        defaults = self._manifest.defaults
        try:
            return Tag(name=name, **{key: getattr(defaults, key) for key in defaults.model_fields_set})
        except ValidationError as error:
            raise InputError(f"{error.errors()[0]['msg'].removeprefix('Value error, ')}.") from None

    def _meaning(self, name: str) -> str:
        return self.resolve(normalise(name))

    def written(self, tag: Tag) -> dict[str, int]:
        """By image, the release that wrote the tag into its caption."""
        return self._written.get(self._meaning(tag.name), {})

    def _read_written(self) -> dict[str, dict[str, int]]:
        found = defaultdict[str, dict[str, int]](dict)
        for name, releases in self.library.written.items():
            found[self.resolve(name)].update(releases)
        # The other kinds of source read no captions, so their images are looked up in the workspace's copies.
        for record in read_copies(self._workspace.written):
            for written in record.captions.values():
                number = self.images.number(written.image) if written.image and written.tags else None
                if number is not None and self.library.sources[self.images.sources[number]].kind != "captions":
                    for name, tag in written.tags.items():
                        found[self.resolve(name)][written.image] = tag.release
        return found

    def answers(self) -> Answers:
        """The table is read again whenever it has changed, as by an editor or another review."""
        with self._lock:
            if (stamp := stamp_of(self.table)) != self._stamp:
                table = Corrections.read(self.table).following(self.library.successors)
                self._answers = table.answers(self.images, self._image_at, self.listed, self.resolve)
                self._stamp = stamp
            return self._answers

    def answers_for(self, tag: Tag) -> dict[str, Answer]:
        return self.answers().by_tag.get(tag.name, {})

    def save(self, tag: Tag, changes: Sequence[AnswerChange]) -> dict[str, Answer | None]:
        """Put the changes on the disk, and return the answer that each of their images has now.

        An image that has left the library is passed over, and the result lacks it.
        """
        with self._lock:
            before = self.answers_for(tag)
            changes = [change for change in changes if change.image in self.images]
            now = {change.image: before.get(change.image) for change in changes}
            rows = []
            for change in changes:
                is_repeated = change.label is not None and change.label == change.was
                if now[change.image] != change.label and (now[change.image] == change.was or is_repeated):
                    now[change.image] = change.label
                    path = self.library.path(self.number(change.image))
                    answer = change.label or "undo"
                    rows.append(corrections.correction_for(self.table, tag.name, path, change.image, answer))
            if rows:
                corrections.append(self.table, rows)
                self._stamp = None
                paths = {row.image: self.library.path(self.number(row.image)) for row in rows}
                PixelIndex(self._workspace.hashes).remember(paths)
            return now

    def catalog(self, by_tag: dict[str, dict[str, Answer]]) -> Catalog:
        return replace(self.library.catalog, corrections=by_tag)

    def labels(self, tag: Tag, answers: dict[str, Answer]) -> TagLabels:
        return label(tag, self.catalog({tag.name: answers}), self.library.relations)

    def number(self, image: str) -> int:
        number = self.images.number(image) if re.fullmatch(_HASH, image) else None
        if number is None:
            raise InputError("the library has no such image. Reload the page.")
        return number

    def numbers(self, images: Iterable[str]) -> np.ndarray:
        """The numbers of those of `images` that the library has, in their order."""
        numbers = self.images.search.numbers(raw_hashes(images))
        return numbers[numbers >= 0]

    def mask(self, images: Iterable[str]) -> np.ndarray:
        found = np.zeros(len(self.images), bool)
        found[self.numbers(images)] = True
        return found

    def matching(self, words: str) -> np.ndarray:
        """The numbers of the images that have this label, or these words in their path."""
        found = np.zeros(len(self.images), bool)
        found[self.library.catalog.having.any_of([self.library.relations.canonical(normalise(words))])] = True
        bounds = self.images.path_bounds
        pattern = re.compile(re.escape(words.encode(errors="surrogatepass")), re.IGNORECASE)
        spans = np.array([match.span() for match in pattern.finditer(self.images.path_bytes.data)]).reshape(-1, 2)
        numbers = bounds.searchsorted(spans[:, 0], "right") - 1
        found[numbers[spans[:, 1] <= bounds[numbers + 1]]] = True  # The paths lie end to end, so a match may span two.
        return np.flatnonzero(found)

    def thumbnail(self, image: str, side: int) -> bytes | None:
        """A WebP of the image with this hash. None if its file is gone, unreadable or no longer that image."""
        try:
            content = read_image(self.library.path(self.number(image)), self._workspace.hashes)
            return decoder.thumbnail(content, side) if hash_bytes(content) == image else None
        except (InputError, OSError, decoder.Rejected):
            return None
