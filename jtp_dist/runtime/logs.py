"""Route log messages to stderr, to each process's log file, and into the report."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from logging.handlers import RotatingFileHandler
from pathlib import Path

from tqdm import tqdm

ROOT = logging.getLogger("jtp_dist")
_FILE_BYTES = 4 * 2**20
_MOST_COLLECTED = 100


class _Handler(logging.Handler):
    """Passes messages to a function. A warning is passed once, however many tags or stages repeat it."""

    def __init__(self, level: int, write: Callable[[str], object], prefix: str = "warning: ") -> None:
        super().__init__(level)
        self._write = write
        self._prefix = prefix
        self._seen = set[str]()

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if record.levelno < logging.WARNING:
            self._write(message)
        elif message not in self._seen:
            self._seen.add(message)
            self._write(self._prefix + message)


class _File(RotatingFileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """Ignore a failed write. The work itself reports a full disk, and the message has also gone to stderr."""


@contextmanager
def _attached(handler: logging.Handler) -> Iterator[None]:
    ROOT.addHandler(handler)
    try:
        yield
    finally:
        ROOT.removeHandler(handler)
        with suppress(OSError):
            handler.close()


def say(message: str) -> None:
    """Print a line on stderr, without breaking the progress bars."""
    with suppress(OSError):  # A closed terminal or pipe must not end the run.
        tqdm.write(message, file=sys.stderr)


@contextmanager
def shown(write: Callable[[str], object] = say) -> Iterator[None]:
    """Pass the block's messages, from the level INFO up, to `write`."""
    level = ROOT.level
    ROOT.setLevel(logging.DEBUG)
    try:
        with _attached(_Handler(logging.INFO, write)):
            yield
    finally:
        ROOT.setLevel(level)


@contextmanager
def to_file(path: Path) -> Iterator[None]:
    """Append the block's messages to a rotating log file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    handler = _File(path, maxBytes=_FILE_BYTES, backupCount=1, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    with _attached(handler):
        yield


@contextmanager
def collected() -> Iterator[list[str]]:
    """Collect the block's first distinct warnings in a list, for the report."""
    warnings: list[str] = []

    def write(message: str) -> None:
        if len(warnings) < _MOST_COLLECTED:
            warnings.append(message)

    with _attached(_Handler(logging.WARNING, write, prefix="")):
        yield warnings
