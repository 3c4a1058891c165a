"""The single-tag trainer's layout: `<tag>/positive` and `<tag>/negative`."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

from jtp_dist.data.labels import folder_label, normalise
from jtp_dist.data.listing import Entry, Listing
from jtp_dist.data.walk import SIDES, Folder, images_under
from jtp_dist.errors import InputError
from jtp_dist.manifest.settings import FoldersSource


def folder_name(tag: str) -> str:
    """The name that the single-tag trainer gives a tag's folder."""
    return re.sub(r"[ /.]", "_", tag)


def place(folder: Folder) -> tuple[str, str] | None:
    """The tag folder and the side that `folder` lies in. A tag with a slash may be a folder in a folder."""
    names = folder.names
    for depth, name in enumerate(names):
        if depth and (side := name.strip().lower()) in SIDES:
            return "/".join(names[:depth]), side
    return None


def read(source: FoldersSource, tag_names: Sequence[str]) -> Listing:
    folders, skipped = images_under(source.path, [*tag_names, *map(folder_name, tag_names)])
    places = [place(folder) for folder in folders]
    if not any(places):
        raise InputError(
            f"{source.path} has no images in <tag>/positive or <tag>/negative. "
            'Give the folder that holds the tags\' folders, or use another "kind" of source.'
        )
    owners = _owners({found[0] for found in places if found}, tag_names, source)
    spellings = Counter(map(normalise, tag_names))
    own = {name: folder_label(tag) if spellings[normalise(tag)] > 1 else normalise(tag) for name, tag in owners.items()}
    listing = Listing(source.path, exhaustive=False, skipped=skipped)
    for folder, found in zip(folders, places, strict=True):
        if not found:
            skipped["images outside positive and negative"] += len(folder.images)
            continue
        name, side = found
        label = (own.get(name) or normalise(name),)
        has, lacks = (label, ()) if side == "positive" else ((), label)
        listing.entries += [Entry(folder.prefix + file, size, mtime, has, lacks) for file, size, mtime in folder.images]
    return listing


def _owners(names: Collection[str], tag_names: Sequence[str], source: FoldersSource) -> dict[str, str]:
    """The tag of each folder that has one."""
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
                    f'the tags "{owners[name]}" and "{tag}" would share the folder {source.path}/{name}. '
                    "Give each a folder with its exact name, or remove one of them."
                )
    return owners
