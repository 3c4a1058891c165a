"""Files that are whole or absent, reads that are retried, and locks that die with their process."""

import errno
import fcntl
import logging
import math
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import filelock
import numpy as np

from jtp_dist.errors import Damaged, InputError, Stopped
from jtp_dist.runtime import stop

log = logging.getLogger(__name__)
T = TypeVar("T")

DRAFT_PREFIX = ".draft-"
RETRY_SECONDS = (0.1, 0.4, 1.6, 6.4)
_LOCK_TRY_SECONDS = 1  # Also for those who do not wait, since `is_locked` takes a lock for an instant.
_TRANSIENT = {errno.EIO, errno.ESTALE, errno.EAGAIN, errno.ETIMEDOUT, errno.EHOSTDOWN, errno.ECONNRESET, errno.EBUSY}


def retried(read: Callable[[], T], what: object) -> T:
    """Call `read`, with backoff after the errors that a network disk recovers from."""
    for pause in RETRY_SECONDS:
        try:
            return read()
        except OSError as error:
            if error.errno not in _TRANSIENT:
                raise
            log.warning("reading %s failed (%s); trying again in %.1f s", what, error.strerror, pause)
            time.sleep(pause)
    try:
        return read()
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = str(what)
        raise


def names_in(folder: Path) -> list[str]:
    """Sorted, without drafts and other hidden files. A folder that is absent has none."""
    try:
        return sorted(name for name in retried(lambda: os.listdir(folder), folder) if not name.startswith("."))
    except (FileNotFoundError, NotADirectoryError):
        return []


def read_bytes(path: Path) -> bytes:
    return retried(path.read_bytes, path)


def read_range(path: Path, start: int, size: int) -> memoryview:
    """Writable, so that torch can use it without a copy. It is shorter where the file ends early."""

    def read() -> memoryview:
        with path.open("rb") as file:
            file.seek(start)
            buffer = np.empty(size, np.uint8).data
            return buffer[: file.readinto(buffer)]

    return retried(read, path)


def if_intact(read: Callable[[Path], T], path: Path) -> T | None:
    """For a file that can be made again: None when it is absent, and with a warning when it is damaged."""
    try:
        return read(path)
    except FileNotFoundError:
        return None
    except Damaged as error:
        log.warning("%s; making it again", error)
        return None


def sync(path: Path) -> None:
    """Flush a file, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network disks cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def draft(folder: Path) -> Iterator[Path]:
    """An unused name in `folder`. Whatever still has that name at the end is removed."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{DRAFT_PREFIX}{uuid.uuid4().hex}"
    try:
        yield path
    except OSError as error:
        if error.errno and not error.filename:  # A failed write names no file, and so no disk.
            error.filename = str(folder)
        raise
    finally:
        remove(path)


def publish(finished: Path, path: Path) -> None:
    """Give a finished draft, a file, a link or a folder, its name by one rename."""
    if not finished.is_symlink():
        for entry in (*finished.rglob("*"), finished):
            if entry.is_dir() or entry.stat().st_nlink == 1:  # A hard link's content is on the disk already.
                sync(entry)
    os.replace(finished, path)
    sync(path.parent)


def write_bytes(path: Path, content: bytes) -> None:
    with draft(path.parent) as temporary:
        temporary.write_bytes(content)
        publish(temporary, path)


@contextmanager
def locked(path: Path, what: str, wait: float = math.inf) -> Iterator[None]:
    """Hold a lock on `what`, waiting up to `wait` seconds for it. The kernel drops it when the process ends."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.UnixFileLock(path, thread_local=False, fallback_to_soft=False)  # A soft lock outlives a kill.
    deadline, announced = time.monotonic() + wait, False
    while True:
        try:
            lock.acquire(timeout=_LOCK_TRY_SECONDS)
            break
        except filelock.Timeout:
            if time.monotonic() >= deadline:
                raise Stopped(f"{what} is busy: another run holds {path}. Try again when it has ended.") from None
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK):
                raise
            raise InputError(f"{path.parent} has no file locks. Mount it with flock, or use another disk.") from None
        if not announced:
            log.info("waiting for another run to leave %s", what)
            announced = True
        stop.check()
    try:
        yield
    finally:
        lock.release()


def is_locked(path: Path) -> bool:
    """It writes nothing, and any number of processes may ask at once."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except BlockingIOError:
        return True
    return False
