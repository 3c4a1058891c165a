"""A text file of labels beside each image."""

from collections.abc import Sequence

from jtp_dist.data import labels
from jtp_dist.data.listing import Entry, Listing
from jtp_dist.data.walk import OTHER_FILES, Folder, images_under
from jtp_dist.errors import InputError
from jtp_dist.manifest.settings import CaptionsSource
from jtp_dist.runtime import stop
from jtp_dist.storage import decoding

MAX_BYTES = 2**20


def read(source: CaptionsSource, tag_names: Sequence[str]) -> Listing:
    folders, skipped = images_under(source.path, tag_names)
    listing = Listing(source.path, skipped=skipped)
    captions = [captions_in(folder) for folder in folders]
    paths = [folder.prefix + name for folder, found in zip(folders, captions, strict=True) for name in found.values()]
    if not paths:
        raise InputError(
            f"no image in {source.path} has a caption, such as img.txt, img.caption or img.jpg.txt. "
            'Add them, or use another "kind" of source.'
        )
    texts = _texts(paths, listing)
    style: str = source.style
    if style == "auto":
        style, doubts = labels.detect_style(texts, tag_names)
        listing.warnings += [f"{source.path}: {doubt}" for doubt in doubts]

    for folder, found in zip(folders, captions, strict=True):
        stop.check()
        for name, size, mtime in folder.images:
            text = texts.get(folder.prefix + found[name], "") if name in found else ""
            # An empty caption is one that nobody has written yet.
            listing.entries.append(Entry(folder.prefix + name, size, mtime, labels.split(text, style) or None))
    skipped[OTHER_FILES] -= len(set(paths))
    listing.skipped = +skipped
    return listing


def captions_in(folder: Folder) -> dict[str, str]:
    """The name of each image's caption, where it has one."""
    others = set(folder.others)
    found = {}
    for image in folder.images:
        for name in _caption_names(image.name):
            if name in others:
                found[image.name] = name
                break
    # Exact names first, so that `A.png` does not take the caption of `a.png`.
    unclaimed = {_loose(name): name for name in sorted(others.difference(found.values()))}
    for image in folder.images if unclaimed else ():
        if image.name not in found and (names := [n for n in _caption_names(_loose(image.name)) if n in unclaimed]):
            found[image.name] = unclaimed[names[0]]
    return found


def _caption_names(image: str) -> tuple[str, ...]:
    """The most specific first. Where both exist, kohya keeps labels in `.txt` and a sentence in `.caption`."""
    stem = image.rpartition(".")[0]
    return f"{image}.txt", f"{stem}.txt", f"{image}.caption", f"{stem}.caption"


def _loose(name: str) -> str:
    return decoding.loosely(decoding.name_as_text(name))


def _texts(paths: list[str], listing: Listing) -> dict[str, str]:
    texts, faults, root = {}, [], str(listing.root)
    for path in paths:
        stop.check()
        try:
            texts[path] = decoding.read_text(f"{root}/{path}", MAX_BYTES)
        except decoding.NotText as fault:
            faults.append(str(fault))
    if not any(map(str.strip, texts.values())):
        raise InputError(faults[0] if faults else f"every caption in {root} is empty. Write or export them again.")
    if faults:
        listing.warnings.append(f"{len(faults):,} unusable caption(s) leave their images unlabelled: {faults[0]}")
    return texts
