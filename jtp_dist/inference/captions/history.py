"""What people have said of an image's tags, which a write must respect."""

import os
import sys
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from jtp_dist.library.corrections import Corrections
from jtp_dist.library.hashes import Hashes
from jtp_dist.library.written import read_batches, set_aside_written_tags
from jtp_dist.manifest.settings import Manifest
from jtp_dist.sources import read_source
from jtp_dist.sources.captions import CaptionsSource
from jtp_dist.sources.labels import normalise
from jtp_dist.workspace.paths import Workspace


class _EarlierWrite(NamedTuple):
    caption: str
    mirrored: bool
    labels: tuple[str, ...]


class CaptionHistory:
    """All labels here are normalised."""

    def __init__(self, manifest: Manifest, tags: Collection[str]) -> None:
        self._written = defaultdict[str, list[_EarlierWrite]](list)  # By image.
        for batch in read_batches(Workspace.of(manifest).written):
            for image, caption, labels, _ in batch.additions if batch.finished else ():
                self._written[image].append(_EarlierWrite(caption, batch.mirrored, (*map(sys.intern, labels.split()),)))
        # By image or by real path, and then by label: the last row's line, and its answer.
        self._answers = defaultdict[str, dict[str, tuple[int, str]]](dict)
        if manifest.corrections:
            table = Corrections.read(manifest.corrections)
            for number, row in enumerate(table.rows):
                key = row.image or os.path.realpath(table.file_of(row))
                self._answers[key][normalise(row.tag)] = number, row.label
        self._own = _own_labels(manifest, set(map(normalise, tags)))

    def denied(self, path: Path, image: str) -> set[str]:
        """The labels that the corrections say the image lacks."""
        keys = (image, os.path.realpath(path)) if self._answers else ()
        rows = sorted((row, label) for key in keys for label, row in self._answers.get(key, {}).items())
        return {label for label, answer in {label: answer for (_, answer), label in rows}.items() if answer == "0"}

    def written_before(self, image: str, captions: Collection[Path]) -> set[str]:
        """The labels that we put in these existing captions of the image, also where it lay before a move."""
        return {
            label
            for write in (self._written.get(image, ()) if captions else ())
            if Path(write.caption) in captions or not (write.mirrored or os.path.exists(write.caption))
            for label in write.labels
        }

    def own_labels(self, image: str) -> tuple[str, ...]:
        """The labels that the user gave any copy of the image, in the captions of a source."""
        return self._own.get(image, ())


def _own_labels(manifest: Manifest, wanted: set[str]) -> dict[str, tuple[str, ...]]:
    """The record finds images by their hash. Without this, tagging a library would unlabel its copies in a source."""
    workspace = Workspace.of(manifest)
    names = [tag.name for tag in manifest.tags]
    own: dict[str, tuple[str, ...]] = {}
    for source in manifest.sources:
        if isinstance(source, CaptionsSource):
            listing = read_source(source, names, workspace.demo, hashes_folder=workspace.hashes)
            hashed = Hashes(workspace.hashes).identify(listing)
            set_aside_written_tags(listing, hashed, workspace.written)
            for entry, row, found in zip(listing.entries, hashed.hashes, hashed.found, strict=True):
                if found and (labels := wanted.intersection(entry.labels or ())):
                    image = row.tobytes().hex()
                    own[image] = tuple(labels.union(own.get(image, ())))
    return own
