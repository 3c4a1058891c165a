"""Errors that reach the user as one message, each with its exit status."""

import errno
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

RESUMABLE = "Finished work is saved, and the same command goes on from there."


class JtpDistError(Exception):
    """Something that the user can act on. The message names the cause and the cure."""

    exit_status = 3


class InputError(JtpDistError):
    """Bad input or set-up. Nothing was changed."""

    exit_status = 2


class Stopped(JtpDistError):
    """The work stopped before publishing. The same command goes on from there."""


class Damaged(JtpDistError):
    """A file that we stored is not as we wrote it."""


def explained(error: Exception) -> JtpDistError:
    """Any error as a message. Only a fault of our own keeps its traceback."""
    if isinstance(error, JtpDistError):
        return error
    if isinstance(error, OSError):
        where = f" at {error.filename}" if error.filename else ""
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return Stopped(f"the disk is full{where} ({error.strerror}). Free some space, as with prune. {RESUMABLE}")
        if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
            return InputError(f"no access{where}: {error.strerror}. Check its owner, its mode and its mount.")
        return Stopped(f"the system reported an error{where}: {error.strerror or error}. {RESUMABLE}")
    if isinstance(error, MemoryError):
        return Stopped(f"out of memory. Lower train.memory, or run fewer ranks. {RESUMABLE}")
    return Stopped(f"jtp_dist crashed. {RESUMABLE}\n{''.join(traceback.format_exception(error)).rstrip()}")


@contextmanager
def explaining() -> Iterator[None]:
    """Raise any error of the block, or of the decorated function, as a JtpDistError with the original as its cause."""
    try:
        yield
    except JtpDistError:
        raise
    except Exception as error:
        raise explained(error) from error
