"""Images sorted into folders: each folder on an image's path is one of its labels."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from jtp_dist.sources.base import PathSource, Recognised, Survey, folders_with_images
from jtp_dist.sources.labels import distinct, normalise
from jtp_dist.sources.listing import Entry, Listing

# kohya's `10_red fox` shows each image ten times. Four digits are a year.
_REPEAT_COUNT = re.compile(r"\d{1,3}_(?=.*[^\W\d_])")


class TreeSource(PathSource):
    recognition_order = 100  # Any folder of images is a tree, so every other kind is asked first.

    kind: Literal["tree"] = "tree"

    def read(self, root: Path, tag_names: Sequence[str], hashes_folder: Path | None = None) -> Listing:
        folders, skipped = folders_with_images(root, tag_names)
        listing = Listing(root, skipped=skipped)
        paths = [tuple(folder.names) for folder in folders]
        label_of = _folder_labels(paths, set(map(normalise, tag_names)))
        for folder, path in zip(folders, paths, strict=True):
            labels = distinct(label_of[path[: depth + 1]] for depth in range(len(path)))
            listing.entries += [Entry(folder.prefix + name, size, times, labels) for name, size, times in folder.images]
        return listing

    @classmethod
    def recognise(cls, survey: Survey) -> Recognised:
        return cls.at(survey.root) if survey.images else []


def _folder_labels(paths: Sequence[tuple[str, ...]], named: set[str]) -> dict[tuple[str, ...], str]:
    """Map each folder on `paths` to its label.

    A leading number is a repeat count if the rest is a `named` label, or if all folders beside it have one too.
    A named label such as `3_toes` keeps its number, and shows that those of the folders beside it are no counts.
    """
    siblings: dict[tuple[str, ...], set[str]] = {}
    for path in paths:
        for depth, name in enumerate(path):
            siblings.setdefault(path[:depth], set()).add(name)
    labels = {}
    for parent, names in siblings.items():
        all_counted = all(_REPEAT_COUNT.match(name) and normalise(name) not in named for name in names)
        rests = {name: name[count.end() :] if (count := _REPEAT_COUNT.match(name)) else name for name in names}
        all_counted &= len(names) == 1 or len(set(rests.values())) > 1  # `2_tails` and `9_tails` are two labels.
        for name, rest in rests.items():
            is_counted = all_counted or (normalise(rest) in named and normalise(name) not in named)
            labels[*parent, name] = rest if is_counted else name
    return labels
