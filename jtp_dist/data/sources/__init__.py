"""One reader for each kind of source. A reader lists image files and their labels, and opens no image."""

from collections.abc import Sequence
from pathlib import Path

from jtp_dist.data.listing import Listing
from jtp_dist.data.sources import captions, demo, folders, table, tree
from jtp_dist.manifest.settings import CaptionsSource, DemoSource, FoldersSource, Source, TableSource, TreeSource


def read_source(source: Source, tag_names: Sequence[str], demo_folder: Path) -> Listing:
    """`tag_names` are all the tags of the manifest, also when only some of them are trained."""
    match source:
        case FoldersSource():
            return folders.read(source, tag_names)
        case TreeSource():
            return tree.read(source, tag_names)
        case CaptionsSource():
            return captions.read(source, tag_names)
        case TableSource():
            return table.read(source, tag_names)
        case DemoSource():
            return demo.read(source, demo_folder)
