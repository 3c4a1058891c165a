"""The memory that this process's threads may spend on images at once."""

import resource
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from jtp_dist.runtime import machine

_DEFAULT_BYTES = 1 << 30
_BYTES_PER_DECODER = 64 << 20  # With many decoders, the budget grows so that ordinary images never wait.


class Budget:
    """Admits threads in the order in which they come, so that small images cannot starve a large one."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._entrance = threading.Lock()
        self._left = threading.Condition()
        self._spent = 0.0
        self._inside = 0

    @contextmanager
    def admit(self, needed: float) -> Iterator[None]:
        """Wait until `needed` bytes are free. A thread that needs more than the whole budget runs alone."""
        needed = min(needed, self.size + 1)
        with self._entrance, self._left:
            self._left.wait_for(lambda: not self._inside or self._spent + needed <= self.size)
            self._spent += needed
            self._inside += 1
        try:
            yield
        finally:
            with self._left:
                self._spent -= needed
                self._inside -= 1
                self._left.notify()


# A thread takes these in this order, and so never waits for a thread that waits for it.
for_files = Budget(_DEFAULT_BYTES // 4)
for_decoding = Budget(_DEFAULT_BYTES)
_local_ranks = 1


def plan_for(decoders: int, local_ranks: int) -> None:
    """Size the budgets for this rank's decoders, within half of its share of the memory that is spare now."""
    global _local_ranks
    _local_ranks = local_ranks
    for_decoding.size = min(max(_DEFAULT_BYTES, decoders * _BYTES_PER_DECODER), spare() // (2 * local_ranks))
    for_files.size = for_decoding.size // 4


def spare() -> int:
    """Return the bytes that this process can still take, under the job's memory limit and under `ulimit`.

    The node's other ranks are taken to hold as much as this one. Mapped files do not count, since they can be dropped.
    """
    used = psutil.Process().memory_info()
    room = [machine.memory() - _local_ranks * (used.rss - getattr(used, "shared", 0))]
    for limit, taken in ((resource.RLIMIT_AS, used.vms), (resource.RLIMIT_DATA, getattr(used, "data", 0))):
        if (most := resource.getrlimit(limit)[0]) != resource.RLIM_INFINITY:
            room.append(most - taken)
    return max(0, min(room))


plan_for(decoders=1, local_ranks=1)
