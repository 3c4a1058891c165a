"""Read a manifest's sources and corrections into one catalog, with the image hashes that its workspace remembers."""

import gc
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from jtp_dist.errors import InputError
from jtp_dist.library.catalog import Catalog, HashedListing, build_catalog, index_unknown
from jtp_dist.library.corrections import Answers, Corrections, PathIndex
from jtp_dist.library.hashes import HashedFile, Hashes, ShareOut
from jtp_dist.library.tag_labels import labels_used
from jtp_dist.library.written import set_aside_written_tags
from jtp_dist.manifest.settings import Manifest, Tag
from jtp_dist.manifest.values import suggestion
from jtp_dist.sources import read_source
from jtp_dist.sources.listing import Example, Listing, Skipped
from jtp_dist.sources.relations import Relations
from jtp_dist.sources.text.hidden import catch_hidden_labels
from jtp_dist.workspace.listed_tags import listed_tags
from jtp_dist.workspace.paths import Workspace
from jtp_dist.workspace.plans import SourceCount
from jtp_dist.workspace.releases import StoredRelease

_MOST_NAMED = 3


@dataclass(frozen=True, kw_only=True)
class Library:
    catalog: Catalog
    relations: Relations
    sources: list[SourceCount]
    skipped_by_source: list[Skipped]
    examples: list[Example]  # How a list of labels was split, for each source that has such lists.
    written: int  # The labels that count as unknown because `predict` wrote them.
    warnings: list[str]

    @property
    def skipped(self) -> dict[str, int]:
        return dict(sum(self.skipped_by_source, Counter[str]()))

    def path(self, image: int) -> Path:
        images = self.catalog.images
        return self.sources[images.sources[image]].root / images.path(image)


def read_library(manifest: Manifest, tags: Sequence[Tag] = ()) -> Library:
    """The library for the manifest's tags as the last run found them, and for any further `tags`."""
    release = StoredRelease.current(Workspace.of(manifest)) if manifest.rules else None
    every = listed_tags(manifest, release) | {tag.name: tag for tag in tags}
    return SourceReading(manifest).library(list(every.values()))


@contextmanager
def _without_collection() -> Iterator[None]:
    """Reading makes millions of objects and no cycles. The garbage collector would walk them all, again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class SourceReading:
    """The sources as they were read, before it is known which tags the rules make of their labels."""

    @_without_collection()
    def __init__(self, manifest: Manifest, share_out: ShareOut | None = None) -> None:
        workspace = Workspace.of(manifest)
        names = [tag.name for tag in manifest.tags]
        entries = (*manifest.tags, *manifest.rules)
        labels = sorted({label for tag in entries for label in (*tag.positive, *tag.ignore, *tag.hard_negatives)})
        self._manifest = manifest
        self._corrections = Corrections.read(manifest.corrections) if manifest.corrections else None
        self.relations = Relations.load(manifest.aliases, manifest.implications)
        listings = [read_source(source, names, workspace.demo, labels, workspace.hashes) for source in manifest.sources]
        hashes = Hashes(workspace.hashes, share_out)
        self._sources = [
            HashedListing(listing, hashes.identify(listing, source.kind))
            for listing, source in zip(listings, manifest.sources, strict=True)
        ]
        hashes.clear_rehash_markers()
        self.image_at = PathIndex([listing.root for listing in listings], list(map(_FilesByPath, self._sources)))
        self._written = sum(
            set_aside_written_tags(own.listing, own.files, workspace.written)
            for own, source in zip(self._sources, manifest.sources, strict=True)
            if source.kind == "captions"
        )
        self.catalog = build_catalog(self._sources, self.relations)
        self.catalog = replace(self.catalog, corrections=self._answers(names).by_tag)

    def library(self, tags: Sequence[Tag]) -> Library:
        """`tags` are all of the manifest's, even if only some are worked on."""
        wanted = {label for tag in tags for labels in labels_used(tag, self.relations) for label in labels}
        listings = [source.listing for source in self._sources]
        for listing in listings:
            catch_hidden_labels(listing, wanted, self.relations)
        names = [tag.name for tag in tags]
        answers = self._answers(names)
        unknown = index_unknown(self._sources, self.catalog.images, self.relations)
        warnings = self.relations.warnings + [warning for listing in listings for warning in listing.warnings]
        return Library(
            catalog=replace(self.catalog, unknown=unknown, corrections=answers.by_tag),
            relations=self.relations,
            sources=[
                SourceCount(
                    kind=source.kind, root=own.listing.root, images=int(own.files.found.sum()), labelled=labelled
                )
                for source, own, labelled in zip(
                    self._manifest.sources, self._sources, map(_labelled, listings), strict=True
                )
            ],
            skipped_by_source=[listing.skipped for listing in listings],
            examples=[listing.example for listing in listings if listing.example],
            written=self._written,
            warnings=warnings + answers.warnings + self._unlisted_warning(answers, names),
        )

    def _answers(self, tags: Sequence[str]) -> Answers:
        if self._corrections is None or not (self._corrections.rows or self._corrections.warnings):
            return Answers()
        return self._corrections.answers(self.catalog.images, self.image_at, tags, self.relations.canonical)

    def _unlisted_warning(self, answers: Answers, tags: Sequence[str]) -> list[str]:
        unlisted = sorted(answers.by_tag.keys() - set(tags))
        if not unlisted:
            return []
        names = ", ".join(f'"{name}"' for name in unlisted[:_MOST_NAMED])
        more = f" and {len(unlisted) - _MOST_NAMED} more" * (len(unlisted) > _MOST_NAMED)
        advice = suggestion(unlisted[0], tags) or '. To train such a tag, list it under "tags".'
        return [f"{self._manifest.corrections} corrects {names}{more}, which the manifest does not train{advice}"]


def _labelled(listing: Listing) -> int:
    return sum(entry.labels is not None for entry in listing.entries)


class _FilesByPath(Mapping[str, HashedFile]):
    """A source's hashed files by path. Nothing is built until a path is asked for."""

    def __init__(self, source: HashedListing) -> None:
        self._source = source

    @cached_property
    def _rows(self) -> dict[str, int]:
        rows = ((entry.path, row) for row, entry in enumerate(self._source.listing.entries))
        return dict(itertools.compress(rows, self._source.files.found))

    def __getitem__(self, path: str) -> HashedFile:
        return HashedFile(0, 0, self._source.files.hashes[self._rows[path]].tobytes().hex(), 0, 0)

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)


def open_workspace(manifest: Manifest) -> Workspace:
    """Create the manifest's workspace, unless that would write among the user's pictures."""
    workspace = Workspace.of(manifest)
    for source in manifest.sources:
        protected = source.protected_folder()
        for key, folder in (("workspace", workspace.root), ("cache.path", workspace.cache)):
            if protected and folder.resolve().is_relative_to(protected.resolve()):
                raise InputError(
                    f"{key}: {folder} lies inside the source {protected}, "
                    f'and nothing is written there. Set "{key}" to a folder outside it.'
                )
    workspace.create()
    return workspace
