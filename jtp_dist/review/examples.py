"""Take in a folder of examples. Those that no source has are copied into the workspace, where every run finds them."""

from collections.abc import Container
from pathlib import Path
from typing import NamedTuple

from jtp_dist.errors import InputError
from jtp_dist.images import decoder
from jtp_dist.library.hashes import hash_bytes
from jtp_dist.sources.reading import read_image
from jtp_dist.sources.walk import IMAGE_SUFFIXES
from jtp_dist.storage import files
from jtp_dist.storage.decoding import name_as_text
from jtp_dist.storage.documents import Document
from jtp_dist.workspace.paths import Workspace

MOST_EXAMPLES = 1000


class Examples(NamedTuple):
    images: list[str]
    broken: list[str]  # The names of the other files, each with the reason.


class _RememberedFolders(Document):
    folders: list[Path] = []


def take_folder(folder: Path, library: Container[str], workspace: Workspace) -> Examples:
    """The images of a folder that a user named, each of which is about to become a positive."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder on the machine that runs review.")
    if inner := [name for name in files.names_in(folder) if (folder / name).is_dir()]:
        raise InputError(f'{folder} holds the folder "{inner[0]}". Name a folder that holds only examples of the tag.')
    paths = _images_in(folder)
    if not 0 < len(paths) <= MOST_EXAMPLES:
        raise InputError(f"{folder} holds {len(paths):,} images. Name a folder with 1 to {MOST_EXAMPLES:,}.")
    examples = _take(paths, library, workspace)
    if not examples.images:
        raise InputError(f"no image of {folder} can be read, such as {examples.broken[0]}.")
    return examples


def take_remembered_folders(library: Container[str], workspace: Workspace) -> None:
    """Format 3 stored only where the examples' folders were."""
    record = workspace.review / "examples.json"
    if (remembered := _RememberedFolders.read_if_intact(record)) and remembered.folders:
        _take([path for folder in remembered.folders for path in _images_in(folder)], library, workspace)
        absent = [folder for folder in remembered.folders if not folder.is_dir()]  # Their disks may come back.
        _RememberedFolders(folders=absent).write(record)


def _images_in(folder: Path) -> list[Path]:
    paths = [folder / name for name in files.names_in(folder) if not name.startswith(".")]
    return [path for path in paths if path.suffix[1:].lower() in IMAGE_SUFFIXES and path.is_file()]


def _take(paths: list[Path], library: Container[str], workspace: Workspace) -> Examples:
    examples = Examples([], [])
    for path in paths:
        try:
            content = read_image(path)
            decoder.thumbnail(content)
        except (OSError, decoder.Rejected) as error:
            examples.broken.append(name_as_text(f"{path.name} ({error})"))
            continue
        image = hash_bytes(content)
        if image not in library:
            files.write_bytes(workspace.examples / f"{image}{path.suffix}", content)
        examples.images.append(image)
    return examples
