"""The folder of an export. A later export updates it, and never replaces or deletes a file that is the user's."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from jtp_dist.errors import InputError
from jtp_dist.library.hashes import hash_file
from jtp_dist.manifest.settings import Manifest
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

    def draft(self, name: str) -> Path:
        """The path at which to write the folder's file `name`."""
        self.names.append(name)
        (self.drafts / name).parent.mkdir(parents=True, exist_ok=True)
        return self.drafts / name

    def may_replace(self, name: str) -> bool:
        """Whether the file is missing, or is as an export left it."""
        path = self.folder / name
        return not path.exists() or (path.is_file() and hash_file(path) in self.earlier.get(name, ()))


def check_folder(folder: Path, manifest: Manifest) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Give a folder to export to.")
    sources = [("the source", source.protected_folder()) for source in manifest.sources]
    for what, protected in (*sources, ("the workspace", manifest.workspace)):
        if protected and folder.resolve().is_relative_to(protected.resolve()):
            raise InputError(f"{folder} lies inside {what} {protected}. Export to a folder outside it.")


@contextmanager
def updating(folder: Path, release: int) -> Iterator[Update]:
    """Yield an update to fill. Its files then replace those of the export before, each by one rename."""
    record = ExportRecord.read_if_intact(folder / RECORD)
    if record is None and (folder / RECORD).exists():
        raise InputError(f"{folder / RECORD} is not as export wrote it. Move it away, or export to another folder.")
    with files.draft(folder) as drafts:
        update = Update(folder, drafts, record.files if record else {})
        yield update
        new = {name: [hash_file(drafts / name)] for name in sorted(update.names)}
        both = {name: [*update.earlier.get(name, ()), *new.get(name, ())] for name in update.earlier | new}
        update.earlier = both
        if foreign := [name for name in new if not update.may_replace(name)]:
            raise InputError(
                f"{folder / foreign[0]} is not as export wrote it, and would be replaced. "
                "Move it away, or export to another folder."
            )
        # After a kill among the renames, the next export must know both the old and the new files as its own.
        ExportRecord(release=release, files=both).write(folder / RECORD)
        for name in new:
            (folder / name).parent.mkdir(exist_ok=True)
            files.publish(drafts / name, folder / name)
        for name in both.keys() - new.keys():
            # The record may have come with a download, so it is not trusted to stay inside the folder.
            if (folder / name).resolve().is_relative_to(folder.resolve()) and update.may_replace(name):
                (folder / name).unlink(missing_ok=True)
        ExportRecord(release=release, files=new).write(folder / RECORD)
