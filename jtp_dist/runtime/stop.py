"""A request to stop, which long loops honour at points where their work can be saved."""

import os
import signal
import threading
from contextlib import suppress
from types import FrameType
from typing import NoReturn

from jtp_dist.errors import Stopped

# torchrun and SLURM kill a process 30 s after their signal.
GRACE_SECONDS = 25

silent = False  # Whether another process speaks for this one.
_reason: str | None = None
_watching = False


def request(reason: str) -> None:
    global _reason
    _reason = _reason or reason


def requested() -> str | None:
    return _reason


def check() -> None:
    if _reason:
        raise Stopped(f"stopped by {_reason}. Finished work is saved, and the same command goes on from there.")


def leave_soon(reason: str) -> None:
    """Request a stop, and end the process if it is stuck. Every stored file is whole at any moment."""
    request(reason)
    timer = threading.Timer(GRACE_SECONDS, _leave_now)
    timer.daemon = True
    timer.start()


def on_signals() -> None:
    """Turn signals into a request. SLURM sends SIGUSR1 before a time limit. A second Ctrl-C leaves at once."""
    global _watching
    numbers = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1}
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # nohup ignores it, and means it.
        numbers.add(signal.SIGHUP)
    if not _watching:
        # Handlers run only when the main thread wakes, which on a dead network disk it never does.
        heard, written = os.pipe()
        os.set_blocking(written, False)
        signal.set_wakeup_fd(written, warn_on_full_buffer=False)
        threading.Thread(target=_watch, args=[heard], daemon=True).start()
        _watching = True
    for number in numbers:
        signal.signal(number, _handle)


def _handle(number: int, _frame: FrameType | None) -> None:
    request(signal.Signals(number).name)


def _watch(pipe: int) -> None:
    heard: set[int] = set()
    while True:
        (number,) = os.read(pipe, 1)
        if signal.getsignal(number) is not _handle:  # `single` has its own answer to Ctrl-C.
            continue
        if number == signal.SIGINT and number in heard:
            _leave_now()
        heard.add(number)
        leave_soon(signal.Signals(number).name)


def _leave_now() -> NoReturn:
    message = f"error: stopped by {_reason}, before the work in hand was saved. The same command goes on from there.\n"
    if not silent:
        with suppress(OSError):  # Past sys.stderr, whose lock the stuck thread may hold.
            os.write(2, message.encode())
    os._exit(Stopped.exit_status)
