"""Form the process group of one attempt, through a store that torchrun keeps across restarts.

After a restart, the store still holds the addresses of dead ranks. torchrun's restart count cannot tell attempts apart,
since each node keeps its own count. So each rank announces a random name, and rank 0 answers each name with its own
name, which becomes the attempt's prefix in the store.
"""

import os
import time
import uuid
from collections.abc import Callable
from datetime import timedelta

import torch.distributed as dist

from jtp_dist.errors import Stopped
from jtp_dist.runtime import stop

START_SECONDS = 1800  # The wait for the last rank. Importing torch from a network disk can take minutes.
CONNECT_SECONDS = 60  # torchrun starts its store before any rank, so a store that does not answer is gone.
_POLL_SECONDS = 0.05


class Rendezvous:
    def __init__(self, rank: int, size: int) -> None:
        self._rank = rank
        self._size = size
        self._name = uuid.uuid4().hex
        seconds = CONNECT_SECONDS if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" else START_SECONDS
        store, _, _ = next(dist.rendezvous("env://", rank, size, timeout=timedelta(seconds=seconds)))
        store.set_timeout(timedelta(seconds=START_SECONDS))
        self._store = dist.PrefixStore("jtp_dist", store)

    @property
    def final_status(self) -> int | None:
        """The exit status of an earlier attempt, if another attempt would only repeat that outcome."""
        status = self._get("final status")
        return int(status) if status else None

    def set_final_status(self, status: int) -> None:
        self._store.set("final status", str(status))

    def form_group(self, silence_seconds: float) -> None:
        self._store.set(f"rank/{self._rank}", self._name)
        attempt = self._lead() if self._rank == 0 else self._follow()
        store = dist.PrefixStore(attempt, self._store)
        timeout = timedelta(seconds=silence_seconds)
        dist.init_process_group("gloo", store=store, rank=self._rank, world_size=self._size, timeout=timeout)

    def _lead(self) -> str:
        """As rank 0, answer the other ranks until all have confirmed, and return the attempt's name."""
        absent = list(range(1, self._size))

        def answer_ranks() -> str | None:
            absent[:] = [rank for rank in absent if not self._get(f"{self._name}/here/{rank}")]
            for name in filter(None, (self._get(f"rank/{rank}") for rank in absent)):
                self._store.set(f"{name}/attempt", self._name)
            return None if absent else self._name

        self._wait(answer_ranks, lambda: f"rank {', '.join(map(str, absent))}")
        self._store.set(f"{self._name}/complete", "yes")
        return self._name

    def _follow(self) -> str:
        """Learn the attempt's name from rank 0, confirm it, and wait for the remaining ranks."""
        attempt = self._wait(lambda: self._get(f"{self._name}/attempt"), lambda: "rank 0")
        self._store.set(f"{attempt}/here/{self._rank}", "yes")
        self._wait(lambda: self._get(f"{attempt}/complete"), lambda: "some rank")
        return attempt

    def _get(self, key: str) -> str | None:
        return self._store.get(key).decode() if self._store.check([key]) else None

    def _wait(self, poll: Callable[[], str | None], awaited: Callable[[], str]) -> str:
        deadline = time.monotonic() + START_SECONDS
        while not (found := poll()):
            stop.check()
            if time.monotonic() > deadline:
                raise Stopped(
                    f"{awaited()} did not start within {START_SECONDS} s. See what torchrun printed on its node."
                )
            time.sleep(_POLL_SECONDS)
        return found
