"""Images sorted into folders: each folder on an image's path is one of its labels."""

from collections.abc import Sequence

from jtp_dist.data import labels
from jtp_dist.data.listing import Entry, Listing
from jtp_dist.data.walk import images_under
from jtp_dist.manifest.settings import TreeSource


def read(source: TreeSource, tag_names: Sequence[str]) -> Listing:
    folders, skipped = images_under(source.path, tag_names)
    listing = Listing(source.path, skipped=skipped)
    for folder in folders:
        names = labels.distinct(folder.names)
        listing.entries += [Entry(folder.prefix + name, size, mtime, names) for name, size, mtime in folder.images]
    return listing
