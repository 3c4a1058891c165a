"""A file of labels beside each image: a caption, or a downloader's JSON."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Literal

from jtp_dist.errors import InputError
from jtp_dist.sources.base import Recognised, Survey, TextSource, unlabelled, with_images
from jtp_dist.sources.listing import Listing
from jtp_dist.sources.sidecars import label_from_sidecars, sidecars_of
from jtp_dist.sources.walk import OTHER_FILES, Folder, walk


class CaptionsSource(TextSource):
    recognition_order = 30

    kind: Literal["captions"] = "captions"

    def read(
        self, root: Path, tag_names: Sequence[str], hashes_folder: Path | None = None, owned: "ReadOwned | None" = None
    ) -> Listing:
        walked, skipped = walk(root, tag_names)
        folders = with_images(root, walked, tag_names, skipped)
        # A folder whose images have moved on may still hold their record.
        written = owned(self, folders + [folder for folder in walked if not folder.images]) if owned else {}
        created = {path for path, content in written.items() if content is None}
        skipped.discard(OTHER_FILES, created)
        listing = unlabelled(root, folders, skipped)
        others = (folder.prefix + name for folder in folders for name in folder.others)
        label_from_sidecars(listing, (path for path in others if path not in created), self, tag_names, owned=written)
        return listing

    @classmethod
    def recognise(cls, survey: Survey) -> Recognised:
        # A few notes beside images that are sorted into folders do not make a captioned set.
        share = captioned_share(survey)
        is_flat = len(survey.folders[0].images) == survey.images
        if not (share >= 0.2 or (share and (is_flat or survey.kind))):
            return []
        try:
            source = cls(path=survey.root)
            return [(source, source.read(survey.root, (), owned=lambda *_: survey.owned))]
        except InputError as fault:
            survey.unread.append(str(fault))
            return []


# Returns the owner's bytes of each caption that holds tags which `predict` wrote, or None if `predict` created it.
ReadOwned = Callable[[CaptionsSource, Sequence[Folder]], Mapping[str, bytes | None]]


def captioned_share(survey: Survey) -> float:
    """Return the fraction of the surveyed images that have a sidecar."""
    found = (sidecars_of([file.name for file in folder.images], folder.others) for folder in survey.folders)
    return sum(map(len, found)) / max(survey.images, 1)
