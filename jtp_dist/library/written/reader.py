"""Give a captions source the captions as their owner made them."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from jtp_dist.errors import Stopped
from jtp_dist.library.hashes import Hashes
from jtp_dist.library.pixels import PixelIndex
from jtp_dist.library.written import finder
from jtp_dist.library.written.record import lock_of
from jtp_dist.library.written.text import owned_bytes
from jtp_dist.runtime import stop
from jtp_dist.sources.captions import CaptionsSource
from jtp_dist.sources.walk import RECORD_FOLDER, Folder
from jtp_dist.storage import files

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.2


class OwnedCaptions:
    """It takes no lock and writes only into the workspace, so a library may be read-only."""

    def __init__(self, copies: Path, hashes: Hashes, canonical: Callable[[str], str] = str) -> None:
        self._copies = copies
        self._hashes = hashes
        self._canonical = canonical
        self._states: list[tuple[finder.CaptionedFolder, object]] = []
        self.written = defaultdict[str, dict[str, int]](
            dict
        )  # By canonical label and image, the release that wrote it.

    def __call__(self, source: CaptionsSource, folders: Sequence[Folder]) -> dict[str, bytes | None]:
        """The owner's bytes of each caption that holds our tags, by its path in the source. None if we created it."""
        folder = finder.CaptionedFolder(source, folders, self._hashes)
        self._states.append((folder, _state(folder)))
        known = finder.Finder(folder.record_roots(), self._copies, PixelIndex(self._hashes.folder), self._canonical)
        matches = known.match(folder)
        finder.check_lost(matches, source.path)
        finder.check_replaced(matches, source.path)
        finder.check_dangling(known, folder, matches)
        outdated = {record.id for record in known.records if record.lost}
        for record in known.near:
            if record.id not in outdated:
                record.keep_copy(self._copies)
        for caption, _, written, _ in matches:
            for label, tag in written.tags.items():
                self.written[self._canonical(label)][caption.image] = tag.release
        return {match.caption.name: owned_bytes(match.written, None) for match in matches if match.written.tags}

    def check_unchanged(self) -> None:
        """Call this once the captions are read. A write in the meantime may have added tags that were not seen."""
        for folder, state in self._states:
            if _state(folder) != state:
                raise Stopped(f"tags were written into {folder.source.path} while it was read. Run the command again.")


def _state(folder: finder.CaptionedFolder) -> object:
    """Wait for any write to end, and return what the next one would change."""
    roots = sorted(folder.record_roots())
    if any(files.is_locked(lock_of(root)) for root in roots):
        log.info("waiting for another run to finish writing the captions of %s", folder.source.path)
    while any(files.is_locked(lock_of(root)) for root in roots):
        stop.check()
        time.sleep(_POLL_SECONDS)
    return [(path, path.stat().st_mtime_ns) for root in roots for path in sorted((root / RECORD_FOLDER).glob("*.json"))]
