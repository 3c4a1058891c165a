"""Find the images under a folder, in a fixed order, and name the files and folders that are skipped."""

import errno
import os
import re
import struct
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from jtp_dist.errors import InputError
from jtp_dist.runtime import stop
from jtp_dist.sources.labels import normalise
from jtp_dist.sources.listing import Skipped
from jtp_dist.storage import files
from jtp_dist.storage.decoding import name_as_text

# A format that the decoder lacks is listed too, so that its files are rejected by name and do not just vanish.
IMAGE_SUFFIXES = frozenset(
    {"apng", "avif", "bmp", "gif", "heic", "heif", "jfif", "jpe", "jpeg", "jpg", "jxl", "png", "tif", "tiff", "webp"}
)
CLASS_FOLDERS = ("positive", "negative")
OTHER_FILES = "other files"
RECORD_FOLDER = ".jtp-dist"  # It says which tags `predict` wrote into the captions around it.
CAPTION_DRAFT = f"{files.DRAFT_PREFIX}caption-"
TIMES = struct.Struct("<QQ")  # mtime and ctime in nanoseconds. Packed, since a library has millions.
# Folders that all link to each other have more paths than can be listed. The limit allows a link from each tag.
MAX_PATHS_TO_A_FOLDER = 10_000

_VIDEO_SUFFIXES = frozenset({"avi", "flv", "m4v", "mkv", "mov", "mp4", "mpeg", "mpg", "ogv", "swf", "webm", "wmv"})
_SYSTEM_FILES = frozenset({"desktop.ini", "ehthumbs.db", "icon\r", "thumbs.db"})
# Systems put a mark before the names of their bins, snapshots and previews. `@artist` and `#fox` have one too.
_SYSTEM_FOLDER = re.compile(
    r"""[@#$~](.*[\W_])?(recycled?|recyclebin|trash|(share)?snap(shot)?s?|gmt-\d{4}|eadir|thumb(nail)?s?|transcode|tmp)
        ([\W_].*)?
    | (network\ )?trash\ ?(folder|box) | recycle(r|\ bin) | system\ volume\ information | temporary\ items
    | __macosx | lost\+found | found\.\d{3} | backups\.backupdb | \..*""",
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)
_BROKEN_LINK = (errno.ENOENT, errno.ELOOP, errno.ENOTDIR)
_Identity = tuple[int, int]  # Device and inode.


class Stamp(NamedTuple):
    """What shows that a file has changed, without reading it."""

    size: int
    times: bytes


class File(NamedTuple):
    name: str
    size: int
    times: bytes


def times_of(status: os.stat_result) -> bytes:
    """Pack a file's mtime and ctime. A copy can keep the mtime of the file that it replaces, but never its ctime."""
    return TIMES.pack(status.st_mtime_ns % 2**64, status.st_ctime_ns % 2**64)


def stamp_of(status: os.stat_result) -> Stamp:
    return Stamp(status.st_size, times_of(status))


class Folder(NamedTuple):
    prefix: str  # Relative to the root: "" or "a/b/".
    images: list[File]
    others: list[str]  # The names of the files that were counted under OTHER_FILES.

    @property
    def names(self) -> list[str]:
        """The decoded names of the folders that lead from the root to this one."""
        return name_as_text(self.prefix).split("/")[:-1]


@dataclass
class _Content:
    images: list[File] = field(default_factory=list)
    folders: list[tuple[str, _Identity]] = field(default_factory=list)
    skipped: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # Names, by reason.

    @property
    def others(self) -> list[str]:
        return self.skipped.get(OTHER_FILES, [])


def walk(root: Path, tag_names: Iterable[str] = ()) -> tuple[list[Folder], Skipped]:
    """List every folder under `root`, once for each path to the folder, and name what was skipped, by reason.

    A folder that is named after one of `tag_names` is entered even if it looks like clutter, as `.hack` does.
    """
    try:
        return _walk(root, set(map(normalise, tag_names)))
    except OSError as error:
        what = error.filename or root
        if isinstance(error, FileNotFoundError):
            raise InputError(f"{what} does not exist. Check the path; its disk may be unmounted.") from None
        raise InputError(f"{what} cannot be read: {error.strerror}. Check the path, its rights and its disk.") from None


def list_folder(path: Path) -> Folder:
    """List one folder, without those in it."""
    content = files.retried(partial(_scan, str(path)), path)
    return Folder("", content.images, content.others)


def _walk(root: Path, tags: set[str]) -> tuple[list[Folder], Skipped]:
    found: list[Folder] = []
    skipped = Skipped()
    visits = Counter[_Identity]()
    contents: dict[_Identity, _Content] = {}
    # A link to a folder above the root counts as a loop too, because it would bring in the root's neighbours.
    top, *above = (_identity(files.retried(folder.stat, folder)) for folder in (root, *root.resolve().parents))
    stack = [("", top, frozenset(above))]
    while stack:
        prefix, identity, ancestors = stack.pop()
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
        if prefix and (reason := _skip_by_content(prefix, content)):
            skipped.add(reason, prefix)
            continue
        if visits[identity] == 1:
            for why, names in content.skipped.items():
                skipped.add(why, *(prefix + name for name in names))
        found.append(Folder(prefix, content.images, content.others))
        ancestors |= {identity}
        for name, inner in reversed(content.folders):
            if inner in ancestors:
                skipped.add("link loops", f"{prefix}{name}/")
            elif (reason := _skip_by_name(name, prefix, content)) and not (
                normalise(name_as_text(name)) in tags and name != "checkpoints"
            ):
                skipped.add(reason, f"{prefix}{name}/")
            else:
                stack.append((f"{prefix}{name}/", inner, ancestors))
    return found, skipped


def _skip_by_name(name: str, prefix: str, parent: _Content) -> str | None:
    """Return the reason to skip a folder without listing it, or None. Such folders are often unreadable."""
    if _SYSTEM_FOLDER.fullmatch(name):
        return "system folders"
    if name == "_cache":
        return "folders of the single-tag trainer"
    if name == "checkpoints":
        around = [*prefix.split("/"), *(sibling for sibling, _ in parent.folders)]
        if any(other.lower() in CLASS_FOLDERS for other in around):
            return "folders of the single-tag trainer"
    return None


def _skip_by_content(prefix: str, content: _Content) -> str | None:
    """Return the reason to skip a listed folder that is a workspace or holds checkpoints, or None."""
    if "workspace.json" in content.others:
        return "workspaces"
    if "CACHEDIR.TAG" in content.others:  # The standard mark of a program's cache.
        return "system folders"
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
        if name == RECORD_FOLDER or name.startswith(CAPTION_DRAFT):  # Not even counted, so a write changes no report.
            continue
        try:
            if entry.is_symlink():
                entry.stat()
            if entry.is_dir():
                content.folders.append((name, _identity(entry.stat())))
            elif reason := _skip_file(name) if entry.is_file() else "system files":
                content.skipped[reason].append(name)
            else:
                status = entry.stat()
                content.images.append(File(name, status.st_size, times_of(status)))
        except OSError as error:
            if error.errno not in _BROKEN_LINK:
                raise
            content.skipped["broken links" if entry.is_symlink() else "files that vanished"].append(name)
    return content


def _skip_file(name: str) -> str | None:
    """Return the reason to skip a file, or None for an image."""
    lower = name.lower()
    stem, _, suffix = lower.rpartition(".")
    if name.startswith(".") or lower in _SYSTEM_FILES:
        return "system files"
    if stem and suffix in IMAGE_SUFFIXES:
        return None
    return "videos" if stem and suffix in _VIDEO_SUFFIXES else OTHER_FILES


def folders_of_members(prefix: str, members: Iterable[tuple[str, int]], times: bytes, skipped: Skipped) -> list[Folder]:
    """Sort an archive's members, each a path and a size, into folders as a walk would. Adds to `skipped`."""
    folders: dict[str, Folder] = {}
    for path, size in members:
        *parents, name = path.split("/")
        inner = prefix + path.removesuffix(name)
        folder = folders.get(inner) or folders.setdefault(inner, Folder(inner, [], []))
        if reason := "system files" if any(map(_SYSTEM_FOLDER.fullmatch, parents)) else _skip_file(name):
            skipped.add(reason, prefix + path)
            if reason == OTHER_FILES:
                folder.others.append(name)
        else:
            folder.images.append(File(name, size, times))
    return list(folders.values())


def _identity(status: os.stat_result) -> _Identity:
    return status.st_dev, status.st_ino
