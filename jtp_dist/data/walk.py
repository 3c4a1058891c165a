"""Find the images under a folder, in a fixed order, and count what is passed over."""

import errno
import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from jtp_dist.data.labels import normalise
from jtp_dist.errors import InputError
from jtp_dist.runtime import stop
from jtp_dist.storage import files
from jtp_dist.storage.decoding import name_as_text

# A format that the decoder lacks is listed too, so that its files are rejected by name and do not just vanish.
IMAGE_SUFFIXES = frozenset(
    {"apng", "avif", "bmp", "gif", "heic", "heif", "jfif", "jpe", "jpeg", "jpg", "jxl", "png", "tif", "tiff", "webp"}
)
CLASS_FOLDERS = ("positive", "negative")
OTHER_FILES = "other files"
# Folders that all link to each other have more paths than can be listed. One that every tag links to is fine.
MAX_PATHS_TO_A_FOLDER = 10_000

_VIDEO_SUFFIXES = frozenset({"avi", "flv", "m4v", "mkv", "mov", "mp4", "mpeg", "mpg", "ogv", "swf", "webm", "wmv"})
_SYSTEM_FILES = frozenset({"desktop.ini", "ehthumbs.db", "icon\r", "thumbs.db"})
_SYSTEM_FOLDERS = frozenset(
    {"#recycle", "$recycle.bin", "@eadir", "__macosx", "lost+found", "system volume information"}
)
_BROKEN_LINK = (errno.ENOENT, errno.ELOOP, errno.ENOTDIR)
_Identity = tuple[int, int]  # Device and inode.


class File(NamedTuple):
    name: str
    size: int
    mtime_ns: int


class Folder(NamedTuple):
    prefix: str  # Relative to the root: "" or "a/b/".
    images: list[File]
    others: list[str]  # The names of the files that were counted under OTHER_FILES.

    @property
    def names(self) -> list[str]:
        """The folders from the root to here, as text."""
        return name_as_text(self.prefix).split("/")[:-1]


@dataclass
class _Content:
    images: list[File] = field(default_factory=list)
    others: list[str] = field(default_factory=list)
    folders: list[tuple[str, _Identity]] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)


def walk(root: Path, tag_names: Iterable[str] = ()) -> tuple[list[Folder], Counter[str]]:
    """Every folder under `root`, once for each path to it, and the counts of what was skipped, by reason.

    A folder named after one of `tag_names` is entered even if it looks like clutter, as `.hack` does.
    """
    try:
        return _walk(root, set(map(normalise, tag_names)))
    except OSError as error:
        what = error.filename or root
        if isinstance(error, FileNotFoundError):
            raise InputError(f"{what} does not exist. Check the path; its disk may be unmounted.") from None
        raise InputError(f"{what} cannot be read: {error.strerror}. Check the path, its rights and its disk.") from None


def _walk(root: Path, tags: set[str]) -> tuple[list[Folder], Counter[str]]:
    found: list[Folder] = []
    skipped, visits = Counter[str](), Counter[_Identity]()
    contents: dict[_Identity, _Content] = {}
    # A link to a folder above the root is a loop too, and one that would bring in the root's neighbours.
    top, *above = (_identity(files.retried(folder.stat, folder)) for folder in (root, *root.resolve().parents))
    waiting = [("", top, frozenset(above))]
    while waiting:
        prefix, identity, ancestors = waiting.pop()
        path = f"{root}/{prefix}"
        visits[identity] += 1
        if visits[identity] > MAX_PATHS_TO_A_FOLDER:
            raise InputError(
                f"{os.path.realpath(path)} is reached by over {MAX_PATHS_TO_A_FOLDER:,} paths from {root}, "
                "which is the limit. Remove the links that lead from folder to folder."
            )
        if identity not in contents:
            contents[identity] = files.retried(partial(_scan, path), path)
        content = contents[identity]
        if prefix and (reason := _ours_or_the_trainers(prefix, content)):
            skipped[reason] += 1
            continue
        if visits[identity] == 1:
            skipped += content.skipped
        found.append(Folder(prefix, content.images, content.others))
        ancestors |= {identity}
        for name, inner in reversed(content.folders):
            if inner in ancestors:
                skipped["link loops"] += 1
            elif (reason := _clutter(name, prefix, content)) and not (
                normalise(name_as_text(name)) in tags and name != "checkpoints"
            ):
                skipped[reason] += 1
            else:
                waiting.append((f"{prefix}{name}/", inner, ancestors))
    return found, skipped


def _clutter(name: str, prefix: str, parent: _Content) -> str | None:
    """Why a folder is not entered. It may well be unreadable."""
    if name.startswith(".") or name.lower() in _SYSTEM_FOLDERS:
        return "system folders"
    if name == "_cache":
        return "folders of the single-tag trainer"
    if name == "checkpoints":
        around = [*prefix.split("/"), *(sibling for sibling, _ in parent.folders)]
        if any(other.lower() in CLASS_FOLDERS for other in around):
            return "folders of the single-tag trainer"
    return None


def _ours_or_the_trainers(prefix: str, content: _Content) -> str | None:
    if "workspace.json" in content.others:
        return "workspaces"
    if f"/{prefix}".endswith("/checkpoints/") and any(name.endswith(".pt") for name in content.others):
        return "folders of the single-tag trainer"
    return None


def _scan(path: str) -> _Content:
    content = _Content()
    with os.scandir(path) as scanned:
        entries = sorted(scanned, key=lambda entry: os.fsencode(entry.name))  # Bytes sort alike in every locale.
    for entry in entries:
        stop.check()
        name = entry.name
        suffix = name.rpartition(".")[2].lower() if "." in name else ""
        try:
            if entry.is_symlink():
                entry.stat()
            if entry.is_dir():
                content.folders.append((name, _identity(entry.stat())))
            elif name.startswith(".") or name.lower() in _SYSTEM_FILES or not entry.is_file():
                content.skipped["system files"] += 1
            elif suffix in IMAGE_SUFFIXES:
                status = entry.stat()
                content.images.append(File(name, status.st_size, status.st_mtime_ns))
            elif suffix in _VIDEO_SUFFIXES:
                content.skipped["videos"] += 1
            else:
                content.others.append(name)
                content.skipped[OTHER_FILES] += 1
        except OSError as error:
            if error.errno not in _BROKEN_LINK:
                raise
            content.skipped["broken links" if entry.is_symlink() else "files that vanished"] += 1
    return content


def _identity(status: os.stat_result) -> _Identity:
    return status.st_dev, status.st_ino


def images_under(root: Path, tag_names: Iterable[str]) -> tuple[list[Folder], Counter[str]]:
    """As `walk`, for a source. One without images is an error, so that an empty mount point is not an empty night."""
    folders, skipped = walk(root, tag_names)
    if not any(folder.images for folder in folders):
        raise InputError(f"{root} holds no images. Check the path; its disk may be unmounted.")
    return [folder for folder in folders if folder.images], skipped
