"""Find the libraries that a command will write, and open their ledger under their locks."""

import errno
import os
import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from jtp_dist.errors import InputError
from jtp_dist.inference.captions.ledger import Ledger
from jtp_dist.inference.captions.locator import folder_of
from jtp_dist.library.hashes import Hashes
from jtp_dist.library.written.finder import CaptionedFolder, check_replaced, records_above
from jtp_dist.library.written.record import lock_of
from jtp_dist.manifest.settings import Manifest
from jtp_dist.sources import walk
from jtp_dist.sources.captions import CaptionsSource
from jtp_dist.sources.listing import Skipped
from jtp_dist.sources.masks import without_masks
from jtp_dist.storage import files
from jtp_dist.workspace.paths import Workspace


@contextmanager
def open_ledger(
    manifest: Manifest, paths: Sequence[Path], out: Path | None, dry_run: bool, accepted: Collection[str] = ()
) -> Iterator[Ledger]:
    """Lock the libraries that hold `paths`, or else `out`. Labels in `accepted` may have been replaced wholesale."""
    while True:
        folders, homes = _survey(manifest, paths)
        homes = [out.resolve()] if out else homes
        with ExitStack() as held:
            roots = _written_roots(folders, homes)
            locked = set() if dry_run else {held.enter_context(_locked(root)) for root in sorted(roots)}
            if locked:  # Another write may have made captions and records in the meantime.
                folders, _ = _survey(manifest, paths)
                if _written_roots(folders, homes) != roots:
                    continue
            in_sight = records_above(homes).union(*(folder.record_roots() for folder in folders))
            ledger = Ledger(manifest, folders, homes, in_sight, locked)
            for folder, matches in zip(folders, ledger.matches, strict=True):
                check_replaced(matches, folder.source.path, accepted)
            yield ledger
            return


def _survey(manifest: Manifest, paths: Sequence[Path]) -> tuple[list[CaptionedFolder], list[Path]]:
    """List the given folders and the captions sources. Also returns the libraries of `paths`, the innermost first."""
    hashes = Hashes(Workspace.of(manifest).hashes)
    names = [tag.name for tag in manifest.tags]
    sources = {source.path.resolve(): source for source in manifest.sources if isinstance(source, CaptionsSource)}
    # By folder, whether those in it count too. They do not if only a file was given.
    given = {folder_of(path).resolve(): False for path in paths}
    given |= {path.resolve(): True for path in paths if path.is_dir()}
    outside = {root: deep for root, deep in given.items() if not any(map(root.is_relative_to, sources))}

    def listed(source: CaptionsSource, deep: bool) -> CaptionedFolder:
        walked = walk.walk(source.path, names)[0] if deep else [walk.list_folder(source.path)]
        empty = [folder for folder in walked if not folder.images]
        return CaptionedFolder(source, without_masks(walked, names, Skipped()) + empty, hashes)

    folders = [listed(CaptionsSource(path=root), deep) for root, deep in outside.items()]
    folders += [listed(source, deep=True) for source in sources.values()]
    written = [
        root
        for root in sources
        if any(path.is_relative_to(root) or (deep and root.is_relative_to(path)) for path, deep in given.items())
    ]
    return folders, sorted({*written, *outside}, reverse=True)


def _written_roots(folders: Sequence[CaptionedFolder], homes: Sequence[Path]) -> set[Path]:
    """The folders whose records a write may change, or whose writers could change the same captions."""
    inner = {root for folder in folders for root in folder.record_roots() if any(map(root.is_relative_to, homes))}
    return {*homes, *(root for root in inner | records_above(homes) if os.access(root / walk.RECORD_FOLDER, os.W_OK))}


@contextmanager
def _locked(root: Path) -> Iterator[Path]:
    lock = lock_of(root)
    with ExitStack() as held:
        try:
            held.enter_context(files.locked(lock, f"the captions of {root}"))
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EROFS):
                raise
            raise InputError(f"{lock.parent} may not be written to. Check its rights, or give --out.") from None
        try:
            yield root
        finally:
            if os.listdir(lock.parent) == [lock.name]:  # Nothing was written, so nothing is left behind.
                shutil.rmtree(lock.parent, ignore_errors=True)
