"""The kinds of source. To add a kind, subclass `Source` in a new module, and add the class to `KINDS`."""

from collections.abc import Sequence
from pathlib import Path

from jtp_dist.data.listing import Listing
from jtp_dist.data.sources import captions, demo, folders, table, tree
from jtp_dist.data.sources.base import Source

KINDS: tuple[type[Source], ...] = (
    folders.FoldersSource,
    tree.TreeSource,
    captions.CaptionsSource,
    table.TableSource,
    demo.DemoSource,
)


def read_source(source: Source, tag_names: Sequence[str], demo_folder: Path) -> Listing:
    """List a source's images and labels. `tag_names` are all tags of the manifest, even if only some are trained."""
    return source.read(source.root(demo_folder), tag_names)
