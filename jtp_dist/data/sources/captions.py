"""A text file of labels beside each image."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from jtp_dist.data import labels
from jtp_dist.data.listing import Entry, Listing
from jtp_dist.data.sources.base import Encoding, PathSource, Recognised, Survey
from jtp_dist.data.walk import OTHER_FILES, Folder, images_under
from jtp_dist.errors import InputError
from jtp_dist.runtime import stop
from jtp_dist.storage import decoding

MAX_BYTES = 2**20
_FILES_NAMED = 3  # A warning names this many files, and counts the rest.


class CaptionsSource(PathSource):
    recognition_order = 30

    kind: Literal["captions"] = "captions"
    style: labels.Style = "auto"
    encoding: Encoding | None = None  # The encoding of the captions that are not UTF-8. None detects it.

    def read(self, root: Path, tag_names: Sequence[str]) -> Listing:
        folders, skipped = images_under(root, tag_names)
        listing = Listing(root, skipped=skipped)
        captions = [_captions_in(folder) for folder in folders]
        paths = [
            folder.prefix + name for folder, found in zip(folders, captions, strict=True) for name in found.values()
        ]
        if not paths:
            raise InputError(
                f"no image in {root} has a caption, such as img.txt, img.caption or img.jpg.txt. "
                'Add them, or use another "kind" of source.'
            )
        texts = _read_captions(paths, self.encoding, listing)
        style: str = self.style
        if style == "auto":
            style, warnings = labels.detect_style(texts, tag_names)
            listing.warnings += [f"{root}: {warning}" for warning in warnings]

        for folder, found in zip(folders, captions, strict=True):
            stop.check()
            for name, size, mtime in folder.images:
                text = texts.get(folder.prefix + found[name], "") if name in found else ""
                # An empty caption is one that nobody has written yet.
                listing.entries.append(Entry(folder.prefix + name, size, mtime, labels.split(text, style) or None))
        skipped[OTHER_FILES] -= len(set(paths))
        listing.skipped = +skipped
        return listing

    @classmethod
    def recognise(cls, survey: Survey) -> Recognised:
        # A few notes beside pictures that are sorted into folders do not make a captioned set.
        share = captioned_share(survey)
        is_flat = len(survey.folders[0].images) == survey.images
        return cls.at(survey.root) if share >= 0.2 or (share and is_flat) else []


def captioned_share(survey: Survey) -> float:
    """Return the fraction of the surveyed images that have a caption."""
    return sum(len(_captions_in(folder)) for folder in survey.folders) / survey.images


def _captions_in(folder: Folder) -> dict[str, str]:
    """Map the name of each image that has a caption to the caption's file name."""
    others = set(folder.others)
    found = {}
    for image in folder.images:
        for name in _caption_names(image.name):
            if name in others:
                found[image.name] = name
                break
    # Other spellings come second, so that `A.png` does not take the caption of `a.png`.
    unclaimed = {_folded(name): name for name in sorted(others.difference(found.values()))}
    for image in folder.images if unclaimed else ():
        names = [name for name in _caption_names(_folded(image.name)) if name in unclaimed]
        if names and image.name not in found:
            found[image.name] = unclaimed[names[0]]
    return found


def _caption_names(image: str) -> tuple[str, ...]:
    """List an image's possible captions, the best first. kohya keeps labels in `.txt`, and sentences in `.caption`."""
    stem = image.rpartition(".")[0]
    return f"{image}.txt", f"{stem}.txt", f"{image}.caption", f"{stem}.caption"


def _folded(name: str) -> str:
    return decoding.fold(decoding.name_as_text(name))


def _read_captions(paths: list[str], encoding: str | None, listing: Listing) -> dict[str, str]:
    """Return the text of each usable caption by path. Warn of unusable captions, and of unexpected encodings."""
    root = str(listing.root)
    texts = {}
    faults = []
    unexpected: dict[str, list[str]] = {}
    for path in dict.fromkeys(paths):
        stop.check()
        try:
            result = decoding.read_text(f"{root}/{path}", MAX_BYTES, encoding)
        except decoding.NotText as fault:
            faults.append(str(fault))
            continue
        texts[path] = result.text
        if result.encoding != (encoding or "utf-8") and not (result.encoding == "utf-8" and result.text.isascii()):
            unexpected.setdefault(result.encoding, []).append(path)
    if not any(map(str.strip, texts.values())):
        raise InputError(faults[0] if faults else f"every caption in {root} is empty. Write or export them again.")
    if faults:
        listing.warnings.append(f"{len(faults):,} unusable caption(s) leave their images unlabelled: {faults[0]}")
    for found, names in unexpected.items():
        more = f" and {len(names) - _FILES_NAMED:,} more" if len(names) > _FILES_NAMED else ""
        what = f"{root}: {', '.join(names[:_FILES_NAMED])}{more}"
        listing.warnings.append(
            f'{what}: read as {found}, and not as the source\'s "encoding". If that is wrong, save the text as UTF-8.'
            if encoding
            else decoding.encoding_warning(what, found)
        )
    return texts
