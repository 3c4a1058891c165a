"""A file of labels beside each image: a caption, or a downloader's JSON."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from jtp_dist.errors import InputError
from jtp_dist.sources.base import Recognised, Survey, TextSource, folders_with_images, unlabelled
from jtp_dist.sources.listing import Listing
from jtp_dist.sources.sidecars import label_from_sidecars, sidecars_of


class CaptionsSource(TextSource):
    recognition_order = 30

    kind: Literal["captions"] = "captions"

    def read(self, root: Path, tag_names: Sequence[str], hashes_folder: Path | None = None) -> Listing:
        folders, skipped = folders_with_images(root, tag_names)
        listing = unlabelled(root, folders, skipped)
        others = (folder.prefix + name for folder in folders for name in folder.others)
        label_from_sidecars(listing, others, self, tag_names)
        return listing

    @classmethod
    def recognise(cls, survey: Survey) -> Recognised:
        # A few notes beside images that are sorted into folders do not make a captioned set.
        share = captioned_share(survey)
        is_flat = len(survey.folders[0].images) == survey.images
        if not (share >= 0.2 or (share and (is_flat or survey.kind))):
            return []
        try:
            return cls.at(survey.root)
        except InputError as fault:
            survey.unread.append(str(fault))
            return []


def captioned_share(survey: Survey) -> float:
    """Return the fraction of the surveyed images that have a sidecar."""
    found = (sidecars_of([file.name for file in folder.images], folder.others) for folder in survey.folders)
    return sum(map(len, found)) / max(survey.images, 1)
