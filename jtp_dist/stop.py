"""A request to stop, which long loops honour at points where their work can be saved."""

import os
import signal
import threading
from types import FrameType

from jtp_dist.errors import Stopped

# torchrun and SLURM kill a process 30 s after their signal.
GRACE_SECONDS = 25

_reason: str | None = None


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
    timer = threading.Timer(GRACE_SECONDS, os._exit, [Stopped.exit_status])
    timer.daemon = True
    timer.start()


def on_signals() -> None:
    """Turn signals into a request. SLURM sends SIGUSR1 before a time limit. A second Ctrl-C leaves at once."""

    def handle(number: int, _frame: FrameType | None) -> None:
        if number == signal.SIGINT and _reason == "SIGINT":
            os._exit(Stopped.exit_status)
        leave_soon(signal.Signals(number).name)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, handle)
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # nohup ignores it, and means it.
        signal.signal(signal.SIGHUP, handle)
