"""A process-wide request to stop. Long loops check for the request at points where their work can be saved."""

import os
import signal
import threading
from contextlib import suppress
from types import FrameType
from typing import NoReturn

from jtp_dist.errors import RESUMABLE, Stopped

# torchrun and SLURM kill a process 30 s after their signal.
GRACE_SECONDS = 25

silent = False  # Set on every rank but 0, which prints the error for all of them.
_reason: str | None = None
_watching = False


def request(reason: str) -> None:
    global _reason
    _reason = _reason or reason


def requested() -> str | None:
    return _reason


def check() -> None:
    """Raise Stopped if a stop has been requested."""
    if _reason:
        raise Stopped(f"stopped by {_reason}. {RESUMABLE}")


def exit_soon(reason: str) -> None:
    """Request a stop, and exit after GRACE_SECONDS if the process is stuck. Stored files are intact at any moment."""
    request(reason)
    timer = threading.Timer(GRACE_SECONDS, _exit_now)
    timer.daemon = True
    timer.start()


def on_signals() -> None:
    """Make signals request a stop. SLURM sends SIGUSR1 before a time limit. A second Ctrl-C exits at once."""
    global _watching
    numbers = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1}
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # Under nohup, SIGHUP must stay ignored.
        numbers.add(signal.SIGHUP)
    if not _watching:
        # Handlers run only when the main thread wakes, which on a dead network disk it never does.
        read_end, write_end = os.pipe()
        os.set_blocking(write_end, False)
        signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)
        threading.Thread(target=_watch, args=[read_end], daemon=True).start()
        _watching = True
    for number in numbers:
        signal.signal(number, _handle)


def _handle(number: int, _frame: FrameType | None) -> None:
    request(signal.Signals(number).name)


def _watch(pipe: int) -> None:
    """Read signal numbers from the wake-up pipe, and start the countdown to a forced exit."""
    received: set[int] = set()
    while True:
        (number,) = os.read(pipe, 1)
        if signal.getsignal(number) is not _handle:  # `single` installs its own handler for Ctrl-C.
            continue
        if number == signal.SIGINT and number in received:
            _exit_now()
        received.add(number)
        exit_soon(signal.Signals(number).name)


def _exit_now() -> NoReturn:
    message = f"error: stopped by {_reason}, before the current work was saved. The same command goes on from there.\n"
    if not silent:
        with suppress(OSError):  # Bypass sys.stderr, whose lock the stuck thread may hold.
            os.write(2, message.encode())
    os._exit(Stopped.exit_status)
