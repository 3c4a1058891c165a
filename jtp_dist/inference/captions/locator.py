"""Which caption file belongs to an image, where its new version goes, and how the captions around it are written."""

import functools
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from jtp_dist.images.decoder import Rejected
from jtp_dist.inference.captions.edit import Habits
from jtp_dist.manifest.settings import Manifest
from jtp_dist.sources.captions import CaptionsSource
from jtp_dist.sources.reading import locate, tar_of
from jtp_dist.sources.sidecars import MAX_BYTES, is_caption, sidecars_of
from jtp_dist.sources.tars import Tar
from jtp_dist.sources.walk import IMAGE_SUFFIXES, File, Folder
from jtp_dist.sources.webdataset import sidecars_by_key
from jtp_dist.storage import decoding, files
from jtp_dist.workspace.paths import Workspace
from jtp_dist.workspace.styles import with_kept_styles

_SAMPLE = 1000  # Captions from which a library's habits are told.
_FOLDERS_KEPT = 16


class Refused(Exception):
    """The image's caption must be left alone, for this reason."""


class CaptionFile(NamedTuple):
    own: Path  # The caption beside the image, which need not exist.
    target: Path  # The same, or its mirror under --out.
    habits: Habits


class _FolderNames(NamedTuple):
    real: Path
    sidecars: dict[str, tuple[str, ...]]  # By image.
    users: Counter[str]  # By sidecar, the number of its images.
    stems: Counter[str]  # The number of images with each folded stem.


class CaptionLocator:
    def __init__(
        self,
        manifest: Manifest,
        paths: Sequence[Path],
        out: Path | None,
        tags: Collection[str],
        read_owned: Callable[[Path], bytes | None],
    ) -> None:
        """`out` mirrors the deepest folder that holds all `paths`. `read_owned` reads a caption without our tags."""
        self._tags = tags
        self._out = out and out.resolve()
        self._read_owned = read_owned
        self._hashes = Workspace.of(manifest).hashes
        folders = [os.path.abspath(folder_of(path)) for path in paths]
        self._common = Path(os.path.commonpath(folders))
        self._libraries: dict[Path, CaptionsSource | None] = dict.fromkeys(Path(folder).resolve() for folder in folders)
        self._libraries |= {s.path.resolve(): s for s in with_kept_styles(manifest) if isinstance(s, CaptionsSource)}
        self._style = functools.cache(self._read_style)
        self._style_in = functools.lru_cache(_FOLDERS_KEPT)(self._find_style)
        self._names = functools.lru_cache(_FOLDERS_KEPT)(self._read_names)

    def of(self, image: Path) -> CaptionFile:
        image = Path(os.path.abspath(image))
        if not self._out and not image.parent.is_dir():
            raise Refused("it lies in a tar, which is never changed. Give --out")
        names = self._names(image.parent)
        habits, keeps_suffix = self._style_in(image.parent)
        name = next(filter(is_caption, names.sidecars.get(image.name, ())), None)
        if name and names.users[name] > 1:
            raise Refused(f"another image shares {name}. Give each its own caption, as {image.name}.txt")
        if name is None:
            is_alone = names.stems[decoding.fold(image.stem)] <= 1 and _is_image(image.name)
            name = f"{image.stem if is_alone and not keeps_suffix else image.name}.txt"
        own = names.real / name
        return CaptionFile(own, self._out / image.parent.relative_to(self._common) / name if self._out else own, habits)

    def read(self, caption: Path) -> bytes | None:
        """Read an image's own caption, which may be a member of its tar."""
        if caption.parent.is_dir():
            return read_caption(caption)
        try:
            return locate(caption, self._hashes).read()
        except (FileNotFoundError, Rejected):  # It is missing or empty.
            return None

    def _read_names(self, folder: Path) -> _FolderNames:
        if tar := tar_of(folder / "member"):
            members = (tar / name for name, _ in Tar.open(tar, self._hashes).members())
            names = [member.name for member in members if member.parent == folder]
            images = [File(name, 0, b"") for name in names if _is_image(name)]
            by_key = sidecars_by_key(Folder("", images, [name for name in names if not _is_image(name)]))
            keyed = {os.path.splitext(name)[0]: (member,) for name, member in by_key.items() if is_caption(name)}
            sidecars = _sidecars_among(names) | keyed
        else:
            names = files.names_in(folder)
            sidecars = _sidecars_among(names)
        stems = Counter(decoding.fold(name.rpartition(".")[0]) for name in names if _is_image(name))
        return _FolderNames(folder.resolve(), sidecars, Counter(chain.from_iterable(sidecars.values())), stems)

    def _find_style(self, folder: Path) -> tuple[Habits, bool]:
        """An image in a source follows the whole source, since that is read in one style."""
        if tar_of(folder / "member"):
            return self._style(folder)
        around = [place for path in (folder.resolve(), folder) for place in (path, *path.parents)]
        known = [place for place in around if place in self._libraries]
        return self._style(next((place for place in known if self._libraries[place]), [*known, folder][0]))

    def _read_style(self, root: Path) -> tuple[Habits, bool]:
        """A library's habits, and whether most of its captions are named like `a.png.txt`."""
        sample = dict(islice(self._captions_under(root), _SAMPLE))
        keeps_suffix = 2 * sum(_is_image(os.path.splitext(path)[0]) for path in sample) > len(sample)
        return Habits.of(sample, self._libraries.get(root) or CaptionsSource(path=root), self._tags), keeps_suffix

    def _captions_under(self, root: Path) -> Iterator[tuple[str, bytes]]:
        read = self._read_owned if root.is_dir() else self.read
        for folder in _folders_under(root) if root.is_dir() else [root]:
            for name in filter(is_caption, chain.from_iterable(self._names(folder).sidecars.values())):
                with suppress(Refused):
                    if (content := read(folder / name)) is not None:
                        yield str(folder / name), content


def folder_of(path: Path) -> Path:
    """The folder that was given, or the one that holds the given image or tar."""
    return path if path.is_dir() else (tar_of(path) or path).parent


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


def _folders_under(root: Path) -> Iterator[Path]:
    for folder, inner, _ in os.walk(root):
        inner[:] = sorted(name for name in inner if not name.startswith("."))
        yield Path(folder)


def _sidecars_among(names: Sequence[str]) -> dict[str, tuple[str, ...]]:
    return sidecars_of(filter(_is_image, names), names)


def _is_image(name: str) -> bool:
    return os.path.splitext(name)[1][1:].lower() in IMAGE_SUFFIXES
