"""Read a manifest's library, with the hashes and the written tags that its workspace remembers."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from jtp_dist.errors import InputError
from jtp_dist.library.audit import Audits
from jtp_dist.library.catalog import HashedListing
from jtp_dist.library.corrections import Corrections
from jtp_dist.library.hashes import Hashes, ShareOut
from jtp_dist.library.labelling import ChooseTags, Library, label_images
from jtp_dist.library.pixels import PixelIndex
from jtp_dist.library.written.reader import OwnedCaptions
from jtp_dist.manifest.settings import Manifest, Tag
from jtp_dist.sources import read_source
from jtp_dist.sources.relations import Relations
from jtp_dist.sources.tree import TreeSource
from jtp_dist.storage import files
from jtp_dist.workspace.paths import Workspace
from jtp_dist.workspace.releases import StoredRelease, listed_tags
from jtp_dist.workspace.styles import keep_styles, with_kept_styles


def read_library(manifest: Manifest, tags: Sequence[Tag] = ()) -> Library:
    """The library for the manifest's tags as the last run found them, and for any further `tags`."""
    release = StoredRelease.current(Workspace.of(manifest)) if manifest.rules else None
    every = listed_tags(manifest, release) | {tag.name: tag for tag in tags}
    return read_and_choose_tags(manifest, lambda *_: list(every.values()), keeps_styles=False)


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


@_without_collection()
def read_and_choose_tags(
    manifest: Manifest, choose_tags: ChooseTags, share_out: ShareOut | None = None, keeps_styles: bool = True
) -> Library:
    """The library for the tags that `choose_tags` makes of today's labels. Only a plan keeps its guesses of styles."""
    workspace = Workspace.of(manifest)
    # The small tables come first, so that a fault in one does not wait for the hashing.
    corrections = Corrections.read(manifest.corrections) if manifest.corrections else Corrections(Path(), [], [])
    audits = Audits.beside(manifest.corrections) if manifest.corrections else Audits()
    relations = Relations.load(manifest.aliases, manifest.implications)
    names = [tag.name for tag in manifest.tags]
    entries = (*manifest.tags, *manifest.rules)
    labels = sorted({label for tag in entries for label in (*tag.positive, *tag.ignore, *tag.hard_negatives)})
    hashes = Hashes(workspace.hashes, share_out)
    owned = OwnedCaptions(workspace.written, hashes, relations.canonical)
    has_examples = any(not name.startswith(".") for name in files.names_in(workspace.examples))
    listed = [*with_kept_styles(manifest), *([TreeSource(path=workspace.examples)] if has_examples else [])]
    listings = [read_source(source, names, workspace.demo, labels, hashes.folder, owned) for source in listed]
    owned.check_unchanged()
    if keeps_styles:
        keep_styles(manifest, listings[: len(manifest.sources)])
    sources = [HashedListing(listing, hashes.identify(listing)) for listing in listings]
    hashes.clear_rehash_markers()
    successors = PixelIndex(workspace.hashes).follow(corrections.images, sources)
    return label_images(sources, dict(owned.written), corrections, audits, successors, relations, choose_tags)


def open_workspace(manifest: Manifest) -> Workspace:
    """Create the manifest's workspace, unless that would write among the user's images."""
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
