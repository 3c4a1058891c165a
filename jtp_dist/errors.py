"""Errors that reach the user as one message, each with its exit status."""

import errno
import re
import socket
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

RESUMABLE = "Finished work is saved, and the same command goes on from there."
# How torch and Triton begin an error of the driver or of NVIDIA's libraries.
_FROM_A_GPU = r"(CUDA|CUDA driver|cuDNN|cusolver) error|Triton Error \[CUDA\]"


class JtpDistError(Exception):
    """An error that the user can act on. The message names the cause and what to do."""

    exit_status = 3


class InputError(JtpDistError):
    """The input or the set-up is wrong. Nothing was changed."""

    exit_status = 2


class Stopped(JtpDistError):
    """The work stopped before publishing. The same command goes on from there."""


class Damaged(JtpDistError):
    """A file that jtp_dist stored has been corrupted or truncated since."""


def explained(error: Exception) -> JtpDistError:
    """Turn any error into a JtpDistError that says what to do. Only an unexpected error keeps its traceback."""
    if isinstance(error, JtpDistError):
        return error
    if isinstance(error, OSError):
        where = f" at {error.filename}" if error.filename else ""
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return Stopped(f"the disk is full{where} ({error.strerror}). Free some space, as with prune. {RESUMABLE}")
        if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
            return InputError(f"no access{where}: {error.strerror}. Check the owner, the permissions and the mount.")
        return Stopped(f"the system reported an error{where}: {error.strerror or error}. {RESUMABLE}")
    if isinstance(error, MemoryError):
        return Stopped(f"out of memory. Lower train.memory, or run fewer ranks. {RESUMABLE}")
    if isinstance(error, RuntimeError) and re.match(_FROM_A_GPU, str(error)):
        return gpu_failure("a GPU", error)
    return Stopped(f"jtp_dist crashed. {RESUMABLE}\n{''.join(traceback.format_exception(error)).rstrip()}")


def gpu_failure(gpu: str, error: Exception) -> Stopped:
    """The error for a GPU that only a new process can use again, as after an ECC error or an illegal access."""
    return Stopped(f"{gpu} on {socket.gethostname()} has failed: {first_line(error)}. {RESUMABLE}")


def first_line(error: Exception) -> str:
    """CUDA's errors go on with several lines of advice on debugging."""
    return str(error).strip().partition("\n")[0].rstrip(".")


@contextmanager
def explaining() -> Iterator[None]:
    """Raise any error of the block, or of the decorated function, as a JtpDistError with the original as its cause."""
    try:
        yield
    except JtpDistError:
        raise
    except Exception as error:
        raise explained(error) from error
