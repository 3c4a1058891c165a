"""Folders of examples from which new tags start. They are remembered until the manifest lists them as sources."""

from pathlib import Path

from jtp_dist.errors import InputError
from jtp_dist.manifest.settings import Manifest
from jtp_dist.sources.walk import IMAGE_SUFFIXES
from jtp_dist.storage import files
from jtp_dist.storage.documents import Document
from jtp_dist.workspace.paths import Workspace

MOST_EXAMPLES = 1000


class ExampleFolders(Document):
    folders: list[Path] = []


def images_in(folder: Path) -> list[Path]:
    paths = [folder / name for name in files.names_in(folder)]
    return [path for path in paths if path.suffix[1:].lower() in IMAGE_SUFFIXES and path.is_file()]


def checked_images_in(folder: Path) -> list[Path]:
    """The images of a folder that a user named, each of which is about to become a positive."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder on the machine that runs review.")
    if inner := [name for name in files.names_in(folder) if (folder / name).is_dir()]:
        raise InputError(f'{folder} holds the folder "{inner[0]}". Name a folder that holds only examples of the tag.')
    images = images_in(folder)
    if not 0 < len(images) <= MOST_EXAMPLES:
        raise InputError(f"{folder} holds {len(images):,} images. Name a folder with 1 to {MOST_EXAMPLES:,}.")
    return images


def unlisted_folders(manifest: Manifest) -> list[Path]:
    """The remembered folders that still have images, and that no source covers."""
    demo = Workspace.of(manifest).demo
    roots = [source.root(demo).resolve() for source in manifest.sources if source.kind != "folders"]
    folders = _remembered(manifest)
    return [f for f in folders if images_in(f) and not any(f.resolve().is_relative_to(root) for root in roots)]


def remember(manifest: Manifest, folder: Path) -> None:
    ExampleFolders(folders=list(dict.fromkeys([*_remembered(manifest), folder]))).write(_record(manifest))


def _remembered(manifest: Manifest) -> list[Path]:
    return (ExampleFolders.read_if_intact(_record(manifest)) or ExampleFolders()).folders


def _record(manifest: Manifest) -> Path:
    return Workspace.of(manifest).review / "examples.json"
