"""Images sorted into folders: each folder on an image's path is one of its labels."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from jtp_dist.data import labels
from jtp_dist.data.listing import Entry, Listing
from jtp_dist.data.sources.base import PathSource, Recognised, Survey
from jtp_dist.data.walk import images_under


class TreeSource(PathSource):
    recognition_order = 100  # Any folder of images is a tree, so every other kind is asked first.

    kind: Literal["tree"] = "tree"

    def read(self, root: Path, tag_names: Sequence[str]) -> Listing:
        folders, skipped = images_under(root, tag_names)
        listing = Listing(root, skipped=skipped)
        for folder in folders:
            names = labels.distinct(folder.names)
            listing.entries += [Entry(folder.prefix + name, size, mtime, names) for name, size, mtime in folder.images]
        return listing

    @classmethod
    def recognise(cls, survey: Survey) -> Recognised:
        return cls.at(survey.root)
