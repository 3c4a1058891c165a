"""Which caption file belongs to an image, where its new version goes, and how the captions around it are written."""

import functools
import os
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from jtp_dist.errors import InputError
from jtp_dist.inference.captions.edit import Habits
from jtp_dist.manifest.settings import Manifest
from jtp_dist.sources.captions import CaptionsSource
from jtp_dist.sources.listing import Entry, Listing
from jtp_dist.sources.reading import tar_of
from jtp_dist.sources.sidecars import MAX_BYTES, is_caption, label_from_sidecars, sidecars_of
from jtp_dist.sources.walk import IMAGE_SUFFIXES
from jtp_dist.storage import decoding, files

_SAMPLE = 1000  # Captions from which a library's habits are told.
_FOLDERS_KEPT = 16


class Refused(Exception):
    """The image's caption must be left alone, for this reason."""


class CaptionFile(NamedTuple):
    own: Path  # The caption beside the image, which need not exist.
    target: Path  # The same, or its mirror under --out.
    habits: Habits
    others: tuple[str, ...] = ()  # The names of the image's other sidecars, such as a downloader's JSON.


class _FolderNames(NamedTuple):
    real: Path
    sidecars: dict[str, tuple[str, ...]]  # By image.
    users: Counter[str]  # By sidecar, the number of its images.
    stems: Counter[str]  # The number of images with each folded stem.


class CaptionLocator:
    def __init__(self, manifest: Manifest, paths: Sequence[Path], out: Path | None, tags: Collection[str]) -> None:
        """`paths` are as the user gave them. `out` mirrors the deepest folder that holds them all."""
        if out and out.exists() and not out.is_dir():
            raise InputError(f"--out: {out} is a file. Give a folder.")
        self._tags = tags
        self._out = out and out.resolve()
        folders = [os.path.abspath(path if path.is_dir() else (tar_of(path) or path).parent) for path in paths]
        self._common = Path(os.path.commonpath(folders))
        self._libraries: dict[Path, CaptionsSource | None] = dict.fromkeys(Path(folder).resolve() for folder in folders)
        sources = {s.path.resolve(): s for s in manifest.sources if isinstance(s, CaptionsSource)}
        self._libraries |= sources
        self._habits = functools.cache(self._read_habits)
        self._habits_in = functools.lru_cache(_FOLDERS_KEPT)(self._find_habits)
        self._names = functools.lru_cache(_FOLDERS_KEPT)(_read_names)

    def of(self, image: Path) -> CaptionFile:
        image = Path(os.path.abspath(image))
        if not image.parent.is_dir():
            if not self._out:
                raise Refused("it lies in a tar, which is never changed. Give --out")
            mirror = self._out / image.relative_to(self._common).with_suffix(".txt")
            return CaptionFile(mirror, mirror, self._habits_in(image.parent))
        names = self._names(image.parent)
        sidecars = names.sidecars.get(image.name, ())
        name = next(filter(is_caption, sidecars), None)
        if name and names.users[name] > 1:
            raise Refused(f"another image shares {name}. Give each its own caption, as {image.name}.txt")
        if name is None:
            is_alone = names.stems[decoding.fold(image.stem)] <= 1 and _is_image(image.name)
            name = f"{image.stem if is_alone else image.name}.txt"
        own = names.real / name
        target = self._out / image.parent.relative_to(self._common) / name if self._out else own
        return CaptionFile(
            own, target, self._habits_in(image.parent), tuple(other for other in sidecars if other != name)
        )

    def _find_habits(self, folder: Path) -> Habits:
        """An image in a source follows the whole source, since that is read in one style."""
        around = [place for path in (folder.resolve(), folder) for place in (path, *path.parents)]
        known = [place for place in around if place in self._libraries]
        return self._habits(next((place for place in known if self._libraries[place]), [*known, folder][0]))

    def _read_habits(self, root: Path) -> Habits:
        source = self._libraries.get(root)
        sample = dict(islice(_captions_under(root), _SAMPLE))
        return Habits.of(sample, source or CaptionsSource(path=root), self._tags, trains=bool(source and not self._out))


def read_caption(path: Path) -> bytes | None:
    """Return a caption's bytes, or None if there is no such file."""
    try:
        if files.retried(path.stat, path).st_size > MAX_BYTES:
            raise Refused(f"{path} is too large for a caption")
        return files.read_bytes(path)
    except FileNotFoundError:
        return None
    except (PermissionError, IsADirectoryError, NotADirectoryError) as error:
        raise Refused(f"{path} cannot be read: {error.strerror}") from None


def labels_elsewhere(caption: CaptionFile, image: str, tags: Sequence[str], with_caption: bool) -> set[str]:
    """The labels that a source reads in an image's other sidecars, when the image has a caption or has none."""

    def read(name: str) -> bytes:
        return (read_caption(caption.own.with_name(name)) or b"") if name in caption.others else b""

    listing = Listing(caption.own.parent, entries=[Entry(image, 0, b"", None)])
    with suppress(InputError):  # They hold no labels.
        names = [*caption.others, caption.own.name] if with_caption else list(caption.others)
        label_from_sidecars(listing, names, caption.habits.source, tags, read)
    return set(listing.entries[0].labels or ())


def _captions_under(root: Path) -> Iterator[tuple[str, bytes]]:
    for folder, inner, names in os.walk(root):
        inner[:] = sorted(name for name in inner if not name.startswith("."))
        for name in filter(is_caption, chain.from_iterable(_sidecars_among(sorted(names)).values())):
            with suppress(Refused):
                yield os.path.join(folder, name), read_caption(Path(folder, name)) or b""


def _read_names(folder: Path) -> _FolderNames:
    names = files.names_in(folder)
    sidecars = _sidecars_among(names)
    stems = Counter(decoding.fold(name.rpartition(".")[0]) for name in names if _is_image(name))
    return _FolderNames(folder.resolve(), sidecars, Counter(chain.from_iterable(sidecars.values())), stems)


def _sidecars_among(names: Sequence[str]) -> dict[str, tuple[str, ...]]:
    return sidecars_of(filter(_is_image, names), names)


def _is_image(name: str) -> bool:
    return os.path.splitext(name)[1][1:].lower() in IMAGE_SUFFIXES
