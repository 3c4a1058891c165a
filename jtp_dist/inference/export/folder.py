"""The folder of an export. A later export updates it, and never loses a file that is the user's or an app's."""

import filecmp
import itertools
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from jtp_dist.errors import InputError
from jtp_dist.library.hashes import hash_file
from jtp_dist.manifest.settings import Manifest
from jtp_dist.model.built_in import original_of
from jtp_dist.storage import files
from jtp_dist.storage.documents import Document

RECORD = "export.json"


class ExportRecord(Document):
    release: int
    files: dict[str, list[str]]  # Each file's hash. While an update is under way, its old hash too.


@dataclass
class Update:
    folder: Path
    drafts: Path
    earlier: dict[str, list[str]]
    names: list[str] = field(default_factory=list)
    kept: list[Path] = field(default_factory=list)

    def draft(self, name: str) -> Path:
        """The path at which to write the folder's file `name`."""
        self.names.append(name)
        (self.drafts / name).parent.mkdir(parents=True, exist_ok=True)
        return self.drafts / name

    def may_replace(self, name: str) -> bool:
        """Whether the file is missing, or is as an export left it."""
        return not (self.folder / name).exists() or is_as_exported(self.folder, name, self.earlier)


def is_as_exported(folder: Path, name: str, hashes: dict[str, list[str]]) -> bool:
    return name in hashes and (folder / name).is_file() and hash_file(folder / name) in hashes[name]


def apps_own(folder: Path, name: str) -> Path | None:
    """The file as the app had it, which an earlier export may have set aside."""
    path = original_of(folder / name) if is_as_exported(folder, name, _exported(folder)) else folder / name
    return path if path.is_file() else None


def check_folder(folder: Path, manifest: Manifest) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Give a folder to export to.")
    sources = [("the source", source.protected_folder()) for source in manifest.sources]
    for what, protected in (*sources, ("the workspace", manifest.workspace)):
        if protected and folder.resolve().is_relative_to(protected.resolve()):
            raise InputError(f"{folder} lies inside {what} {protected}. Export to a folder outside it.")


@contextmanager
def updating(folder: Path, release: int, keep_originals: bool) -> Iterator[Update]:
    """Yield an update to fill. Its files then replace those of the export before, each by one rename.

    Any other file in their way is an error, or with `keep_originals` is copied first.
    """
    earlier = _exported(folder)
    with files.draft(folder) as drafts:
        update = Update(folder, drafts, earlier)
        yield update
        new = {name: [hash_file(drafts / name)] for name in sorted(update.names)}
        both = {name: [*update.earlier.get(name, ()), *new.get(name, ())] for name in update.earlier | new}
        update.earlier = both
        for path in (folder / name for name in new if not update.may_replace(name)):
            if not (keep_originals and path.is_file()):
                raise InputError(
                    f"{path} is not as export wrote it, and would be replaced. "
                    "Move it away, or export to another folder."
                )
            update.kept.append(_keep(path))
        # After a kill among the renames, the next export must know both the old and the new files as its own.
        ExportRecord(release=release, files=both).write(folder / RECORD)
        for name in new:
            with files.draft((folder / name).parent) as beside:  # An app's `models` is often a link to another disk.
                shutil.move(drafts / name, beside)
                files.publish(beside, folder / name)
        for name in both.keys() - new.keys():
            path = folder / name
            # The record may have come with a download, so it is not trusted to stay inside the folder.
            if path.resolve().is_relative_to(folder.resolve()) and update.may_replace(name):
                path.unlink(missing_ok=True)
                if original_of(path).is_file():
                    original_of(path).rename(path)
        ExportRecord(release=release, files=new).write(folder / RECORD)


def _exported(folder: Path) -> dict[str, list[str]]:
    record = ExportRecord.read_if_intact(folder / RECORD)
    if record is None and (folder / RECORD).exists():
        raise InputError(f"{folder / RECORD} is not as export wrote it. Move it away, or export to another folder.")
    return record.files if record else {}


def _keep(path: Path) -> Path:
    """Copy an app's file aside. If the app has changed it since an earlier export, the older copy gets a number."""
    original = original_of(path)
    if original.exists() and filecmp.cmp(path, original, shallow=False):
        return original
    with files.draft(path.parent) as copy:
        shutil.copy2(path, copy)
        if original.exists():
            numbered = (Path(f"{original}.{number}") for number in itertools.count(1))
            original.rename(next(older for older in numbered if not older.exists()))
        files.publish(copy, original)
    return original
