"""The single-tag trainer's layout: `<tag>/positive` and `<tag>/negative`."""

import os
import re
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Literal

from jtp_dist.errors import InputError
from jtp_dist.sources.base import PathSource, Recognised, Survey, folders_with_images
from jtp_dist.sources.labels import folder_label, normalise
from jtp_dist.sources.listing import Entry, Listing
from jtp_dist.sources.walk import CLASS_FOLDERS, Folder


def folder_name(tag: str) -> str:
    """Return the name that the single-tag trainer gives a tag's folder."""
    return re.sub(r"[ /.]", "_", tag)


class FoldersSource(PathSource):
    recognition_order = 10

    kind: Literal["folders"] = "folders"

    def read(self, root: Path, tag_names: Sequence[str], hashes_folder: Path | None = None) -> Listing:
        folders, skipped = folders_with_images(root, [*tag_names, *map(folder_name, tag_names)])
        places = [_tag_and_class(folder) for folder in folders]
        if not any(places):
            raise InputError(
                f"{root} has no images in <tag>/positive or <tag>/negative. "
                'Give the folder that holds the tags\' folders, or use another "kind" of source.'
            )
        owners = _owners({found[0] for found in places if found}, tag_names, root)
        spellings = Counter(map(normalise, tag_names))
        tag_labels = {
            name: folder_label(tag) if spellings[normalise(tag)] > 1 else normalise(tag) for name, tag in owners.items()
        }
        listing = Listing(root, exhaustive=False, skipped=skipped)
        for folder, found in zip(folders, places, strict=True):
            if not found:
                skipped.add(
                    "images outside positive and negative", *(folder.prefix + file.name for file in folder.images)
                )
                continue
            name, class_name = found
            label = (tag_labels.get(name) or normalise(name),)
            labels = label if class_name == "positive" else ()
            negative_for = label if class_name == "negative" else ()
            listing.entries += [
                Entry(folder.prefix + file, size, times, labels, negative_for) for file, size, times in folder.images
            ]
        return listing

    @classmethod
    def recognise(cls, survey: Survey) -> Recognised:
        """Accept a folder in which at least half of the images lie in `positive` or `negative` folders."""
        root = survey.root
        placed = [(place[0], folder) for folder in survey.folders if (place := _tag_and_class(folder))]
        if placed and 2 * sum(len(folder.images) for _, folder in placed) >= survey.images:
            above_tags = ["/".join(folder.prefix.split("/")[: tag.count("/")]) for tag, folder in placed]
            return cls.at(root / os.path.commonpath(above_tags))
        if set(CLASS_FOLDERS) <= {folder.prefix.lower().rstrip("/") for folder in survey.folders}:
            raise InputError(f"{root} is one tag's folder. Give the folder above it, {root.parent}.")
        return []


def _tag_and_class(folder: Folder) -> tuple[str, str] | None:
    """Return the tag's folder that `folder` lies in, and "positive" or "negative". A tag may span nested folders."""
    names = folder.names
    for depth, name in enumerate(names):
        if depth and (class_name := name.strip().lower()) in CLASS_FOLDERS:
            return "/".join(names[:depth]), class_name
    return None


def _owners(names: Collection[str], tag_names: Sequence[str], root: Path) -> dict[str, str]:
    """Map folder names to the manifest's tags. A folder with a tag's exact name wins over other spellings."""
    alike: dict[str, list[str]] = {}
    for name in sorted(names):
        alike.setdefault(folder_name(normalise(name)), []).append(name)
    owners: dict[str, str] = {}
    for tag in tag_names:
        exact = [name for name in (tag, folder_name(tag)) if name in names]
        spellings = (normalise(tag), folder_name(normalise(tag)))
        for name in exact[:1] or [name for name in alike.get(spellings[1], []) if normalise(name) in spellings]:
            if owners.setdefault(name, tag) != tag:
                raise InputError(
                    f'the tags "{owners[name]}" and "{tag}" would share the folder {root}/{name}. '
                    "Give each a folder with its exact name, or remove one of them."
                )
    return owners
