"""The kinds of source. To add a kind, subclass `Source` in a new module, and add the class to `KINDS`."""

from collections.abc import Sequence
from pathlib import Path

from jtp_dist.sources import captions, demo, folders, table, tree, webdataset
from jtp_dist.sources.base import Source
from jtp_dist.sources.listing import Listing

KINDS: tuple[type[Source], ...] = (
    folders.FoldersSource,
    tree.TreeSource,
    captions.CaptionsSource,
    table.TableSource,
    webdataset.WebDatasetSource,
    demo.DemoSource,
)


def read_source(
    source: Source,
    tag_names: Sequence[str],
    demo_folder: Path,
    labels: Sequence[str] = (),
    hashes_folder: Path | None = None,
    owned: captions.ReadOwned | None = None,
) -> Listing:
    """List a source's images and labels. `tag_names` are all tags of the manifest, even if only some are trained.

    `labels` are the other labels that the manifest names. Like the tags, they are never taken apart.
    """
    # Only a tag can own a folder of positives and negatives.
    named = tag_names if isinstance(source, folders.FoldersSource) else [*tag_names, *labels]
    if isinstance(source, captions.CaptionsSource):
        listing = source.read(source.path, named, hashes_folder, owned)
    else:
        listing = source.read(source.root(demo_folder), named, hashes_folder)
    listing.kind = source.kind
    listing.complete |= source.complete
    listing.skipped.mention("images without labels", [entry.path for entry in listing.entries if entry.labels is None])
    return listing
