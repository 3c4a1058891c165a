"""Add to a file that people and their programs add to as well, without a lock.

The file is never replaced by a rename: whoever had it open would go on writing to the old one, and lose those bytes.
"""

import os
from pathlib import Path

from jtp_dist.storage import files


def append(path: Path, content: bytes) -> int:
    """Put all of `content` at the file's end and on the disk, or none of it. Return the offset at which it begins."""
    with path.open("ab", buffering=0) as file:
        written = 0
        try:
            while written < len(content):  # One write, unless the disk is full, which the next one then reports.
                written += file.write(content[written:])
            os.fsync(file.fileno())
        except OSError as error:
            if written and file.tell() == os.fstat(file.fileno()).st_size:
                file.truncate(file.tell() - written)
            raise OSError(error.errno, error.strerror, str(path)) from None
        start = file.tell() - written
    if start == 0:
        files.sync(path.parent)
    return start


def insert(path: Path, offset: int, content: bytes, filler: bytes) -> None:
    """Insert `content` at `offset`. `filler` is as long, and must be harmless at the file's end.

    Appending the filler claims the room, so whatever others append meanwhile lies beyond the bytes that move.
    The move is one write. If the machine fails within it, a copy of the file is left as `.NAME.before`.
    """
    end = append(path, filler)
    stored = files.read_bytes(path)[:end]
    copy = path.with_name(f".{path.name}.before")
    files.write_bytes(copy, stored)
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(content + stored[offset:])
    files.sync(path)
    copy.unlink()
