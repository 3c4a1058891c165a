"""Read a manifest's sources into one catalog, with the image hashes that its workspace remembers."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from jtp_dist.data.catalog import Catalog, build_catalog
from jtp_dist.data.hashes import Hashes
from jtp_dist.data.relations import Relations
from jtp_dist.data.sources import read_source
from jtp_dist.data.split import labels_used
from jtp_dist.errors import InputError
from jtp_dist.manifest.settings import Manifest, Tag
from jtp_dist.workspace.paths import Workspace
from jtp_dist.workspace.plans import SourceCount


@dataclass(frozen=True)
class Library:
    catalog: Catalog
    relations: Relations
    sources: list[SourceCount]
    skipped: dict[str, int]
    warnings: list[str]

    def path(self, image: int) -> Path:
        source, path = self.catalog.places[image]
        return self.sources[source].root / path


def read_library(manifest: Manifest, tags: Sequence[Tag]) -> Library:
    workspace, names = Workspace.of(manifest), [tag.name for tag in manifest.tags]
    relations, hashes = Relations.load(manifest.aliases, manifest.implications), Hashes(workspace.hashes)
    listings = [read_source(source, names, workspace.demo) for source in manifest.sources]
    known = [hashes.of(listing, source.kind) for listing, source in zip(listings, manifest.sources, strict=True)]
    hashes.clear_rehash_markers()
    wanted = {label for tag in tags for labels in labels_used(tag, relations) for label in labels}
    return Library(
        catalog=build_catalog(listings, known, relations, wanted),
        relations=relations,
        sources=[
            SourceCount(
                kind=source.kind,
                root=listing.root,
                images=len(files),
                labelled=sum(e.labels is not None for e in listing.entries),
            )
            for source, listing, files in zip(manifest.sources, listings, known, strict=True)
        ],
        skipped=dict(sum((listing.skipped for listing in listings), Counter[str]())),
        warnings=relations.warnings + [warning for listing in listings for warning in listing.warnings],
    )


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
