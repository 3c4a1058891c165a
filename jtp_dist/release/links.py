"""Releases share their identical files through hard links."""

import errno
import os
from collections.abc import Sequence
from pathlib import Path

from jtp_dist.storage import files


def write_or_link(folder: Path, name: str, content: bytes, shared: Sequence[Path]) -> None:
    """`shared` are earlier releases. The bytes are compared, so a file that was damaged since is not passed on."""
    for old in (release / name for release in shared):
        is_same = old.exists() and old.stat().st_size == len(content) and files.read_bytes(old) == content
        if is_same and link(old, folder / name):
            return
    (folder / name).write_bytes(content)


def link(old: Path, new: Path) -> bool:
    """False if the disk cannot make this link."""
    try:
        os.link(old, new)
    except OSError as error:
        if error.errno not in (*files.UNSUPPORTED, errno.EMLINK, errno.EXDEV):
            raise
        return False
    return True
