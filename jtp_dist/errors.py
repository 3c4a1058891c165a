"""Errors that reach the user as one message, each with its exit status."""

import errno
import traceback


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
    again = "Finished work is saved, and the same command goes on from there."
    if isinstance(error, OSError):
        where = f" at {error.filename}" if error.filename else ""
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return Stopped(f"the disk is full{where} ({error.strerror}). Free some space, as with prune. {again}")
        if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
            return InputError(f"no access{where}: {error.strerror}. Check its owner, its mode and its mount.")
        return Stopped(f"the system reported an error{where}: {error.strerror or error}. {again}")
    if isinstance(error, MemoryError):
        return Stopped(f"out of memory. Lower train.memory, or run fewer ranks. {again}")
    return Stopped(f"jtp_dist crashed. {again}\n{''.join(traceback.format_exception(error)).rstrip()}")
