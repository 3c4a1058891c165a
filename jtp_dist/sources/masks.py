"""Tell the masks that trainers keep beside their images from the images."""

import re
from collections.abc import Sequence

from jtp_dist.sources.labels import normalise
from jtp_dist.sources.listing import Skipped
from jtp_dist.sources.walk import Folder

_ONETRAINER = re.compile(r"-(?:mask|cond)label\.png$", re.IGNORECASE)
_SUFFIXED = re.compile(r"(.+)[-_.]mask\.\w+", re.IGNORECASE)
_MASK_FOLDER = re.compile(r"(?:^|(?<=/))(masks?)/", re.IGNORECASE)
_IMAGE_FOLDERS = ("", "image/", "images/", "img/", "imgs/")


def without_masks(folders: Sequence[Folder], tag_names: Sequence[str], skipped: Skipped) -> list[Folder]:
    """Return the folders that hold images, without their masks. The masks are added to `skipped`.

    A mask is also a thing to wear, so `fox_mask.png` and `mask/1.png` are masks only beside the images that they fit.
    """
    named = set(map(normalise, tag_names))
    by_prefix = {folder.prefix.lower(): folder for folder in folders}
    kept = []
    for folder in folders:
        if _mirrors_images(folder, by_prefix, named):
            masks = {file.name for file in folder.images}
        else:
            masks = _masks_among_images(folder)
        skipped.add("masks", *(folder.prefix + name for name in sorted(masks)))
        if images := [file for file in folder.images if file.name not in masks]:
            kept.append(folder._replace(images=images))
    return kept


def _stems(folder: Folder) -> set[str]:
    return {file.name.rpartition(".")[0] for file in folder.images}


def _masks_among_images(folder: Folder) -> set[str]:
    names = [file.name for file in folder.images if "mask" in file.name.lower() or "label" in file.name]
    masks = set(filter(_ONETRAINER.search, names))
    stems = _stems(folder) if names else set()
    paired = {name for name in names if (found := _SUFFIXED.fullmatch(name)) and found[1] in stems}
    # With a mask for every second image, a third of the files are masks.
    return masks | paired if 3 * len(paired) >= len(folder.images) - len(masks) else masks


def _mirrors_images(folder: Folder, by_prefix: dict[str, Folder], named: set[str]) -> bool:
    """Whether a folder lies in `masks/`, and has the names of the images above that folder or in `images/`."""
    prefix = folder.prefix.lower()
    found = _MASK_FOLDER.search(prefix)
    if not found or found[1] in named:
        return False
    mirrors = (by_prefix.get(prefix[: found.start()] + name + prefix[found.end() :]) for name in _IMAGE_FOLDERS)
    stems = {re.sub("[-_.]mask$", "", stem) for stem in _stems(folder)}
    return any(mirror and 10 * len(stems & _stems(mirror)) >= 9 * len(stems) for mirror in mirrors)
