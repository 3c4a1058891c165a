"""Thumbnails for report.html, kept in the workspace by image hash."""

import logging
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from jtp_dist.images import decoder
from jtp_dist.library.hashes import hash_bytes
from jtp_dist.runtime import machine, stop
from jtp_dist.sources.reading import locate
from jtp_dist.sources.tars import UnreadableTar
from jtp_dist.storage import files
from jtp_dist.workspace.paths import Workspace

log = logging.getLogger(__name__)

_MOST_THREADS = 16


def thumbnails_of(paths: Mapping[str, str], workspace: Workspace) -> dict[str, bytes]:
    """WebP files for paths by hash. An image that is gone, changed or unreadable has none."""

    def one(image: str) -> bytes | None:
        stop.check()
        return _thumbnail(image, Path(paths[image]), workspace)

    with ThreadPoolExecutor(min(machine.cores(), _MOST_THREADS)) as threads:
        return {image: made for image, made in zip(paths, threads.map(one, paths), strict=True) if made}


def _thumbnail(image: str, path: Path, workspace: Workspace) -> bytes | None:
    kept = workspace.thumbnail(image)
    try:
        location = locate(path, workspace.hashes)
        if stored := _stored(kept, location.file.stat().st_ctime_ns):
            return stored
        content = location.read()
        if hash_bytes(content) != image:
            return None
        made = decoder.thumbnail(content)
    except (OSError, MemoryError, UnreadableTar, decoder.Rejected) as error:
        log.debug("no thumbnail of %s: %s", path, error)
        return None
    files.write_bytes(kept, made)
    return made


def _stored(kept: Path, touched_ns: int) -> bytes | None:
    """Only if it is newer than the last change to its image's file, which then need not be read."""
    try:
        content = files.read_bytes(kept) if kept.stat().st_mtime_ns > touched_ns else b""
    except FileNotFoundError:
        return None
    whole = content[:4] == b"RIFF" and int.from_bytes(content[4:8], "little") == len(content) - 8
    return content if whole else None
