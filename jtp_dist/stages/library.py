"""Read a manifest's sources into one catalog."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from jtp_dist.data.catalog import Catalog, build_catalog
from jtp_dist.data.hashes import Hashes
from jtp_dist.data.relations import Relations
from jtp_dist.data.sources import read_source
from jtp_dist.data.sources.base import Source
from jtp_dist.data.split import labels_used
from jtp_dist.errors import InputError
from jtp_dist.manifest.settings import Manifest, Tag
from jtp_dist.manifest.values import suggestion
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
            SourceCount(kind=source.kind, root=listing.root, images=len(files))
            for source, listing, files in zip(manifest.sources, listings, known, strict=True)
        ],
        skipped=dict(sum((listing.skipped for listing in listings), Counter[str]())),
        warnings=relations.warnings + [warning for listing in listings for warning in listing.warnings],
    )


def root_of(source: Source, workspace: Workspace) -> Path:
    """The folder that a source's image paths are relative to."""
    return source.root(workspace.demo)


def open_workspace(manifest: Manifest) -> Workspace:
    """Create it, unless that would write among the user's pictures."""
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


def choose_names(asked: Sequence[str], known: Sequence[str]) -> list[str]:
    """The tags of `--tags`, or all. A value is one tag, or several with commas between."""
    chosen = set()
    for value in asked:
        names = [value] if value in known else ["_".join(name.split()) for name in value.split(",") if name.strip()]
        for name in names or [value]:
            if name not in known:
                raise InputError(f'--tags: there is no tag "{name}"{suggestion(name, known)}')
            chosen.add(name)
    return [name for name in known if name in chosen or not asked]


def choose_tags(manifest: Manifest, asked: Sequence[str]) -> list[Tag]:
    names = set(choose_names(asked, [tag.name for tag in manifest.tags]))
    return [tag for tag in manifest.tags if tag.name in names]
