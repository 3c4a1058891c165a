"""Share work among the ranks: one ordered map over chunks, which pass through files in the workspace.

Ranks take the chunks in turn. None runs far ahead of rank 0's reading, so the files stay few in a library of any size.
The stages need no map, since a plan has given each part its work.
"""

import itertools
import os
import pickle
import socket
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Generic, TypeVar

from jtp_dist.errors import InputError
from jtp_dist.runtime import stop
from jtp_dist.runtime.world import World
from jtp_dist.storage import files

C = TypeVar("C")
R = TypeVar("R")
T = TypeVar("T")
OrderedMap = Callable[[Iterable[C]], Iterator[R]]

VISIBILITY_SECONDS = 10  # How long a network disk may take to show another node's new folder.
_CHUNKS_AHEAD = 3  # For each rank.
_POLL_SECONDS = (0.01, 0.3)  # The pause grows with the wait, since ranks may idle for all of a long plan.
_END = "end"


def share(world: World, root: Path, work: Callable[[C], Iterable[R]], lead: Callable[[OrderedMap[C, R]], T]) -> T:
    """Run `lead` on rank 0 while the other ranks work for it, and return its answer on every rank.

    `lead` is given a map, which yields the results of `work` on each chunk in order, wherever it was computed.
    """
    if world.size == 1:
        return world.first(lambda: lead(lambda chunks: itertools.chain.from_iterable(map(work, chunks))))
    with ExitStack() as held:
        exchange = _Exchange(shared_folder(world, root, held), world.size, work)
        answers: list[Any] = world.each(lambda: exchange.follow(world.rank) if world.rank else exchange.lead(lead))
    answer: T = answers[0]
    return answer


def shared_folder(world: World, parent: Path, held: ExitStack) -> Path:
    """Make a private folder that lasts as long as `held`, and check that every rank sees it."""

    def make() -> str:
        folder = held.enter_context(files.draft(parent))
        folder.mkdir(0o700)
        return folder.name

    def await_it() -> None:
        deadline = time.monotonic() + VISIBILITY_SECONDS
        while not files.retried(lambda: any(parent.glob(f"{name}*")), parent):  # Listing makes NFS ask its server.
            if time.monotonic() > deadline:
                raise InputError(
                    f"{socket.gethostname()} cannot see the workspace, or its cache, that rank 0 sees at {parent}. "
                    "Put it on a disk that every node mounts."
                )
            stop.check()
            time.sleep(_POLL_SECONDS[1])

    name = world.first(make)
    world.each(await_it)
    return parent / name


class _Exchange(Generic[C, R]):
    """A rank that fails or dies makes every other one stop, so none waits for ever."""

    def __init__(self, folder: Path, ranks: int, work: Callable[[C], Iterable[R]]) -> None:
        self._folder = folder
        self._ranks = ranks
        self._work = work
        self._numbers = itertools.count()

    def lead(self, lead: Callable[[OrderedMap[C, R]], T]) -> T:
        answer = lead(self._map)
        self._put(_END, None)
        return answer

    def follow(self, rank: int) -> None:
        for number in itertools.count(rank, self._ranks):
            if not self._await(f"{number}.chunk"):
                return
            self._put(f"{number}.results", list(self._work(self._take(f"{number}.chunk"))))

    def _map(self, chunks: Iterable[C]) -> Iterator[R]:
        pending = deque[tuple[int, C]]()
        for chunk in chunks:
            number = next(self._numbers)
            pending.append((number, chunk))
            if number % self._ranks:
                self._put(f"{number}.chunk", chunk)
            if len(pending) > _CHUNKS_AHEAD * self._ranks:
                yield from self._results(*pending.popleft())
        while pending:
            yield from self._results(*pending.popleft())

    def _results(self, number: int, chunk: C) -> Iterable[R]:
        if number % self._ranks == 0:
            return self._work(chunk)
        self._await(f"{number}.results")
        return self._take(f"{number}.results")

    def _await(self, name: str) -> bool:
        """Wait for a file. Returns False if rank 0 has ended first."""
        pause, longest = _POLL_SECONDS
        while name not in (names := files.names_in(self._folder)) and _END not in names:
            stop.check()
            time.sleep(pause)
            pause = min(1.1 * pause, longest)
        return _END not in names

    def _put(self, name: str, value: object) -> None:
        # No flush to the disk, since nothing here outlives the command.
        (self._folder / f".{name}").write_bytes(pickle.dumps(value))
        os.replace(self._folder / f".{name}", self._folder / name)

    def _take(self, name: str) -> Any:
        content = files.read_bytes(self._folder / name)
        (self._folder / name).unlink()
        return pickle.loads(content)
