"""Progress counters. Each process counts its own work, and one process shows the sums."""

import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

from jtp_dist.runtime import logs

Counts = dict[str, tuple[int, int]]  # Maps a counter's title to the items done and the items expected.

_LINE_SECONDS = 15
_REFRESH_SECONDS = 0.3
_counts: Counts = {}


def expect(what: str, more: int) -> None:
    """Add `more` items to the total of the counter titled `what`."""
    done, total = _counts.get(what, (0, 0))
    _counts[what] = done, total + more


def advance(what: str, by: int = 1) -> None:
    with tqdm.get_lock():
        done, total = _counts.get(what, (0, 0))
        _counts[what] = done + by, total


def counts() -> Counts:
    return dict(_counts)


def reset() -> None:
    _counts.clear()


@contextmanager
def shown() -> Iterator[None]:
    """Show this process's progress during the block. The command line shows all ranks' through `World.joined`."""
    reset()
    displays = defaultdict[str, Display](Display)
    finished = threading.Event()

    def refresh() -> None:
        ending = False
        while not ending:
            ending = finished.wait(_REFRESH_SECONDS)
            for what, (done, total) in counts().items():
                displays[what].show([{what: (done, total)}], last=ending or done >= total)

    thread = threading.Thread(target=refresh, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()


class Display:
    """Shows progress as bars on a terminal, and elsewhere as an occasional line and a final one."""

    def __init__(self) -> None:
        self._bars: dict[str, tqdm] = {}
        self._shown: Counts = {}
        self._began: dict[str, float] = {}
        self._last_line = time.monotonic()

    def show(self, by_rank: Iterable[Counts], last: bool = False) -> None:
        """Show each counter's sum over the ranks. `last` prints the final counts and closes the bars."""
        sums: Counts = {}
        for rank in by_rank:
            for what, (done, total) in rank.items():
                before = sums.get(what, (0, 0))
                sums[what] = before[0] + done, before[1] + total
        for what, (done, total) in sums.items():
            self._began.setdefault(what, time.monotonic())
            if total and self._shown.get(what) != (done, total):
                (self._bar if sys.stderr.isatty() else self._line)(what, done, total, last)
        while last and self._bars:
            self._bars.popitem()[1].close()

    def _bar(self, what: str, done: int, total: int, last: bool) -> None:
        if what not in self._bars:
            self._bars[what] = tqdm(desc=what, total=total, unit="", dynamic_ncols=True, smoothing=0.05)
        self._bars[what].total = total
        self._bars[what].update(done - self._bars[what].n)
        self._shown[what] = done, total

    def _line(self, what: str, done: int, total: int, last: bool) -> None:
        if last or time.monotonic() - self._last_line >= _LINE_SECONDS:
            self._shown[what] = (done, total)
            self._last_line = time.monotonic()
            logs.say(f"{what}: {done} of {total} in {self._last_line - self._began[what]:.0f} s")
