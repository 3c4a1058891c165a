"""Where messages go: to stderr from one process, to each process's own file, and into the report."""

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
    """Passes each warning on once, however many tags or stages meet its cause."""

    def __init__(self, level: int, take: Callable[[str], object], prefix: str = "warning: ") -> None:
        super().__init__(level)
        self._take, self._prefix, self._seen = take, prefix, set[str]()

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if record.levelno < logging.WARNING:
            self._take(message)
        elif message not in self._seen:
            self._seen.add(message)
            self._take(self._prefix + message)


class _File(RotatingFileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk is reported by the work that it stops, and the message has gone to stderr too."""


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
    with suppress(OSError):  # A closed terminal or pipe must not cost the night's work.
        tqdm.write(message, file=sys.stderr)


@contextmanager
def shown(take: Callable[[str], object] = say) -> Iterator[None]:
    level = ROOT.level
    ROOT.setLevel(logging.DEBUG)
    try:
        with _attached(_Handler(logging.INFO, take)):
            yield
    finally:
        ROOT.setLevel(level)


@contextmanager
def to_file(path: Path) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    handler = _File(path, maxBytes=_FILE_BYTES, backupCount=1, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    with _attached(handler):
        yield


@contextmanager
def collected() -> Iterator[list[str]]:
    """The first warnings that are logged meanwhile."""
    warnings: list[str] = []

    def take(message: str) -> None:
        if len(warnings) < _MOST_COLLECTED:
            warnings.append(message)

    with _attached(_Handler(logging.WARNING, take, prefix="")):
        yield warnings
