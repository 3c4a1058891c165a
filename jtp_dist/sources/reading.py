"""Find and read images, wherever they lie. The path of an image in a tar is `shard.tar/member.jpg`.

`hashes_folder` is the workspace's, where tars' indexes are kept. Without it, each process scans a tar's headers once.
"""

import logging
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from jtp_dist.errors import InputError
from jtp_dist.images.formats import check_file_size
from jtp_dist.sources import tars, walk
from jtp_dist.sources.listing import Skipped
from jtp_dist.sources.masks import without_masks
from jtp_dist.sources.tars import Tar
from jtp_dist.storage import files

log = logging.getLogger(__name__)


class Location(NamedTuple):
    """Where an image's bytes are."""

    file: Path  # The image's own file, or its tar.
    offset: int
    size: int
    times: bytes  # Those of `file`.

    def read(self) -> bytes:
        def read() -> bytes:
            with self.file.open("rb") as file:
                file.seek(self.offset)
                return file.read(self.size)

        check_file_size(self.size)
        return files.retried(read, self.file)


def read_image(path: Path, hashes_folder: Path | None = None) -> bytes:
    """Return an image's bytes. Raise OSError as for any file, or Rejected if it is empty or past the size limit."""
    return locate(path, hashes_folder).read()


def locate(path: Path, hashes_folder: Path | None = None) -> Location:
    try:
        return Location(path, 0, *walk.stamp_of(files.retried(path.stat, path)))
    except NotADirectoryError:
        tar_path = tar_of(path)
        if tar_path is None:
            raise
    tar = Tar.open(tar_path, hashes_folder)
    return Location(tar_path, *tar.extent(str(path.relative_to(tar_path))), tar.stamp.times)


def tar_of(path: Path) -> Path | None:
    """Return the tar that an image's path leads into, or None for an ordinary path."""
    return next((parent for parent in path.parents if tars.is_tar(parent.name) and parent.is_file()), None)


def list_images(path: Path, tag_names: Sequence[str] = (), hashes_folder: Path | None = None) -> list[Path]:
    """List the images that a folder, a tar or one image's path stands for. A named file may have any suffix.

    Folders are searched as sources are. A folder without loose images stands for the images in its tars.
    """
    if path.is_dir():
        root = path
        folders, _ = walk.walk(root, tag_names)
        found = tars_in(folders)
    elif tars.is_tar(path.name) and path.is_file():
        root = path.parent
        folders = []
        found = [path.name]
    elif os.path.lexists(path) or _is_member(path, hashes_folder):
        return [path]
    else:
        raise InputError(f"{path} does not exist. Give image files, tars, or folders of them.")
    warnings: list[str] = []
    if not any(folder.images for folder in folders):
        folders, warnings = folders_in_tars(root, found, hashes_folder, Skipped())
    elif found:
        warnings.append(f"{path}: {len(found):,} tar(s) beside the images are not read unless named: {found[0]}")
    for warning in warnings:
        log.warning("%s", warning)
    unmasked = without_masks(folders, tag_names, Skipped())
    if images := [root / (folder.prefix + image.name) for folder in unmasked for image in folder.images]:
        return images
    raise InputError(f"{path} holds no images. Check the path; its disk may be unmounted.")


def _is_member(path: Path, hashes_folder: Path | None) -> bool:
    try:
        locate(path, hashes_folder)
    except OSError:
        return False
    return True


def tars_in(folders: Iterable[walk.Folder]) -> list[str]:
    """Return the tars' paths within the walked root. A compressed tar is left out if it lies beside its plain copy."""
    found = [folder.prefix + name for folder in folders for name in folder.others if tars.is_tar(name)]
    plain = set(found)
    return [
        path
        for path in found
        if not (tars.is_compressed(path) and path.rpartition(".")[0].removesuffix(".tar") + ".tar" in plain)
    ]


def folders_in_tars(
    root: Path, paths: Iterable[str], hashes_folder: Path | None, skipped: Skipped
) -> tuple[list[walk.Folder], list[str]]:
    """List tars under `root` as if each were a folder. Returns the folders and warnings, and adds to `skipped`."""
    folders = []
    warnings: list[str] = []
    for path in paths:
        try:
            tar = Tar.open(root / path, hashes_folder)
        except (FileNotFoundError, PermissionError) as error:
            raise InputError(f"{root / path} cannot be read: {error.strerror}. Check the path.") from None
        folders += walk.folders_of_members(f"{path}/", tar.members(), tar.stamp.times, skipped)
        warnings += filter(None, [tar.damage_warning()])
    return folders, warnings
