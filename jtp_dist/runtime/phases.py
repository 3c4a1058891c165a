"""Where this process's time goes. A phase inside another is taken off the outer one, and threads' seconds add up."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, get_args

Phase = Literal[
    "decoding", "trunk", "writing",
    "loading", "detector", "screening", "starts", "steps", "pooling", "solves", "validation", "saving",
]  # fmt: skip
PHASES: tuple[Phase, ...] = get_args(Phase)

_seconds: defaultdict[Phase, float] = defaultdict(float)
_lock = threading.Lock()
_thread = threading.local()


@contextmanager
def timed(phase: Phase) -> Iterator[None]:
    """Count a block or a function as `phase`. Work that is queued on a GPU counts where it is waited for."""
    began = time.monotonic()
    counted_before = getattr(_thread, "counted", 0.0)
    try:
        yield
    finally:
        taken = time.monotonic() - began
        inner = getattr(_thread, "counted", 0.0) - counted_before
        _thread.counted = counted_before + taken
        with _lock:
            _seconds[phase] += taken - inner


def take() -> dict[Phase, float]:
    """The seconds of each phase since the last call, in the order of PHASES."""
    with _lock:
        return {phase: _seconds.pop(phase) for phase in PHASES if phase in _seconds}
