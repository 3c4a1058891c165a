"""Atomic writes, reads that are retried, and locks that end with their process."""

import errno
import fcntl
import functools
import hashlib
import logging
import math
import os
import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import filelock
import numpy as np
import psutil

from jtp_dist.errors import Damaged, InputError, Stopped
from jtp_dist.runtime import stop

log = logging.getLogger(__name__)
T = TypeVar("T")

DRAFT_PREFIX = ".draft-"
_DRAFT = re.compile(rf"{re.escape(DRAFT_PREFIX)}(?:(?P<machine>[0-9a-f]{{12}})-(?P<pid>\d+)-)?[0-9a-f]{{32}}")
_IDLE_SECONDS = 24 * 3600  # After this, another machine's draft is taken to be abandoned.
RETRY_SECONDS = (0.1, 0.4, 1.6, 6.4)
_LOCK_TRY_SECONDS = 1  # The shortest wait for a lock, since `is_locked` takes the lock for an instant.
# What disks answer to a call that they lack. 524 is the kernel's own ENOTSUPP, which network disks let through.
UNSUPPORTED = {errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS, 524}
_NO_LOCKS = {errno.ENOLCK, *UNSUPPORTED} - {errno.EPERM}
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
    """List a folder's names in order, without drafts and other hidden files. A missing folder counts as empty."""
    try:
        return sorted(name for name in retried(lambda: os.listdir(folder), folder) if not name.startswith("."))
    except (FileNotFoundError, NotADirectoryError):
        return []


def read_bytes(path: Path) -> bytes:
    return retried(path.read_bytes, path)


def read_range(path: Path, start: int, size: int) -> memoryview:
    """Read `size` bytes from `start`, or fewer if the file ends. The buffer is writable, so torch need not copy it."""

    def read() -> memoryview:
        with path.open("rb") as file:
            file.seek(start)
            buffer = np.empty(size, np.uint8).data
            return buffer[: file.readinto(buffer)]

    return retried(read, path)


def sha256(path: Path) -> str:
    def read() -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    return retried(read, path)


def if_intact(read: Callable[[Path], T], path: Path) -> T | None:
    """Read a file that can be rebuilt. Return None if the file is missing, or, with a warning, if it is damaged."""
    try:
        return read(path)
    except FileNotFoundError:
        return None
    except Damaged as error:
        log.warning("%s, and is ignored; a run makes again what it needs", error)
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
    """Yield a temporary path in `folder`, and afterwards remove whatever `publish` has not moved away from it.

    A killed process cannot do that, so the name tells its owner, and the next process to write there removes it.
    """
    folder.mkdir(parents=True, exist_ok=True)
    _remove_abandoned_drafts(folder)
    path = folder / f"{DRAFT_PREFIX}{_machine()}-{os.getpid()}-{uuid.uuid4().hex}"
    try:
        yield path
    except OSError as error:
        if error.errno and not error.filename:  # A failed write has no filename, and the user must learn which disk.
            error.filename = str(folder)
        raise
    finally:
        remove(path)


def is_abandoned(path: Path, idle_seconds: float) -> bool:
    """Whether a draft's process has ended. That of another machine has, if it has not written for `idle_seconds`."""
    if (name := _DRAFT.fullmatch(path.name)) and name["machine"] == _machine():
        return not psutil.pid_exists(int(name["pid"]))
    entries = (path, *(() if path.is_symlink() else path.rglob("*")))
    return time.time() - max(os.lstat(entry).st_mtime for entry in entries) > idle_seconds


@functools.lru_cache(maxsize=1024)  # Listing a large folder for each file would be slow.
def _remove_abandoned_drafts(folder: Path) -> None:
    for path in retried(lambda: list(folder.glob(f"{DRAFT_PREFIX}*")), folder):
        with suppress(OSError):  # It was published meanwhile, or is another user's.
            if _DRAFT.fullmatch(path.name) and is_abandoned(path, _IDLE_SECONDS):
                remove(path)


@functools.cache
def _machine() -> str:
    """A name for the processes whose IDs mean the same. A host name may be shared by containers or by nodes."""
    try:
        own = Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
    except OSError:
        own = uuid.uuid4().hex
    return hashlib.sha256(own.encode()).hexdigest()[:12]


def publish(finished: Path, path: Path) -> None:
    """Flush a finished draft (a file, a link or a folder) to the disk, and rename it to `path` atomically."""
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
    """Hold the lock file `path`, waiting up to `wait` seconds. `what` names the locked thing in messages.

    The kernel releases the lock when the process ends.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.UnixFileLock(path, thread_local=False, fallback_to_soft=False)  # A soft lock outlives a kill.
    deadline = time.monotonic() + wait
    announced = False
    while True:
        try:
            lock.acquire(timeout=_LOCK_TRY_SECONDS)
            break
        except filelock.Timeout:
            if time.monotonic() >= deadline:
                raise Stopped(f"{what} is busy: another run holds {path}. Try again when it has ended.") from None
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            raise _no_locks(path, error) from None
        if not announced:
            log.info("waiting for another run to leave %s", what)
            announced = True
        stop.check()
    try:
        yield
    finally:
        lock.release()


def is_locked(path: Path) -> bool:
    """Tell whether a process holds the lock. Nothing is written, and any number of processes may ask at once."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except BlockingIOError:
        return True
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        raise _no_locks(path, error) from None
    return False


def _no_locks(path: Path, error: OSError) -> InputError:
    return InputError(
        f"{path.parent} has no file locks (flock gives error {error.errno}). Mount it with flock, or use another disk."
    )


def check_locks(folder: Path) -> None:
    with draft(folder) as path, locked(path, str(folder)):
        pass


def check_links(folder: Path) -> None:
    """Raise if `folder` cannot hold a symbolic link, and warn if it cannot hold a hard link."""
    with draft(folder) as target, draft(folder) as symbolic, draft(folder) as hard:
        target.touch()
        if number := _refusal(os.symlink, target, symbolic):
            raise InputError(
                f"{folder} has no symbolic links (symlink gives error {number}), and publishing needs one. "
                "Put the workspace on another disk. The images and cache.path may stay on this one."
            )
        if number := _refusal(os.link, target, hard):
            log.warning("%s has no hard links (link gives error %d), so each release is a full copy", folder, number)


def _refusal(link: Callable[[Path, Path], None], target: Path, path: Path) -> int | None:
    try:
        link(target, path)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
        return error.errno
    return None
